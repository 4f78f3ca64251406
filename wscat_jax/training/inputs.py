"""Hands the training images to the compiled steps."""

import collections
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from flax import struct
from jax import Array

from wscat_jax.training import devices

BATCHES_AHEAD = 4
LANES = 128  # A TPU's rows are so wide.

Batches = Iterator[tuple[Any, np.ndarray]]  # The step's `images`, and this host's `rows`.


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


def resident(images: np.ndarray, batches: Iterable[np.ndarray]) -> Batches:
    """Copies all images to each device once. After that the host sends only row numbers."""
    on_devices = devices.replicate(FlatImages.of(images))
    for rows in batches:
        yield on_devices, devices.shard(rows)


def streamed(images: np.ndarray, batches: Iterable[np.ndarray]) -> Batches:
    """Reads only this host's share of each batch, from memory or a mapped file, ahead of time."""
    reading: collections.deque[Future[tuple[Any, np.ndarray]]] = collections.deque()
    with ThreadPoolExecutor(BATCHES_AHEAD) as pool:
        for batch in batches:
            reading.append(pool.submit(lambda rows: (images[rows], rows), devices.shard(batch)))
            if len(reading) > BATCHES_AHEAD:
                yield reading.popleft().result()
        yield from (future.result() for future in reading)
