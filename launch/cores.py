"""Makes a JAX device of each CPU core, since XLA spreads one device's step poorly over them.

Only the command line does this. The library leaves its caller's devices alone.
"""

import contextlib
import os

import jax
import psutil

MAX_DEVICES = 8  # Every batch size that is chosen from the data is a multiple of it.


def split(limit: int, batch_size: int | None) -> None:
    """Does nothing if JAX has been told of its devices, or has them, as on several hosts."""
    is_configured = "device_count" in os.environ.get("XLA_FLAGS", "")
    if is_configured or jax.config.jax_num_cpu_devices >= 0:  # type: ignore[attr-defined]
        return
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", count(limit or _cores(), batch_size))


def count(limit: int, batch_size: int | None) -> int:
    """The most devices that can share the batch equally."""
    return max(n for n in range(1, limit + 1) if (batch_size or MAX_DEVICES) % n == 0)


def _cores() -> int:
    process = psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None  # Not on macOS.
    return min(len(allowed or ()) or os.cpu_count() or 1, MAX_DEVICES)
