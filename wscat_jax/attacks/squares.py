"""Square (Andriushchenko et al. 2020): a random search that needs no gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wscat_jax.attacks.criteria import is_correct, margin
from wscat_jax.attacks.search import AttackBatch, Search, StepResult, select
from wscat_jax.attacks.square_moves import MOVES
from wscat_jax.runtime.tracing import LogitsFn

FIRST_AREA = 0.8
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # The area halves after these queries.


class State(NamedTuple):
    """The best point that Square has found for each image, and the margin at that point."""

    point: Array
    margin: Array


def search(num_queries: int = 5000) -> Search:
    """Returns the search of Square, which scores its start and then `num_queries` changes."""
    return Search(_init, _step, np.arange(num_queries + 1, dtype=np.int32))


def sides(height: int, width: int) -> np.ndarray:
    """Returns the side of the squares in pixels, before the first halving and after each."""
    areas = FIRST_AREA / 2 ** np.arange(len(HALVINGS) + 1)
    return np.clip(np.rint(np.sqrt(areas * height * width)), 1, min(height, width)).astype(np.int32)


def num_halvings(query: Array) -> Array:
    """Returns how often the area has been halved before this query, which counts from 0."""
    return jnp.sum(query > jnp.array(HALVINGS))


def _init(batch: AttackBatch) -> State:
    """Returns the first state: a random start that has not been scored yet."""
    point = batch.project(MOVES[batch.threat.norm].start(batch))
    return State(point, jnp.full_like(batch.labels, -jnp.inf, jnp.float32))


def _step(logits_fn: LogitsFn, batch: AttackBatch, state: State, index: Array) -> StepResult:
    """Changes one random square of each point, and keeps the change if the margin rises."""
    keys = jax.vmap(jax.random.fold_in, (0, None))(batch.keys(), index)
    schedule, propose = sides(*batch.images.shape[1:3]), MOVES[batch.threat.norm].propose
    moved = batch.project(propose(keys, batch, state.point, schedule, num_halvings(index - 1)))
    candidate = jnp.where(index, moved, state.point)  # Step 0 scores the start.
    logits = logits_fn(candidate)
    margins = margin(logits, batch.labels)
    better = margins > state.margin
    kept = State(select(better, candidate, state.point), jnp.where(better, margins, state.margin))
    return kept, candidate, ~is_correct(logits, batch.labels)
