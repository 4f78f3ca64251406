"""Square (Andriushchenko et al. 2020): a random search that needs no gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wscat_jax.attacks.criteria import is_correct, margin
from wscat_jax.attacks.search import Problem, Search, StepResult, select
from wscat_jax.attacks.tracing import LogitsFn

FIRST_AREA = 0.8
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


class State(NamedTuple):
    point: Array
    margin: Array


def search(num_queries: int = 5000) -> Search:
    return Search(_init, _step, np.arange(num_queries + 1, dtype=np.int32))


def square_side(query: Array, height: int, width: int) -> Array:
    """The side of the square of a `query`, which counts from 0."""
    areas = FIRST_AREA / 2 ** np.arange(len(HALVINGS) + 1)
    sides = np.clip(np.rint(np.sqrt(areas * height * width)), 1, min(height, width))
    return jnp.asarray(sides, jnp.int32)[jnp.sum(query > jnp.array(HALVINGS))]


def _init(problem: Problem) -> State:
    shape = (1, *problem.images.shape[2:])
    stripes = jax.vmap(lambda key: jax.random.rademacher(key, shape, jnp.float32))(problem.keys())
    point = problem.project(problem.images + problem.threat.epsilon * stripes)
    return State(point, jnp.full_like(problem.labels, -jnp.inf, jnp.float32))


def _step(logits_fn: LogitsFn, problem: Problem, state: State, index: Array) -> StepResult:
    height, width, channels = problem.images.shape[1:]
    side = jnp.where(index, square_side(index - 1, height, width), 0)  # Step 0 scores the start.

    def draw_square(key: Array) -> Array:
        draws = jax.random.uniform(jax.random.fold_in(key, index), (2 + channels,), jnp.float32)

        def covered(size: int, draw: Array) -> Array:
            offset = jnp.arange(size) - (draw * (size - side + 1)).astype(jnp.int32)
            return (offset >= 0) & (offset < side)

        inside = covered(height, draws[0])[:, None, None] & covered(width, draws[1])[:, None]
        return jnp.where(inside, jnp.where(draws[2:] < 0.5, -2.0, 2.0), 0.0)

    squares = jax.vmap(draw_square)(problem.keys())
    candidate = problem.project(state.point + problem.threat.epsilon * squares)
    logits = logits_fn(candidate)
    margins = margin(logits, problem.labels)
    better = margins > state.margin
    kept = State(select(better, candidate, state.point), jnp.where(better, margins, state.margin))
    return kept, candidate, ~is_correct(logits, problem.labels)
