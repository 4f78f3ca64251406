"""The one order of the test images. Any number of the first ones is a fair sample."""

from typing import Any

import numpy as np

from wscat_jax.data import published
from wscat_jax.data.dataset import Dataset


def shuffled(count: int) -> np.ndarray:
    """The same for every run and seed, so that all are tested on the same images."""
    return np.random.default_rng(0).permutation(count)


def sample_order(images: Any) -> np.ndarray:
    """Returns the rows of test images, uint8 or floats in [0, 1], in the order of sampling.

    That order is random and fixed. Only the real CIFAR test images, or any number of the first
    ones, stay in their official order, since the field quotes its figures on the first images.
    """
    if published.is_cifar_test(images):
        return np.arange(len(images))
    return shuffled(len(images))


def order(dataset: Dataset) -> np.ndarray:
    """Returns the rows of the data set's own test images, in the order of testing."""
    if dataset.is_test_shuffled:
        return np.arange(len(dataset.test.labels))
    if dataset.originals is None or dataset.manifest:
        return sample_order(dataset.test.images)
    return sample_order(dataset.originals[len(dataset.train.labels) :])
