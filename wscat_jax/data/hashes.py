"""Hashes of images, and the record of the images that a model has been trained on."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wscat_jax.data import thumbnails as small_images

NO_NAME = np.uint64(0)  # The name's hash of an image that is not named as a variant of another.


class SeenImages(NamedTuple):
    """The images that a model, and every model that it started from, was trained on.

    Attributes:
        hashes: of their pixels, and of their originals.
        is_complete: whether all are on record.
        test: a row of such hashes for each of the model's test images, in their order.
        thumbnails: by which their near-copies are found.
        names: the hashes of those whose names mark them as variants of one photograph.
        is_test_checked: whether near-copies of them were kept out of that test.
    """

    hashes: np.ndarray = np.zeros(0, np.uint64)
    is_complete: bool = True
    test: np.ndarray = np.zeros((0, 1), np.uint64)
    thumbnails: np.ndarray = small_images.NONE
    names: np.ndarray = np.zeros(0, np.uint64)
    is_test_checked: bool = False

    def union(self, earlier: "SeenImages") -> "SeenImages":
        """Returns the images of both records, with the test images of this one."""
        both = np.concatenate([self.thumbnails, earlier.thumbnails])
        return self._replace(
            hashes=np.union1d(self.hashes, earlier.hashes),
            is_complete=self.is_complete and earlier.is_complete,
            thumbnails=small_images.distinct(both),
            names=np.union1d(self.names, earlier.names),
        )

    @property
    def warnings(self) -> list[str]:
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
    return np.fromiter((int.from_bytes(digest(image)[:8]) for image in images), np.uint64)


def first_copies(hashes: np.ndarray) -> np.ndarray:
    """For each image, the row of the first that has the same hash."""
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return first[inverse]


def find_rows(hashes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The first row of `hashes` that shares one with each row of `wanted`, where there is any."""
    rows = {
        value: row for row, values in reversed([*enumerate(hashes.tolist())]) for value in values
    }
    found = (next((rows[v] for v in values if v in rows), None) for values in wanted.tolist())
    return np.array([row for row in dict.fromkeys(found) if row is not None], int)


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
