"""Lets several hosts work on one run: they join, exchange arrays, and stop together.

The first host is the leader, and is the only one that writes files. With a single host, the
exchanges cost nothing.
"""

import contextlib
import io
import os
import re
import signal
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from wscat_jax.runtime import gpus
from wscat_jax.utils.errors import UserError

_joined = contextlib.ExitStack()  # Holds the shutdown that `leave` carries out.


def join(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Connects this process to the other hosts of the run, and waits for them all.

    An argument that is None is detected on TPU VMs, and under Slurm and Open MPI.

    Args:
        coordinator: the leader's address, as HOST:PORT.
        num_processes: how many processes take part.
        process_id: this process's number, from 0.
    """
    advice = (
        "Outside a cluster that JAX detects, give --coordinator=HOST:PORT, --num-processes=N and "
        "--process-id from 0 to N - 1."
    )
    if coordinator is not None and not re.fullmatch(r".+:\d+", coordinator):
        raise UserError(f"The coordinator {coordinator!r} lacks its host or its port. {advice}")
    try:
        task_gpus = gpus.share_of_task(os.environ)
        jax.distributed.initialize(coordinator, num_processes, process_id, task_gpus)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Cannot join the other hosts: {error} {advice}") from error
    _joined.callback(jax.distributed.shutdown)
    # JAX has replaced the handler of SIGTERM, unknown to Python, by one that only notes the signal.
    # This puts Python's handler back.
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    gather([0])  # Connects the devices now, while no host is ahead of another.


def leave() -> None:
    """Waits until all hosts are done, and then closes the connection that `join` opened.

    The wait is needed because a TPU slice lets no host go on alone.
    """
    gather([0])
    _joined.close()


def is_leader() -> bool:
    """Returns whether this is the first host, which is the only one that writes files."""
    return jax.process_index() == 0


def gather(numbers: Sequence[float]) -> np.ndarray:
    """Returns every host's numbers as [hosts, len(numbers)], with the leader's first.

    It waits for all hosts.
    """
    local = np.array(numbers, np.float64)
    if jax.process_count() == 1:
        return local[None]
    # The numbers travel as bytes, because JAX would round float64.
    return np.array(multihost_utils.process_allgather(local.view(np.uint8))).view(np.float64)


def smallest(size: int) -> int:
    """Returns the smallest of the hosts' sizes. It waits for them all.

    A size that follows from one host's memory, cores or devices must pass through here before it
    divides any work between the hosts.
    """
    return int(gather([size]).min())


def leaders_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the leader's `arrays` on every host. It waits for them all."""
    (names,) = exchange(np.array(list(arrays), str) if is_leader() else None)
    shared = {}
    for name in names.tolist():
        (shared[name],) = exchange(arrays[name] if is_leader() else None)
    return shared


def local_part(rows: np.ndarray) -> np.ndarray:
    """Returns this host's share of the rows, which are divided evenly and in order."""
    return np.array_split(rows, jax.process_count())[jax.process_index()]


def exchange(part: np.ndarray | None) -> list[np.ndarray]:
    """Returns the `part` of every host that has one, in the order of the hosts.

    The parts may differ in size. It waits for all hosts.
    """
    if jax.process_count() == 1:
        return [] if part is None else [part]
    packed = io.BytesIO()
    if part is not None:
        np.save(packed, part)
    sizes = gather([packed.tell()]).ravel().astype(int)
    local = np.frombuffer(packed.getvalue().ljust(max(sizes), b"\0"), np.uint8)
    gathered = np.asarray(multihost_utils.process_allgather(local))
    return [np.load(io.BytesIO(content.tobytes())) for content in gathered[sizes > 0]]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Makes all hosts leave a `with` block at the same time, and fail together.

    If the block raises a `UserError` or an `OSError` on one host, the others raise a `UserError`.
    """
    try:
        yield
    except (UserError, OSError):
        gather([True])
        raise
    has_failed = gather([False])
    if has_failed.any():
        first_failed = np.flatnonzero(has_failed)[0]
        raise UserError(f"Process {first_failed} cannot go on. Its own output says why.")
