"""Recognises published benchmarks by their pixels, in whatever file they come."""

import functools
from pathlib import Path

import numpy as np

from wscat_jax.data.hashes import short_hashes

CIFAR_SHAPE = (32, 32, 3)
# `cifar_test_hashes.npz` has the low 32 bits of each test image's short hash. This many of the
# first hashes are in the official order. They were taken from a copy of CIFAR-100 that had lost the
# order of the rest.
NUM_ORDERED = {"cifar10": 10_000, "cifar100": 10}
# The sums, modulo 2^64, of the short hashes of a benchmark's training images and test images.
SPLIT_SUMS = {
    (0x3B68DBEF0CD11A94, 0xB22EE3F7F430A13F): "CIFAR-10",
    (0x69ECC9814B1A58CE, 0x12562BB47992EF47): "CIFAR-100",
    (0xABA2ACA04402DCE9, 0xE4AE298718A30321): "the digits",
}


def is_published_split(train_hashes: np.ndarray, test_hashes: np.ndarray) -> bool:
    """Returns whether these are the hashes of all the training and test images of a benchmark.

    It knows CIFAR-10, CIFAR-100 and the packaged digits. The order of the images does not matter.
    """
    return (int(train_hashes.sum()), int(test_hashes.sum())) in SPLIT_SUMS


def is_cifar_test(images: np.ndarray) -> bool:
    """Returns whether these are the test images of CIFAR-10 or CIFAR-100, in the official order.

    Any number of the first ones count too.

    The images are uint8, or floats in [0, 1]. Every one is checked, since a file may begin with
    the real images and go on with corrupted ones.
    """
    if not len(images) or np.shape(images[0]) != CIFAR_SHAPE:
        return False
    (first_hash,) = _hashes_in_32_bits(images[:1])
    for name, official in _cifar_test_hashes().items():
        if len(images) > len(official) or first_hash != official[0]:
            continue
        hashes = _hashes_in_32_bits(images)
        num_ordered = min(len(images), NUM_ORDERED[name])
        is_ordered = np.array_equal(hashes[:num_ordered], official[:num_ordered])
        return is_ordered and bool(np.isin(hashes, official).all())
    return False


@functools.cache
def _cifar_test_hashes() -> dict[str, np.ndarray]:
    """Returns the packaged hashes of the test images, under "cifar10" and "cifar100"."""
    with np.load(Path(__file__).with_name("cifar_test_hashes.npz")) as stored:
        return dict(stored)


def _hashes_in_32_bits(images: np.ndarray) -> np.ndarray:
    """Returns the low 32 bits of each image's short hash. Floats are first rounded to uint8."""
    return short_hashes(_as_uint8(image) for image in images).astype(np.uint32)


def _as_uint8(image: np.ndarray) -> np.ndarray:
    """Returns an image of floats in [0, 1] rounded to 8 bits, and a uint8 image as it is."""
    image = np.asarray(image)
    if image.dtype == np.uint8:
        return image
    levels = np.nan_to_num(image.astype(np.float32)).clip(0, 1) * 255
    return np.rint(levels).astype(np.uint8)
