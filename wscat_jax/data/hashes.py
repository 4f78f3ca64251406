"""Hashes of images, and the record of the images that a model has been trained on."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np


class SeenImages(NamedTuple):
    """The images that a model, and every model that it started from, was trained on."""

    hashes: np.ndarray
    is_complete: bool = True

    def union(self, other: "SeenImages") -> "SeenImages":
        is_complete = self.is_complete and other.is_complete
        return SeenImages(np.union1d(self.hashes, other.hashes), is_complete)

    def warnings(self, test_hashes: np.ndarray) -> list[str]:
        """`test_hashes` has a row for each test image, which is known if any of its hashes is."""
        if count := np.isin(test_hashes, self.hashes).any(axis=1).sum():
            return [
                f"{count} of the {len(test_hashes)} test images are also among the training images "
                "of this model, or of one that it started from. That flatters the figures."
            ]
        unknown = (
            "The training images of this model, or of one that it started from, are not all on "
            "record. It may have trained on test images, which would flatter the figures."
        )
        return [] if self.is_complete else [unknown]


def digest(image: str | np.ndarray) -> bytes:
    """The SHA-256 of an array's shape and pixels, or of a file's content."""
    if isinstance(image, np.ndarray):
        return hashlib.sha256(f"{image.shape}".encode() + image.tobytes()).digest()
    with Path(image).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def short_hashes(images: Iterable[str | np.ndarray]) -> np.ndarray:
    return np.array([int.from_bytes(digest(image)[:8]) for image in images], np.uint64)


def first_copies(hashes: np.ndarray) -> np.ndarray:
    """For each image, the row of the first that has the same hash."""
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return first[inverse]


def image_ids(images: np.ndarray) -> np.ndarray:
    """A different uint64 for each image, from its pixels. Its copies get the following numbers.

    Stored outcomes are matched by these numbers, so they cannot become `short_hashes`.
    """
    copies: Counter[int] = Counter()
    ids = []
    for image in images:
        first = int.from_bytes(hashlib.sha256(image.tobytes()).digest()[:8])
        ids.append((first + copies[first]) % 2**64)
        copies[first] += 1
    return np.array(ids, np.uint64)
