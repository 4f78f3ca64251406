"""Finds the thumbnails that look most like a given one, or like its mirror image.

A few random projection trees divide the thumbnails into cells of a bounded size, and only those
that share a cell are compared. So N thumbnails cost N log N, whatever they show.

Thumbnails are compared by the dot products of their descriptors. See `compute_descriptors`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from wscat_jax.data.thumbnails import SIDE, standardised

COARSE_SIDE = SIDE // 2
# A descriptor is a vector of whole numbers with about this Euclidean length. Dot products are then
# exact in float32, so every processor finds the same neighbours, and a run's split is the same on
# all its hosts.
LENGTH = 1024
CELL_SIZE = 512
NUM_TREES = 4

# Indexing a descriptor by this permutation gives the descriptor of the mirror image.
_MIRRORED = np.arange(COARSE_SIDE**2).reshape(COARSE_SIDE, COARSE_SIDE)[:, ::-1].ravel()
_NO_SCORE = -2.0 * LENGTH**2  # No dot product is so low.


class Pairs(NamedTuple):
    """P pairs of a query and a reference.

    Attributes:
        query_rows: [P]. The row of each pair's query.
        reference_rows: [P]. The row of each pair's reference.
        is_mirrored: [P]. Whether the query is paired with the mirror image of the reference.
    """

    query_rows: np.ndarray
    reference_rows: np.ndarray
    is_mirrored: np.ndarray


def compute_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Returns a float32 vector for each thumbnail, by whose dot products they are compared.

    The vector is the standardised thumbnail at half the resolution, which is coarse enough to
    survive a small shift.
    """
    descriptors = np.empty((len(thumbnails), COARSE_SIDE**2), np.float32)
    for start in range(0, len(thumbnails), CELL_SIZE):
        chunk = slice(start, start + CELL_SIZE)
        pixels = thumbnails[chunk].astype(np.uint16)
        half_height = pixels[:, ::2] + pixels[:, 1::2]
        coarse = half_height[:, :, ::2] + half_height[:, :, 1::2]
        descriptors[chunk] = np.rint(LENGTH * standardised(coarse))
    return descriptors


def nearest(queries: np.ndarray, references: np.ndarray, count: int) -> Pairs:
    """Returns pairs of each query with up to `count` of its approximately nearest references.

    Both arrays hold descriptors. The mirror image of each reference is a candidate too. If
    `queries` and `references` are the same array, no query is its own neighbour.
    """
    rng = np.random.default_rng(0)
    num_trees = NUM_TREES if len(references) > CELL_SIZE else 1
    # As a candidate, a reference has the id 2 * row, and its mirror image has 2 * row + 1.
    ids = np.zeros((len(queries), num_trees, count), np.int32)
    scores = np.full(ids.shape, _NO_SCORE, np.float32)
    all_queries = np.arange(len(queries))
    all_references = np.arange(len(references))
    for tree in range(num_trees):
        for query_rows, cell in _cells(queries, references, all_queries, all_references, rng):
            products = _products_in_cell(queries, references, query_rows, cell)
            each_query = np.arange(len(query_rows))
            for rank in range(count):
                best = products.argmax(axis=1)
                ids[query_rows, tree, rank] = 2 * cell[best // 2] + best % 2
                scores[query_rows, tree, rank] = products[each_query, best]
                products[each_query, best] = _NO_SCORE
    shape = (len(queries), num_trees * count)
    query_rows, best_ids = _best_distinct(ids.reshape(shape), scores.reshape(shape), count)
    return Pairs(query_rows, reference_rows=best_ids // 2, is_mirrored=best_ids % 2 == 1)


def ranked(queries: np.ndarray, references: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Returns the rows [Q, len(ranks)] of the references that are each query's k-th nearest.

    Both arrays hold descriptors, and `ranks` lists the values of k, where 0 is the nearest. Every
    query is compared with every reference, so the references should be few.
    """
    products = (queries @ references.T).astype(np.int64)
    # One integer sorts by falling product, breaks a tie by the row, and has the row as remainder.
    keys = np.arange(len(references)) - products * len(references)
    count = ranks.max() + 1
    closest = np.sort(np.partition(keys, count - 1, axis=1)[:, :count], axis=1)
    return closest[:, ranks] % len(references)


def _products_in_cell(
    queries: np.ndarray, references: np.ndarray, query_rows: np.ndarray, cell: np.ndarray
) -> np.ndarray:
    """Returns the dot products of the queries at `query_rows` with the references at rows `cell`.

    The shape is [len(query_rows), 2 * len(cell)], since each reference is followed by its mirror
    image. If `queries` is `references`, a query's products with itself are `_NO_SCORE`.
    """
    members = references[cell]
    with_mirror_images = np.stack([members, members[:, _MIRRORED]], axis=1)
    products = queries[query_rows] @ with_mirror_images.reshape(2 * len(cell), -1).T
    if queries is references:
        is_itself = query_rows[:, None] == cell
        by_reference = products.reshape(len(query_rows), len(cell), 2)  # This is a view.
        by_reference[is_itself] = _NO_SCORE
    return products


def _cells(
    queries: np.ndarray,
    references: np.ndarray,
    query_rows: np.ndarray,
    reference_rows: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the rows of the queries and of the references in each cell of a random tree.

    It halves the `reference_rows` along random directions until at most `CELL_SIZE` remain, and
    sends each of the `query_rows` to its side of every cut. The directions are symmetric, so an
    image and its mirror image share a cell. A cell with many queries is yielded in several parts.
    """
    if not len(query_rows) or not len(reference_rows):
        return
    if len(reference_rows) <= CELL_SIZE:
        for start in range(0, len(query_rows), CELL_SIZE):
            yield query_rows[start : start + CELL_SIZE], reference_rows
        return
    one, other = references[rng.choice(reference_rows, 2, replace=False)]
    difference = one - other
    direction = difference + difference[_MIRRORED]
    positions = references[reference_rows] @ direction
    lower_half, upper_half = np.array_split(np.argsort(positions, stable=True), 2)
    lower_references = reference_rows[lower_half]
    upper_references = reference_rows[upper_half]
    if queries is references:
        lower_queries = lower_references
        upper_queries = upper_references
    else:
        is_upper = queries[query_rows] @ direction >= positions[upper_half[0]]
        lower_queries = query_rows[~is_upper]
        upper_queries = query_rows[is_upper]
    yield from _cells(queries, references, lower_queries, lower_references, rng)
    yield from _cells(queries, references, upper_queries, upper_references, rng)


def _best_distinct(
    ids: np.ndarray, scores: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Picks, for each query, up to `count` distinct candidates with the highest scores.

    Args:
        ids: [Q, M]. The candidates of each query, which may repeat.
        scores: [Q, M]. The score of each candidate, or `_NO_SCORE` for an empty place.
        count: the most candidates to keep for one query.

    Returns:
        Two flat arrays, with the query's row and the id of each candidate that is kept.
    """
    order = np.lexsort((ids, -scores), axis=1)
    ids = np.take_along_axis(ids, order, axis=1)
    is_kept = np.take_along_axis(scores, order, axis=1) > _NO_SCORE
    is_kept[:, 1:] &= ids[:, 1:] != ids[:, :-1]
    is_kept &= is_kept.cumsum(axis=1, dtype=np.int8) <= count
    query_rows, _ = np.nonzero(is_kept)
    return query_rows, ids[is_kept]
