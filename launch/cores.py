"""Sets the process up for training on its CPU cores.

Only the command line does this. The library leaves its caller's process alone.
"""

import contextlib
import ctypes
import os
import platform

import jax
import psutil

MAX_DEVICES = 8  # Every batch size that is chosen from the data is a multiple of this number.

# The options of `mallopt`, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8
MAX_C_INT = 2**31 - 1


def split(limit: int, batch_size: int | None) -> None:
    """Makes a JAX device of each core, since XLA spreads one device's step poorly over the cores.

    It does nothing if the user has set the number of devices, or if JAX has started already, as it
    has on several hosts.

    Args:
        limit: the most devices to make. 0 means one for each core, up to `MAX_DEVICES`.
        batch_size: the number of devices must divide it. None means that it is not chosen yet.
    """
    is_configured = "device_count" in os.environ.get("XLA_FLAGS", "")
    if is_configured or jax.config.jax_num_cpu_devices >= 0:  # type: ignore[attr-defined]
        return
    with contextlib.suppress(RuntimeError):  # JAX raises this once it has started.
        jax.config.update("jax_num_cpu_devices", count(limit or _usable_cores(), batch_size))


def keep_freed_memory() -> None:
    """Makes glibc's allocator keep freed memory, and not hand it back to the kernel.

    XLA frees a step's buffers, and the kernel would have to map and zero them for the next step.
    All threads must share one heap for this, which would slow a machine with many cores. So such a
    machine is left alone, as is one without glibc.
    """
    if platform.libc_ver()[0] != "glibc" or (os.cpu_count() or 1) > MAX_DEVICES:
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_ARENA_MAX, 1)  # All threads share one heap.
    libc.mallopt(M_MMAP_MAX, 0)  # Large buffers come from that heap too.
    libc.mallopt(M_TRIM_THRESHOLD, MAX_C_INT)  # The heap keeps up to 2 GiB that is free.


def count(limit: int, batch_size: int | None) -> int:
    """Returns the largest number of devices, up to `limit`, that can share the batch equally.

    A batch size of None has yet to be chosen, and will be a multiple of `MAX_DEVICES`.
    """
    size = batch_size or MAX_DEVICES
    return max(devices for devices in range(1, limit + 1) if size % devices == 0)


def _usable_cores() -> int:
    """Returns the number of cores that this process may run on, up to `MAX_DEVICES`."""
    process = psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None  # Not on macOS.
    num_cores = len(allowed) if allowed else os.cpu_count()
    return min(num_cores or 1, MAX_DEVICES)
