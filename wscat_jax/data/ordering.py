"""Gives the one order in which test images are taken, so that the first few are a fair sample."""

from typing import Any

import numpy as np

from wscat_jax.data import published
from wscat_jax.data.dataset import Dataset


def shuffled(count: int) -> np.ndarray:
    """Returns a fixed random permutation of the numbers below `count`.

    It is the same for every run and seed, so that all are tested on the same images.
    """
    return np.random.default_rng(0).permutation(count)


def sample_order(images: Any) -> np.ndarray:
    """Returns the indices of test images in the order in which they are to be tested.

    That order is random and fixed. Only the real CIFAR test images, or any number of the first
    ones, stay in their official order, since the field quotes its figures on the first images.

    Args:
        images: uint8, or floats in [0, 1].
    """
    if published.is_cifar_test(images):
        return np.arange(len(images))
    return shuffled(len(images))


def order(dataset: Dataset) -> np.ndarray:
    """Returns the indices into `dataset.test` in the order in which they are to be tested."""
    if dataset.is_test_shuffled:
        return np.arange(len(dataset.test.labels))
    if dataset.originals is None or dataset.manifest:
        return sample_order(dataset.test.images)
    # These arrays were resized, and CIFAR can be recognised only by its original pixels.
    return sample_order(dataset.originals[len(dataset.train.labels) :])
