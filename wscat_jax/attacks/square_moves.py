"""Where Square starts, and how it changes one square of an image, in each norm."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wscat_jax.attacks.search import AttackBatch
from wscat_jax.attacks.threat import L2

TILES_PER_SIDE = 5  # Of the start in L2.


class Moves(NamedTuple):
    """Both functions give points that are yet to be projected.

    Attributes:
        start: `start(batch)`.
        propose: `propose(keys, batch, points, sides, level)` changes a square of `sides[level]`.
    """

    start: Callable[[AttackBatch], Array]
    propose: Callable[[Array, AttackBatch, Array, np.ndarray, Array], Array]


class _Square(NamedTuple):
    rows: Array  # [H, 1]: each pixel's row in the square.
    columns: Array  # [1, W]
    inside: Array  # [H, W, 1]


def _square(draws: Array, side: Array, height: int, width: int) -> _Square:
    """The square at the place that two uniform `draws` choose."""
    rows = jnp.arange(height)[:, None] - (draws[0] * (height - side + 1)).astype(jnp.int32)
    columns = jnp.arange(width)[None] - (draws[1] * (width - side + 1)).astype(jnp.int32)
    inside = (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)
    return _Square(rows, columns, inside[..., None])


def _signs(draws: Array) -> Array:
    return jnp.where(draws < 0.5, -1.0, 1.0)


def _linf_start(batch: AttackBatch) -> Array:
    """Vertical stripes."""
    shape = (1, *batch.images.shape[2:])
    stripes = jax.vmap(lambda key: jax.random.rademacher(key, shape, jnp.float32))(batch.keys())
    return batch.images + batch.threat.epsilon * stripes


def _linf_propose(
    keys: Array, batch: AttackBatch, points: Array, sides: np.ndarray, level: Array
) -> Array:
    """Each channel of the square goes to one end of its range."""
    height, width, channels = points.shape[1:]

    def draw(key: Array) -> Array:
        draws = jax.random.uniform(key, (2 + channels,), jnp.float32)
        square = _square(draws, jnp.asarray(sides)[level], height, width)
        return jnp.where(square.inside, 2 * _signs(draws[2:]), 0.0)

    return points + batch.threat.epsilon * jax.vmap(draw)(keys)


def dipole(side: int) -> np.ndarray:
    """The paper's η, of length 1: a peak in the upper half of a square, and a trough below it."""

    def peak(height: int) -> np.ndarray:
        rows, columns = np.abs(np.arange(height) - height // 2), np.abs(np.arange(side) - side // 2)
        rings = 1 / np.arange(1, side // 2 + 2) ** 2
        values = np.cumsum(rings[::-1])[::-1][np.maximum.outer(rows, columns)]
        return values / np.linalg.norm(values) if height else values

    halves = np.concatenate([peak(side // 2), -peak(side - side // 2)])
    return (halves / np.linalg.norm(halves)).astype(np.float32)


def _l2_start(batch: AttackBatch) -> Array:
    """A grid of dipoles, each turned and signed at random."""
    height, width, channels = batch.images.shape[1:]
    side = max(min(height, width) // TILES_PER_SIDE, 1)
    grid, pattern = (height // side, width // side), dipole(side)[..., None]
    margins = [(size % side // 2, size % side - size % side // 2) for size in (height, width)]

    def draw(key: Array) -> Array:
        draws = jax.random.uniform(key, (*grid, 1, 1, 1 + channels), jnp.float32)
        tiles = jnp.where(draws[..., :1] < 0.5, pattern, pattern.swapaxes(0, 1))
        tiled = (tiles * _signs(draws[..., 1:])).swapaxes(1, 2)
        return jnp.pad(tiled.reshape(grid[0] * side, grid[1] * side, channels), [*margins, (0, 0)])

    noise = jax.vmap(draw)(batch.keys())
    return batch.images + batch.threat.epsilon * L2.steepest_ascent(noise)


def _l2_propose(
    keys: Array, batch: AttackBatch, points: Array, sides: np.ndarray, level: Array
) -> Array:
    """Clears one square, and spends its part of ε, and any spare, on a dipole in another."""
    height, width, channels = points.shape[1:]
    sides = np.minimum(np.maximum(sides, 3) | 1, min(height, width))  # Odd, to have a centre.
    patterns = np.stack([np.pad(dipole(side), (0, sides[0] - side)) for side in sides])
    side, pattern = jnp.asarray(sides)[level], jnp.asarray(patterns)[level]

    def energy(values: Array) -> Array:
        return jnp.sum(values**2, axis=(0, 1))

    def unit(values: Array) -> Array:
        return values / (jnp.sqrt(energy(values)) + 1e-12)

    def draw(key: Array, perturbation: Array, epsilon: Array) -> Array:
        draws = jax.random.uniform(key, (5 + channels,), jnp.float32)
        filled, cleared = (_square(part, side, height, width) for part in (draws[:2], draws[2:4]))
        turned = jnp.where(draws[4] < 0.5, pattern, pattern.T)
        placed = turned[filled.rows.clip(0, side - 1), filled.columns.clip(0, side - 1), None]
        shape = unit(
            filled.inside * (placed * _signs(draws[5:]) + unit(filled.inside * perturbation))
        )
        spare = jnp.maximum(epsilon**2 - energy(perturbation).sum(), 0) / channels
        changed = filled.inside | cleared.inside
        length = jnp.sqrt(energy(changed * perturbation) + spare)
        return jnp.where(changed, shape * length, perturbation)

    moved = jax.vmap(draw)(keys, points - batch.images, batch.threat.epsilon)
    return batch.images + batch.threat.epsilon * L2.steepest_ascent(moved)


MOVES = {"linf": Moves(_linf_start, _linf_propose), "l2": Moves(_l2_start, _l2_propose)}
