"""One run on several hosts. With one host, every function here costs nothing."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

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
        jax.distributed.initialize(coordinator, num_processes, process_id)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Cannot join the other hosts: {error} {advice}") from error
    _joined.callback(jax.distributed.shutdown)
    gather([0])  # Connects the devices now, while no host is ahead of another.


def leave() -> None:
    """Ends what `join` began, so that the leader may go on alone for as long as it needs."""
    gather([0])
    _joined.close()


def is_leader() -> bool:
    """Whether this is the one host that writes."""
    return jax.process_index() == 0


def gather(numbers: Sequence[float]) -> np.ndarray:
    """[hosts, len(numbers)]: every host's numbers, the leader's first. It waits for them all."""
    own = np.array(numbers, np.float64)
    if jax.process_count() == 1:
        return own[None]
    # As bytes, because JAX would round float64.
    return np.array(multihost_utils.process_allgather(own.view(np.uint8))).view(np.float64)


def own_part(rows: np.ndarray) -> np.ndarray:
    """This host's part of `rows`. All parts are equally long, so the last may repeat some."""
    hosts = jax.process_count()
    return np.resize(rows, (hosts, -(-len(rows) // hosts)))[jax.process_index()]


def joined_parts(part: np.ndarray, size: int) -> np.ndarray:
    """What the hosts made of their `own_part` of `size` rows, in order. It waits for them all."""
    if jax.process_count() == 1:
        return part
    return np.asarray(multihost_utils.process_allgather(part, tiled=True))[:size]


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
