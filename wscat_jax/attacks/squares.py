"""Square (Andriushchenko et al. 2020): a random search that needs no gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wscat_jax.attacks import threat
from wscat_jax.attacks.search import Problem, Search, select
from wscat_jax.attacks.threat import LogitsFn

FIRST_AREA = 0.8
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


class State(NamedTuple):
    point: Array
    margin: Array


def search(image_shape: tuple[int, ...], num_queries: int = 5000) -> Search:
    # A first square of side 0 evaluates the start.
    cues = np.stack([np.arange(num_queries + 1), [0, *sides(image_shape, num_queries)]], axis=1)
    return Search(_init, _step, cues.astype(np.int32))


def sides(image_shape: tuple[int, ...], num_queries: int) -> np.ndarray:
    """The side of each query's square."""
    height, width, _ = image_shape
    area = FIRST_AREA / 2 ** np.searchsorted(HALVINGS, np.arange(num_queries))
    return np.clip(np.rint(np.sqrt(area * height * width)), 1, min(height, width))


def _init(problem: Problem) -> State:
    shape = (1, *problem.images.shape[2:])
    stripes = jax.vmap(lambda key: jax.random.rademacher(key, shape, jnp.float32))(problem.keys())
    point = problem.project(problem.images + problem.epsilon * stripes)
    return State(point, jnp.full_like(problem.labels, -jnp.inf, jnp.float32))


def _step(
    logits_fn: LogitsFn, problem: Problem, state: State, cue: Array
) -> tuple[State, Array, Array]:
    index, side = cue
    height, width, channels = problem.images.shape[1:]

    def draw_square(key: Array) -> Array:
        draws = jax.random.uniform(jax.random.fold_in(key, index), (2 + channels,), jnp.float32)

        def covered(size: int, draw: Array) -> Array:
            offset = jnp.arange(size) - (draw * (size - side + 1)).astype(jnp.int32)
            return (offset >= 0) & (offset < side)

        inside = covered(height, draws[0])[:, None, None] & covered(width, draws[1])[:, None]
        return jnp.where(inside, jnp.where(draws[2:] < 0.5, -2.0, 2.0), 0.0)

    tried = problem.project(state.point + problem.epsilon * jax.vmap(draw_square)(problem.keys()))
    logits = logits_fn(tried)
    margin = threat.margin(logits, problem.labels)
    better = margin > state.margin
    kept = State(select(better, tried, state.point), jnp.where(better, margin, state.margin))
    return kept, tried, ~threat.is_correct(logits, problem.labels)
