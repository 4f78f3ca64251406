"""Square's random moves in each norm: its start, and its change to one square of an image."""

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
    """Square's two moves in one norm. Both return points that have yet to be projected.

    Attributes:
        start: `start(batch)` draws the first points.
        propose: `propose(keys, batch, points, sides, level)` changes a square of `sides[level]`.
    """

    start: Callable[[AttackBatch], Array]
    propose: Callable[[Array, AttackBatch, Array, np.ndarray, Array], Array]


class _Square(NamedTuple):
    """The place of a square in an image."""

    rows: Array  # [H, 1]: each pixel's row in the square.
    columns: Array  # [1, W]
    inside: Array  # [H, W, 1]


def _square(draws: Array, side: Array, height: int, width: int) -> _Square:
    """Returns the square of this `side` at the place that two uniform `draws` choose."""
    rows = jnp.arange(height)[:, None] - (draws[0] * (height - side + 1)).astype(jnp.int32)
    columns = jnp.arange(width)[None] - (draws[1] * (width - side + 1)).astype(jnp.int32)
    inside = (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)
    return _Square(rows, columns, inside[..., None])


def _signs(draws: Array) -> Array:
    """Returns -1 or 1 for each uniform draw, with equal chances."""
    return jnp.where(draws < 0.5, -1.0, 1.0)


def _linf_start(batch: AttackBatch) -> Array:
    """Returns the images with random vertical stripes of ±ε added."""
    shape = (1, *batch.images.shape[2:])
    stripes = jax.vmap(lambda key: jax.random.rademacher(key, shape, jnp.float32))(batch.keys())
    return batch.images + batch.threat.epsilon * stripes


def _linf_propose(
    keys: Array, batch: AttackBatch, points: Array, sides: np.ndarray, level: Array
) -> Array:
    """Returns the points with each channel of one random square moved by ±2ε.

    The projection then leaves that channel at one end of its range.
    """
    height, width, channels = points.shape[1:]

    def draw(key: Array) -> Array:
        draws = jax.random.uniform(key, (2 + channels,), jnp.float32)
        square = _square(draws, jnp.asarray(sides)[level], height, width)
        return jnp.where(square.inside, 2 * _signs(draws[2:]), 0.0)

    return points + batch.threat.epsilon * jax.vmap(draw)(keys)


def dipole(side: int) -> np.ndarray:
    """Returns the paper's pattern η, of length 1: a square with a peak above and a trough below."""

    def peak(height: int) -> np.ndarray:
        rows, columns = np.abs(np.arange(height) - height // 2), np.abs(np.arange(side) - side // 2)
        rings = 1 / np.arange(1, side // 2 + 2) ** 2
        values = np.cumsum(rings[::-1])[::-1][np.maximum.outer(rows, columns)]
        return values / np.linalg.norm(values) if height else values

    halves = np.concatenate([peak(side // 2), -peak(side - side // 2)])
    return (halves / np.linalg.norm(halves)).astype(np.float32)


def _l2_start(batch: AttackBatch) -> Array:
    """Returns the images with a grid of dipoles added, each turned and signed at random."""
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
    """Returns the points with one random square cleared, and a dipole added in another.

    The dipole gets the part of ε that the two squares held, and any part that was unused.
    """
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
