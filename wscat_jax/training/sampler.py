"""The rows of each batch. They depend on the seed and the step alone, so resuming is exact."""

import functools

import numpy as np


class Sampler:
    """Labelled rows cycle through reshuffled passes. Unlabelled ones are drawn with replacement."""

    def __init__(
        self,
        labeled: np.ndarray,
        unlabeled: np.ndarray,
        *,
        batch_size: int,
        unlabeled_share: float,
        seed: int,
    ) -> None:
        self.batch_size = batch_size
        rounded = max(1, int(batch_size * unlabeled_share + 1e-9))
        self.num_unlabeled = rounded if len(unlabeled) and unlabeled_share else 0
        self.num_labeled = batch_size - self.num_unlabeled
        self._labeled, self.unlabeled, self._seed = labeled, unlabeled, seed
        self._pass = functools.lru_cache(maxsize=2)(self._shuffle)

    def rows(self, step: int) -> np.ndarray:
        """The global batch of `step`: `num_labeled` labelled rows, then the unlabelled ones."""
        positions = step * self.num_labeled + np.arange(self.num_labeled)
        passes, offsets = np.divmod(positions, len(self._labeled))
        labeled = [self._pass(number)[offsets[passes == number]] for number in np.unique(passes)]
        rng = np.random.default_rng([self._seed, 1, step])
        unlabeled = rng.choice(self.unlabeled, self.num_unlabeled)
        return np.concatenate([*labeled, unlabeled]).astype(np.int32)

    def _shuffle(self, number: int) -> np.ndarray:
        return np.random.default_rng([self._seed, 0, number]).permutation(self._labeled)
