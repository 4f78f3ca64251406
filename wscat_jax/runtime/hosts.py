"""One run on several hosts. With one host, every function here costs nothing."""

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

_joined = contextlib.ExitStack()


def join(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Waits for the other hosts. What is not given is detected on TPU VMs, Slurm and Open MPI."""
    advice = (
        "Outside a cluster that JAX detects, give --coordinator=HOST:PORT, --num-processes=N and "
        "--process-id from 0 to N - 1."
    )
    if coordinator is not None and not re.fullmatch(r".+:\d+", coordinator):
        raise UserError(f"The coordinator {coordinator!r} lacks its host or its port. {advice}")
    try:
        own_gpus = gpus.of_task(os.environ)
        jax.distributed.initialize(coordinator, num_processes, process_id, own_gpus)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Cannot join the other hosts: {error} {advice}") from error
    _joined.callback(jax.distributed.shutdown)
    # JAX has put a handler of its own on SIGTERM, unknown to Python, which only takes note of it.
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    gather([0])  # Connects the devices now, while no host is ahead of another.


def leave() -> None:
    """Ends what `join` began, once all hosts are done: a TPU slice lets none go on alone."""
    gather([0])
    _joined.close()


def is_leader() -> bool:
    """Whether this is the one host that writes."""
    return jax.process_index() == 0


def gather(numbers: Sequence[float]) -> np.ndarray:
    """[hosts, len(numbers)]: every host's numbers, the leader's first. It waits for them all."""
    local = np.array(numbers, np.float64)
    if jax.process_count() == 1:
        return local[None]
    # As bytes, because JAX would round float64.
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
    return np.array_split(rows, jax.process_count())[jax.process_index()]


def exchange(part: np.ndarray | None) -> list[np.ndarray]:
    """The arrays of all hosts that have one, in order and of any sizes. It waits for them all."""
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
    """All hosts leave the block at once. If one refuses to go on, they all do."""
    try:
        yield
    except (UserError, OSError):
        gather([1])
        raise
    if refusals := np.flatnonzero(gather([0])).tolist():
        raise UserError(f"Process {refusals[0]} cannot go on. Its own output says why.")
