"""Finds near-copies: images that were saved again, resized, mirrored or slightly altered.

No fixed distance tells them from unrelated images. Two pairs of trousers in Fashion-MNIST are
closer than a photograph is to its own cropped copy. So an image is a near-copy of another if it is
several times closer to that one than to the unrelated images that most resemble it. This is the
ratio test of feature matching, on thumbnails. `benchmarks/near_copies.py` measures it.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from wscat_jax.data import neighbors
from wscat_jax.data.hashes import first_copies
from wscat_jax.data.neighbors import Pairs
from wscat_jax.data.thumbnails import aligned_distances, distinct, standardised, trimmed_distances

# By the aligned or by the trimmed distance, a near-copy is closer than `scale * d ** EXPONENT`,
# where d is the same distance to unrelated images. So the ratio falls where images are much alike.
ALIGNED_SCALE = 0.25
TRIMMED_SCALE = 0.125
EXPONENT = 1.25
NUM_CANDIDATES = 3  # This many neighbours of each image are compared with it.
FIRST_STEP_SLACK = 2.5  # After its first step, an alignment seldom gains more than this factor.
SAMPLE_SIZE = 1024  # The unrelated images are sought in a sample of this many thumbnails.
# An image's nearest neighbours in the sample may be its copies, so the three neighbours up to this
# rank stand for unrelated images. A small sample takes a lower rank, but never below the minimum.
UNRELATED_RANK = 10
MIN_UNRELATED_RANK = 2
USUAL_DISTANCE = 0.5  # The distance to unrelated images, where there are too few to measure it.
GROUP_SLACK = 2  # Two near-copies of one image may be twice as far from each other as from it.
PAIRS_PER_CHUNK = 256
NO_PAIRS = np.zeros((0, 2), int)


class Judge:
    """Decides which thumbnails are near-copies, relative to how far apart unrelated ones lie."""

    def __init__(self, population: np.ndarray) -> None:
        """Draws a fixed sample of these thumbnails, from which it will take unrelated images."""
        # More are drawn than are needed, since some may be equal.
        rows = np.random.default_rng(0).permutation(len(population))[: 4 * SAMPLE_SIZE]
        self._sample = distinct(population[rows])[:SAMPLE_SIZE]
        self._sample_descriptors = neighbors.compute_descriptors(self._sample)
        last_rank = min(UNRELATED_RANK, len(self._sample) // 3)
        self._unrelated_ranks = np.arange(max(MIN_UNRELATED_RANK, last_rank - 2), last_rank + 1)

    def has_copy(self, queries: np.ndarray, references: np.ndarray) -> np.ndarray:
        """Returns, for each thumbnail of `queries`, whether it is a near-copy of a reference."""
        is_copy = np.zeros(len(queries), bool)
        if len(queries) and len(references):
            query_rows = self._near_copy_pairs(queries, references)[:, 0]
            is_copy[query_rows] = True
        return is_copy

    def groups(self, thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sorts thumbnails into groups, each of which shows one image.

        Near-copies are joined, but a chain of them, such as the frames of a film, may lead
        anywhere. So a thumbnail stays in a group only if it is also close to the group's first.

        Returns:
            The first row of each thumbnail's group, and the pairs of rows [P, 2] that are
            near-copies and yet lie in different groups.
        """
        pairs = self._near_copy_pairs(thumbnails, thumbnails)
        first = connected(len(thumbnails), pairs)
        unconfirmed = np.flatnonzero(first != np.arange(len(thumbnails)))
        for is_mirrored in (False, True):
            with_first = Pairs(
                query_rows=unconfirmed,
                reference_rows=first[unconfirmed],
                is_mirrored=np.full(len(unconfirmed), is_mirrored),
            )
            is_close = self._are_close(thumbnails, thumbnails, with_first, GROUP_SLACK)
            unconfirmed = unconfirmed[~is_close]
        first[unconfirmed] = unconfirmed  # Each of these becomes a group of its own.
        is_across_groups = first[pairs[:, 0]] != first[pairs[:, 1]]
        return first, pairs[is_across_groups]

    def _near_copy_pairs(self, queries: np.ndarray, references: np.ndarray) -> np.ndarray:
        """Returns the pairs [P, 2] of a query's row and a reference's row that are near-copies.

        Both arguments are thumbnails. If they are the same array, none is paired with itself.
        """
        query_descriptors = neighbors.compute_descriptors(queries)
        if queries is references:
            reference_descriptors = query_descriptors
        else:
            reference_descriptors = neighbors.compute_descriptors(references)
        candidates = neighbors.nearest(query_descriptors, reference_descriptors, NUM_CANDIDATES)
        is_close = self._are_close(queries, references, candidates, slack=1)
        return np.stack([candidates.query_rows, candidates.reference_rows], axis=1)[is_close]

    def _are_close(
        self, queries: np.ndarray, references: np.ndarray, pairs: Pairs, slack: float
    ) -> np.ndarray:
        """Returns, for each pair of a query and a reference, whether the two are near-copies.

        It runs the ratio test on chunks of the pairs, on threads. `slack` multiplies the distance
        up to which two thumbnails count as near-copies.
        """

        def test_chunk(start: int) -> np.ndarray:
            """Returns the verdicts of the ratio test on the chunk of pairs from this index."""
            chunk = slice(start, start + PAIRS_PER_CHUNK)
            is_mirrored = pairs.is_mirrored[chunk]
            partners = references[pairs.reference_rows[chunk]]
            partners[is_mirrored] = partners[is_mirrored, :, ::-1]
            distinct_rows, query_of_pair = np.unique(pairs.query_rows[chunk], return_inverse=True)
            return self._ratio_test(queries[distinct_rows], query_of_pair, partners, slack)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            verdicts = pool.map(test_chunk, range(0, len(pairs.query_rows), PAIRS_PER_CHUNK))
            return np.concatenate([np.zeros(0, bool), *verdicts])

    def _ratio_test(
        self, queries: np.ndarray, query_of_pair: np.ndarray, partners: np.ndarray, slack: float
    ) -> np.ndarray:
        """Returns, for P pairs, whether the query is far closer to its partner than to others.

        A pair may pass by the trimmed distance or by the aligned one. Aligning is costly, so the
        plain Euclidean distance to unrelated images first rules out most pairs.

        Args:
            queries: the distinct thumbnails that come first in the pairs.
            query_of_pair: [P]. The row in `queries` of each pair's first thumbnail.
            partners: the second thumbnail of each pair.
            slack: multiplies the distance up to which a pair passes.
        """
        paired_queries = queries[query_of_pair]
        unrelated = self._unrelated_neighbors(queries)
        if unrelated:
            residuals = standardised(queries) - standardised(unrelated[-1])
            plain_to_unrelated = np.linalg.norm(residuals, axis=1)[query_of_pair]
        else:
            plain_to_unrelated = np.full(len(partners), USUAL_DISTANCE)

        def passing_pairs(
            measure: Callable[[np.ndarray, np.ndarray], np.ndarray], scale: float, pairs: np.ndarray
        ) -> np.ndarray:
            """Returns the indices, among `pairs`, that pass the ratio test by one `measure`."""
            distances = measure(paired_queries[pairs], partners[pairs])
            may_pass = distances < slack * scale * plain_to_unrelated[pairs] ** EXPONENT
            pairs = pairs[may_pass]
            distances = distances[may_pass]
            if not unrelated or not len(pairs):
                return pairs
            rows, row_of_pair = np.unique(query_of_pair[pairs], return_inverse=True)
            by_rank = [measure(queries[rows], others[rows]) for others in unrelated]
            to_unrelated = np.mean(by_rank, axis=0)[row_of_pair]
            return pairs[distances < slack * scale * to_unrelated**EXPONENT]

        is_close = np.zeros(len(partners), bool)
        is_close[passing_pairs(trimmed_distances, TRIMMED_SCALE, np.arange(len(partners)))] = True

        after_one_step = aligned_distances(paired_queries, partners, num_steps=1)
        rough_limit = FIRST_STEP_SLACK * slack * ALIGNED_SCALE * plain_to_unrelated**EXPONENT
        worth_aligning = np.flatnonzero(~is_close & (after_one_step < rough_limit))
        is_close[passing_pairs(aligned_distances, ALIGNED_SCALE, worth_aligning)] = True
        return is_close

    def _unrelated_neighbors(self, queries: np.ndarray) -> list[np.ndarray]:
        """Returns thumbnails from the sample that resemble the queries but are not their copies.

        The list has an array for each of up to three ranks of neighbours, with a thumbnail for each
        query. It is empty if the sample is too small.
        """
        if not len(self._unrelated_ranks):
            return []
        descriptors = neighbors.compute_descriptors(queries)
        rows = neighbors.ranked(descriptors, self._sample_descriptors, self._unrelated_ranks)
        return [self._sample[rows_at_rank] for rows_at_rank in rows.T]


def connected(count: int, pairs: np.ndarray) -> np.ndarray:
    """Returns, for each of `count` rows, the first row of its connected component.

    The `pairs` of rows [P, 2] are the edges of the graph.
    """
    weights = np.ones(len(pairs), bool)
    edges = sparse.coo_array((weights, (pairs[:, 0], pairs[:, 1])), shape=(count, count))
    _, component_of_row = csgraph.connected_components(edges, directed=False)
    return first_copies(component_of_row)
