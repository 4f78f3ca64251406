"""Finds the thumbnails that look most like a given one, or like its mirror image.

A few random projection trees divide the thumbnails into cells of a bounded size, and only those
that share a cell are compared. So N thumbnails cost N log N, whatever they show.
"""

from collections.abc import Iterator

import numpy as np

from wscat_jax.data import thumbnails

COARSE_SIDE = thumbnails.SIDE // 2
# Descriptors are whole numbers of this length. Their dot products are then exact in float32, so
# every processor finds the same neighbours, and a run's split is the same on all its hosts.
LENGTH = 1024
CELL_SIZE = 512
NUM_TREES = 4

_MIRRORED = np.arange(COARSE_SIDE**2).reshape(COARSE_SIDE, COARSE_SIDE)[:, ::-1].ravel()
_LOWEST = -2.0 * LENGTH**2  # No dot product is so low.


def describe(small: np.ndarray) -> np.ndarray:
    """Returns a float32 descriptor of each thumbnail, coarse enough to survive a small shift."""
    descriptors = np.empty((len(small), COARSE_SIDE**2), np.float32)
    for start in range(0, len(small), CELL_SIZE):
        pixels = small[start : start + CELL_SIZE].astype(np.uint16)
        halved = pixels[:, ::2] + pixels[:, 1::2]
        coarse = halved[:, :, ::2] + halved[:, :, 1::2]
        descriptors[start : start + CELL_SIZE] = np.rint(LENGTH * thumbnails.standardised(coarse))
    return descriptors


def nearest(
    queries: np.ndarray, references: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns up to `count` close references for each query. Both are descriptors.

    If `queries` is `references`, none is its own neighbour.

    Returns:
        For each pair, the query's row, the reference's row, and whether the reference is mirrored.
    """
    rng = np.random.default_rng(0)
    num_trees = NUM_TREES if len(references) > CELL_SIZE else 1
    # A reference is numbered 2 * row, and its mirror image 2 * row + 1.
    numbers = np.zeros((len(queries), num_trees, count), np.int32)
    scores = np.full(numbers.shape, _LOWEST, np.float32)
    for tree in range(num_trees):
        all_rows = np.arange(len(queries)), np.arange(len(references))
        for asking, cell in _cells(queries, references, *all_rows, rng):
            members = references[cell]
            both_ways = np.stack([members, members[:, _MIRRORED]], axis=1)
            products = queries[asking] @ both_ways.reshape(2 * len(cell), -1).T
            if queries is references:
                products.reshape(len(asking), -1, 2)[asking[:, None] == cell] = _LOWEST
            for rank in range(count):
                best = products.argmax(axis=1)
                numbers[asking, tree, rank] = 2 * cell[best // 2] + best % 2
                scores[asking, tree, rank] = products[np.arange(len(asking)), best]
                products[np.arange(len(asking)), best] = _LOWEST
    shape = len(queries), num_trees * count
    rows, chosen = _best_distinct(numbers.reshape(shape), scores.reshape(shape), count)
    return rows, chosen // 2, chosen % 2 == 1


def ranked(queries: np.ndarray, references: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Returns the rows of each query's neighbours at these ranks from 0, among a few references."""
    products = (queries @ references.T).astype(np.int64)
    keys = np.arange(len(references)) - products * len(references)  # The row breaks a tie.
    count = ranks.max() + 1
    closest = np.sort(np.partition(keys, count - 1, axis=1)[:, :count], axis=1)
    return closest[:, ranks] % len(references)


def _cells(
    queries: np.ndarray,
    references: np.ndarray,
    asking: np.ndarray,
    cell: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields rows of queries with the rows of the references in their cell of one random tree.

    Each cut has a symmetric direction, so an image and its mirror image share a cell.
    """
    if not (len(asking) and len(cell)):
        return
    if len(cell) <= CELL_SIZE:
        for start in range(0, len(asking), CELL_SIZE):
            yield asking[start : start + CELL_SIZE], cell
        return
    one, other = references[rng.choice(cell, 2, replace=False)]
    direction = (one - other) + (one - other)[_MIRRORED]
    positions = references[cell] @ direction
    order = np.argsort(positions, stable=True)
    lower, upper = np.array_split(order, 2)
    if queries is references:
        yield from _cells(queries, references, cell[lower], cell[lower], rng)
        yield from _cells(queries, references, cell[upper], cell[upper], rng)
        return
    is_upper = queries[asking] @ direction >= positions[upper[0]]
    yield from _cells(queries, references, asking[~is_upper], cell[lower], rng)
    yield from _cells(queries, references, asking[is_upper], cell[upper], rng)


def _best_distinct(
    numbers: np.ndarray, scores: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns rows and numbers: the `count` different numbers of each row that score highest."""
    order = np.lexsort((numbers, -scores), axis=1)
    numbers = np.take_along_axis(numbers, order, axis=1)
    is_kept = np.take_along_axis(scores, order, axis=1) > _LOWEST
    is_kept[:, 1:] &= numbers[:, 1:] != numbers[:, :-1]
    is_kept &= is_kept.cumsum(axis=1, dtype=np.int8) <= count
    return np.nonzero(is_kept)[0], numbers[is_kept]
