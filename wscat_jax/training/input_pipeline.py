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

PREFETCH_BATCHES = 4  # This many streamed batches are read ahead of the step.
LANES = 128  # The width of a TPU's vector registers.
ROUNDING_SLACK = 1e-9  # Keeps a product such as 100 * 0.29 from being rounded down to 28.
# The sampler's two random streams.
SHUFFLE_STREAM = 0
DRAW_STREAM = 1

# For each step, its `images` argument and this host's `rows`, as `step.train_step` takes them.
Batches = Iterator[tuple[Any, np.ndarray]]


class Sampler:
    """Chooses the rows of the training images that make up each batch.

    The labelled rows are taken in passes, each in a new random order. Unlabelled and extra rows are
    drawn with replacement. A batch depends on the seed and the step alone, so resuming is exact.

    Attributes:
        num_labeled: the number of labelled rows in each batch.
        num_unlabeled: the number of unlabelled rows in each batch.
        num_extra: the number of extra rows in each batch.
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
        """Divides the batch between the three kinds of row.

        Args:
            labeled: the row numbers of the labelled images to train on.
            unlabeled: the row numbers of the unlabelled images and the views to train on.
            batch_size: the size of a batch, over all devices.
            unlabeled_fraction: the unlabelled part of the batch, once the extra rows are set aside.
            seed: seeds the order of the rows.
            extra: the row numbers of the images of `data.extra`, if there are any.
            extra_fraction: the part of the whole batch that is taken from `extra`.
        """
        self.labeled = labeled
        self.unlabeled = unlabeled
        self.extra = extra
        self.batch_size = batch_size
        self._seed = seed
        self._cached_order = functools.lru_cache(maxsize=2)(self._labeled_order)

        self.num_extra = 0
        if extra is not None:  # Two places are left, for a labelled row and an unlabelled one.
            self.num_extra = max(1, min(round(batch_size * extra_fraction), batch_size - 2))
        remaining = batch_size - self.num_extra
        if len(unlabeled) and not len(labeled):
            self.num_unlabeled = remaining
        elif len(unlabeled) and unlabeled_fraction:
            self.num_unlabeled = max(1, int(remaining * unlabeled_fraction + ROUNDING_SLACK))
        else:
            self.num_unlabeled = 0
        self.num_labeled = remaining - self.num_unlabeled

    def rows(self, step: int) -> np.ndarray:
        """Returns the rows of the `step`'s global batch: labelled, unlabelled, and then extra."""
        parts = []
        positions = step * self.num_labeled + np.arange(self.num_labeled)
        pass_numbers, offsets = np.divmod(positions, len(self.labeled))
        for pass_number in np.unique(pass_numbers):
            order = self._cached_order(pass_number)
            parts.append(order[offsets[pass_numbers == pass_number]])

        rng = np.random.default_rng([self._seed, DRAW_STREAM, step])
        parts.append(rng.choice(self.unlabeled, self.num_unlabeled))
        if self.extra is not None:
            parts.append(rng.choice(self.extra, self.num_extra))
        return np.concatenate(parts).astype(np.int32)

    def _labeled_order(self, pass_number: int) -> np.ndarray:
        """Returns the labelled rows in the random order of one pass over them."""
        rng = np.random.default_rng([self._seed, SHUFFLE_STREAM, pass_number])
        return rng.permutation(self.labeled)


@struct.dataclass
class FlatImages:
    """Images [N, H, W, C], stored as flat rows from which a step can quickly take its batch.

    A TPU stores any other shape with N innermost, and transposes the whole array to take a few
    images.

    Attributes:
        rows: [N, H * W * C], padded with zeros to a multiple of `LANES` columns.
        shape: the shape of one image.
    """

    rows: Any
    shape: tuple[int, ...] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, images: np.ndarray) -> "FlatImages":
        """Returns the `images` [N, H, W, C], flattened and padded."""
        rows = np.asarray(images).reshape(len(images), -1)
        padding = -rows.shape[1] % LANES
        if padding:
            rows = np.pad(rows, ((0, 0), (0, padding)))
        return cls(rows, images.shape[1:])

    def __getitem__(self, indices: Array) -> Array:
        """Returns the images at these `indices`, as [len(indices), H, W, C]."""
        return self.rows[indices][:, : math.prod(self.shape)].reshape(-1, *self.shape)


class Joined:
    """Arrays that are indexed as if they were concatenated, without the cost of a copy."""

    def __init__(self, *parts: np.ndarray) -> None:
        self._parts = parts

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Returns these `rows`, where each array's are numbered after the previous array's."""
        first = self._parts[0]
        taken = np.empty((*rows.shape, *first.shape[1:]), first.dtype)
        start = 0
        for part in self._parts:
            is_in_part = (start <= rows) & (rows < start + len(part))
            taken[is_in_part] = part[rows[is_in_part] - start]
            start += len(part)
        return taken


def resident(images: np.ndarray, batches: Iterable[np.ndarray]) -> Batches:
    """Yields all the `images`, kept on the devices, with this host's rows of each batch.

    The images are copied to each device once. After that the host sends only row numbers.

    Args:
        images: uint8 [N, H, W, C].
        batches: the row numbers of each global batch.
    """
    on_devices = devices.replicate(FlatImages.of(images))
    for rows in batches:
        yield on_devices, devices.shard(rows)


def streamed(images: np.ndarray | Joined, batches: Iterable[np.ndarray]) -> Batches:
    """Yields the images and the rows of this host's share of each batch, read ahead on threads.

    Args:
        images: uint8 [N, H, W, C], in memory or in a mapped file.
        batches: the row numbers of each global batch.
    """

    def read(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return images[rows], rows

    pending: collections.deque[Future[tuple[np.ndarray, np.ndarray]]] = collections.deque()
    with ThreadPoolExecutor(PREFETCH_BATCHES) as pool:
        for batch in batches:
            pending.append(pool.submit(read, devices.shard(batch)))
            if len(pending) > PREFETCH_BATCHES:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
