"""Hands the training images to the compiled steps."""

import collections
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from wscat_jax.training import devices

BATCHES_AHEAD = 4

Batches = Iterator[tuple[Any, np.ndarray]]  # The step's `images`, and this host's `rows`.


def resident(images: np.ndarray, batches: Iterable[np.ndarray]) -> Batches:
    """Copies all images to each device once. After that the host sends only row numbers."""
    on_devices = devices.replicate(np.asarray(images))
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
