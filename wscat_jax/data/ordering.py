"""The one order of the test images. Any number of the first ones is a fair sample."""

import numpy as np

from wscat_jax.data import published
from wscat_jax.data.dataset import Dataset

# The first test labels of CIFAR-10 and CIFAR-100. The field quotes figures on their first images.
OFFICIAL_STARTS = ((3, 8, 8, 0, 6, 6, 1, 6, 3, 1), (49, 33, 72, 51, 71, 92, 15, 14, 23, 0))


def shuffled(count: int) -> np.ndarray:
    """The same for every run and seed, so that all are tested on the same images."""
    return np.random.default_rng(0).permutation(count)


def sample_order(images: np.ndarray) -> np.ndarray:
    """Returns the rows of test images, uint8 or floats in [0, 1], in the order of sampling.

    That order is random and fixed. Only the real CIFAR test images, or any number of the first
    ones, stay in their official order, since the field quotes its figures on the first images.
    """
    if published.is_cifar_test(images):
        return np.arange(len(images))
    return shuffled(len(images))


def order(dataset: Dataset) -> np.ndarray:
    """The rows of the data set's own test images."""
    labels = dataset.test.labels
    if dataset.is_test_shuffled or tuple(labels[:10]) in OFFICIAL_STARTS:
        return np.arange(len(labels))
    return shuffled(len(labels))


def is_grouped(labels: np.ndarray) -> bool:
    """Whether the labels come class by class, or far more nearly so than chance would have it."""
    counts, num_changes = np.bincount(labels), np.count_nonzero(np.diff(labels))
    expected = (1 - np.sum((counts / len(labels)) ** 2)) * (len(labels) - 1)
    is_sorted = 0 < num_changes < np.count_nonzero(counts)
    return bool(is_sorted or num_changes < expected - 5 * np.sqrt(len(labels) / 4))
