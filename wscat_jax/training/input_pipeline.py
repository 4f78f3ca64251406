"""Chooses the rows of each batch, and hands their images to the compiled steps."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from flax import struct
from jax import Array

from wscat_jax.training import devices

PREFETCH_BATCHES = 4
LANES = 128  # A TPU's rows are so wide.

Batches = Iterator[tuple[Any, np.ndarray]]  # The step's `images`, and this host's `rows`.


class Sampler:
    """Labelled rows cycle through reshuffled passes. Others are drawn with replacement.

    A batch depends on the seed and the step alone, so resuming is exact.
    """

    def __init__(
        self,
        labeled: np.ndarray,
        unlabeled: np.ndarray,
        *,
        batch_size: int,
        unlabeled_fraction: float,
        seed: int,
        extra: np.ndarray | None = None,
        extra_fraction: float = 0,
    ) -> None:
        self.batch_size, self.extra, self.num_extra = batch_size, extra, 0
        if extra is not None:  # The rest of the batch keeps a row of each kind.
            self.num_extra = max(1, min(round(batch_size * extra_fraction), batch_size - 2))
        batch_size -= self.num_extra
        rounded = (
            max(1, int(batch_size * unlabeled_fraction + 1e-9)) if len(labeled) else batch_size
        )
        self.num_unlabeled = (
            rounded if len(unlabeled) and (unlabeled_fraction or not len(labeled)) else 0
        )
        self.num_labeled = batch_size - self.num_unlabeled
        self.labeled, self.unlabeled, self._seed = labeled, unlabeled, seed
        self._permutation = functools.lru_cache(maxsize=2)(self._shuffle)

    def rows(self, step: int) -> np.ndarray:
        """The global batch of `step`: its labelled rows, its unlabelled ones, then any extra."""
        positions = step * self.num_labeled + np.arange(self.num_labeled)
        passes, offsets = np.divmod(positions, len(self.labeled))
        labeled = [
            self._permutation(number)[offsets[passes == number]] for number in np.unique(passes)
        ]
        rng = np.random.default_rng([self._seed, 1, step])
        unlabeled = rng.choice(self.unlabeled, self.num_unlabeled)
        extra = [] if self.extra is None else [rng.choice(self.extra, self.num_extra)]
        return np.concatenate([*labeled, unlabeled, *extra]).astype(np.int32)

    def _shuffle(self, number: int) -> np.ndarray:
        return np.random.default_rng([self._seed, 0, number]).permutation(self.labeled)


@struct.dataclass
class FlatImages:
    """Images [N, H, W, C] as rows of whole lanes, from which a step takes its batch.

    A TPU stores any other shape with N innermost, and turns all of it round to take a few rows.
    """

    rows: Any
    shape: tuple[int, ...] = struct.field(pytree_node=False)  # Of one image.

    @classmethod
    def of(cls, images: np.ndarray) -> "FlatImages":
        rows = np.asarray(images).reshape(len(images), -1)
        missing = -rows.shape[1] % LANES
        return cls(np.pad(rows, ((0, 0), (0, missing))) if missing else rows, images.shape[1:])

    def __getitem__(self, which: Array) -> Array:
        return self.rows[which][:, : math.prod(self.shape)].reshape(-1, *self.shape)


class Joined:
    """Two arrays whose rows are numbered as if they were concatenated, which would copy them."""

    def __init__(self, first: np.ndarray, second: np.ndarray) -> None:
        self._first, self._second = first, second

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        is_second = rows >= len(self._first)
        taken = self._first[np.where(is_second, 0, rows)]
        taken[is_second] = self._second[rows[is_second] - len(self._first)]
        return taken


def resident(images: np.ndarray, batches: Iterable[np.ndarray]) -> Batches:
    """Copies all images to each device once. After that the host sends only row numbers."""
    on_devices = devices.replicate(FlatImages.of(images))
    for rows in batches:
        yield on_devices, devices.shard(rows)


def streamed(images: np.ndarray | Joined, batches: Iterable[np.ndarray]) -> Batches:
    """Reads only this host's share of each batch, from memory or a mapped file, ahead of time."""
    reading: collections.deque[Future[tuple[Any, np.ndarray]]] = collections.deque()
    with ThreadPoolExecutor(PREFETCH_BATCHES) as pool:
        for batch in batches:
            reading.append(pool.submit(lambda rows: (images[rows], rows), devices.shard(batch)))
            if len(reading) > PREFETCH_BATCHES:
                yield reading.popleft().result()
        yield from (future.result() for future in reading)
