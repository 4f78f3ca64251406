"""Sets the process up for training on its CPU cores.

Only the command line does this. The library leaves its caller's process alone.
"""

import contextlib
import ctypes
import os
import platform

import jax
import psutil

MAX_DEVICES = 8  # Every batch size that is chosen from the data is a multiple of it.
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def split(limit: int, batch_size: int | None) -> None:
    """Makes a JAX device of each core, since XLA spreads one device's step poorly over them.

    It does nothing if JAX has been told of its devices, or has them, as on several hosts.
    """
    is_configured = "device_count" in os.environ.get("XLA_FLAGS", "")
    if is_configured or jax.config.jax_num_cpu_devices >= 0:  # type: ignore[attr-defined]
        return
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", count(limit or _cores(), batch_size))


def keep_freed_memory() -> None:
    """XLA frees a step's buffers, and glibc would have the kernel map and zero them for the next.

    All threads must share one heap for this, which would slow a machine with many cores.
    """
    if platform.libc_ver()[0] == "glibc" and (os.cpu_count() or 1) <= MAX_DEVICES:
        for option, value in ((M_ARENA_MAX, 1), (M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)


def count(limit: int, batch_size: int | None) -> int:
    """The most devices that can share the batch equally."""
    return max(n for n in range(1, limit + 1) if (batch_size or MAX_DEVICES) % n == 0)


def _cores() -> int:
    process = psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None  # Not on macOS.
    return min(len(allowed or ()) or os.cpu_count() or 1, MAX_DEVICES)
