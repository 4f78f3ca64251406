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

from wscat_jax.data import neighbors, thumbnails

# A near-copy is closer than `scale * unrelated ** EXPONENT` by one of these distances, where
# `unrelated` is that distance to unrelated images. So the ratio falls where images are much alike.
ALIGNED_SCALE, TRIMMED_SCALE, EXPONENT = 0.25, 0.125, 1.25
NUM_CANDIDATES = 3  # So many neighbours of each image are compared with it.
FIRST_STEP_SLACK = 2.5  # After its first step, an alignment seldom gains more than this factor.
SAMPLE_SIZE = 1024
# The nearest images in the sample may be copies, so the three up to this rank stand for unrelated
# ones. A small sample takes a lower rank.
UNRELATED_RANK = 10
USUAL_DISTANCE = 0.5  # To unrelated images, where there are too few of them to measure it.
GROUP_SLACK = 2  # Two near-copies of one image may be twice as far from each other as from it.
PAIRS_PER_CHUNK = 256
NO_PAIRS = np.zeros((0, 2), int)


class Judge:
    """Decides which thumbnails are near-copies, by how far apart those of a population lie."""

    def __init__(self, population: np.ndarray) -> None:
        rows = np.random.default_rng(0).permutation(len(population))[: 4 * SAMPLE_SIZE]
        self._sample = thumbnails.distinct(population[rows])[:SAMPLE_SIZE]
        self._descriptors = neighbors.describe(self._sample)
        rank = min(UNRELATED_RANK, len(self._sample) // 3)
        self._ranks = np.arange(max(2, rank - 2), rank + 1)

    def has_copy(self, queries: np.ndarray, references: np.ndarray) -> np.ndarray:
        """Returns whether each of the `queries` is a near-copy of one of the `references`."""
        found = np.zeros(len(queries), bool)
        if len(queries) and len(references):
            found[self._pairs(queries, references)[:, 0]] = True
        return found

    def groups(self, small: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sorts thumbnails into groups, each of which shows one image.

        Near-copies are joined, but a chain of them, such as the frames of a film, may lead
        anywhere. So a thumbnail stays in a group only if it is also close to the group's first.

        Returns:
            The first row of each thumbnail's group, and the pairs of rows [P, 2] that are
            near-copies and yet lie in different groups.
        """
        pairs = self._pairs(small, small)
        first = connected(len(small), pairs)
        members = np.flatnonzero(first != np.arange(len(small)))
        is_close = np.zeros(len(members), bool)
        for is_mirrored in (False, True):
            rows = members[~is_close]
            candidates = rows, first[rows], np.full(len(rows), is_mirrored)
            is_close[~is_close] = self._are_close(small, small, candidates, GROUP_SLACK)
        first[members[~is_close]] = members[~is_close]
        return first, pairs[first[pairs[:, 0]] != first[pairs[:, 1]]]

    def _pairs(self, queries: np.ndarray, references: np.ndarray) -> np.ndarray:
        """Returns the rows [P, 2] of queries, each with that of a reference which it copies."""
        asking = neighbors.describe(queries)
        asked = asking if queries is references else neighbors.describe(references)
        candidates = neighbors.nearest(asking, asked, NUM_CANDIDATES)
        is_close = self._are_close(queries, references, candidates, slack=1)
        return np.stack(candidates[:2], axis=1)[is_close]

    def _are_close(
        self,
        queries: np.ndarray,
        references: np.ndarray,
        candidates: tuple[np.ndarray, np.ndarray, np.ndarray],
        slack: float,
    ) -> np.ndarray:
        """Returns whether each pair of `neighbors.nearest` is within `slack` times its limit."""

        def judge(start: int) -> np.ndarray:
            rows, others, is_mirrored = (x[start : start + PAIRS_PER_CHUNK] for x in candidates)
            second = references[others]
            second[is_mirrored] = second[is_mirrored, :, ::-1]
            distinct_rows, owners = np.unique(rows, return_inverse=True)
            return self._ratio_test(queries[distinct_rows], owners, second, slack)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            verdicts = pool.map(judge, range(0, len(candidates[0]), PAIRS_PER_CHUNK))
            return np.concatenate([np.zeros(0, bool), *verdicts])

    def _ratio_test(
        self, queries: np.ndarray, owners: np.ndarray, second: np.ndarray, slack: float
    ) -> np.ndarray:
        """Returns whether `queries[owners]` are near-copies of `second`, pair by pair.

        Aligning is costly, so the plain distance to unrelated images first rules out most pairs.
        """
        first = queries[owners]
        unrelated = self._unrelated(queries)
        if len(unrelated):
            residuals = thumbnails.standardised(queries) - thumbnails.standardised(unrelated[-1])
            plain = np.linalg.norm(residuals, axis=1)[owners]
        else:
            plain = np.full(len(first), USUAL_DISTANCE)

        def passes(
            measure: Callable[[np.ndarray, np.ndarray], np.ndarray], scale: float, rows: np.ndarray
        ) -> np.ndarray:
            """Returns those of the pairs in `rows` that are close enough by one distance."""
            distances = measure(first[rows], second[rows])
            may_pass = distances < slack * scale * plain[rows] ** EXPONENT
            rows, distances = rows[may_pass], distances[may_pass]
            if not (len(unrelated) and len(rows)):
                return rows
            asking, inverse = np.unique(owners[rows], return_inverse=True)
            usual = np.mean([measure(queries[asking], x[asking]) for x in unrelated], axis=0)
            return rows[distances < slack * scale * usual[inverse] ** EXPONENT]

        is_close = np.zeros(len(first), bool)
        is_close[passes(thumbnails.trimmed_distances, TRIMMED_SCALE, np.arange(len(first)))] = True
        rough = thumbnails.aligned_distances(first, second, num_steps=1)
        may_align = ~is_close & (rough < FIRST_STEP_SLACK * slack * ALIGNED_SCALE * plain**EXPONENT)
        aligned = passes(thumbnails.aligned_distances, ALIGNED_SCALE, np.flatnonzero(may_align))
        is_close[aligned] = True
        return is_close

    def _unrelated(self, queries: np.ndarray) -> list[np.ndarray]:
        """Returns the queries' closest unrelated thumbnails, rank by rank, if there are enough."""
        if not len(self._ranks):
            return []
        rows = neighbors.ranked(neighbors.describe(queries), self._descriptors, self._ranks)
        return [self._sample[column] for column in rows.T]


def connected(count: int, pairs: np.ndarray) -> np.ndarray:
    """Returns, for each of `count` rows, the first row that the `pairs` [P, 2] connect it to."""
    edges = sparse.coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    _, components = csgraph.connected_components(edges, directed=False)
    return np.unique(components, return_index=True)[1][components]
