"""Hashes images, and defines the record of the images that a model has been trained on."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wscat_jax.data import thumbnails as thumbnails_module

SHORT_HASH_BYTES = 8
NO_NAME = np.uint64(0)  # The name hash of an image that is not named as a variant of a photograph.


class SeenImages(NamedTuple):
    """The record of the images that a model, and every model that it started from, was trained on.

    Attributes:
        hashes: uint64 [N]. The short hashes of the images' pixels, and of their originals.
        is_complete: whether every training image is on record.
        test: uint64 [M, 1 or 2]. The same hashes for each of the model's test images, in the order
            of testing.
        thumbnails: the thumbnails of the training images, by which their near-copies are found.
        names: the name hashes of the training images that are named as variants of a photograph.
        is_test_checked: whether near-copies of training images were kept out of the model's test.
    """

    hashes: np.ndarray = np.zeros(0, np.uint64)
    is_complete: bool = True
    test: np.ndarray = np.zeros((0, 1), np.uint64)
    thumbnails: np.ndarray = thumbnails_module.EMPTY
    names: np.ndarray = np.zeros(0, np.uint64)
    is_test_checked: bool = False

    def union(self, earlier: "SeenImages") -> "SeenImages":
        """Returns a record of the training images of both records, and this one's test images."""
        all_thumbnails = np.concatenate([self.thumbnails, earlier.thumbnails])
        return self._replace(
            hashes=np.union1d(self.hashes, earlier.hashes),
            is_complete=self.is_complete and earlier.is_complete,
            thumbnails=thumbnails_module.distinct(all_thumbnails),
            names=np.union1d(self.names, earlier.names),
        )

    @property
    def warnings(self) -> list[str]:
        """A warning for the user if some training images are not on record, or else none."""
        if self.is_complete:
            return []
        return [
            "The training images of this model, or of one that it started from, are not all on "
            "record. It may have trained on test images, which would flatter the figures."
        ]


def digest(image: str | np.ndarray) -> bytes:
    """Returns the SHA-256 of an array's shape and pixels or, for a path, of the file's content."""
    if isinstance(image, np.ndarray):
        return hashlib.sha256(f"{image.shape}".encode() + image.tobytes()).digest()
    with Path(image).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def short_hashes(images: Iterable[str | np.ndarray]) -> np.ndarray:
    """Returns a uint64 hash of each array or file, which is the start of its `digest`."""
    hashes = (int.from_bytes(digest(image)[:SHORT_HASH_BYTES]) for image in images)
    return np.fromiter(hashes, np.uint64)


def first_copies(hashes: np.ndarray) -> np.ndarray:
    """Returns, for each of the hashes, the index of the first hash that is equal to it."""
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return first[inverse]


def find_rows(hashes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Returns the indices at which the `wanted` images occur in `hashes`, in the wanted order.

    Both arrays have a row of one or more hashes for each image, and two images match if they share
    a hash. Each wanted image gives its first match, or nothing. No index is returned twice.
    """
    first_row_of_hash: dict[int, int] = {}
    for row, image_hashes in enumerate(hashes.tolist()):
        for value in image_hashes:
            first_row_of_hash.setdefault(value, row)
    rows = []
    for image_hashes in wanted.tolist():
        for value in image_hashes:
            if value in first_row_of_hash:
                rows.append(first_row_of_hash[value])
                break
    distinct_rows = list(dict.fromkeys(rows))
    return np.array(distinct_rows, int)


def image_ids(images: np.ndarray) -> np.ndarray:
    """Returns a distinct uint64 id for each image, which is computed from its pixels.

    The copies of an image get consecutive numbers. Stored outcomes are matched by these ids, so
    they cannot be replaced by `short_hashes`, which also hashes the shape.
    """
    num_earlier_copies: Counter[int] = Counter()
    ids = []
    for image in images:
        pixel_hash = int.from_bytes(hashlib.sha256(image.tobytes()).digest()[:SHORT_HASH_BYTES])
        ids.append((pixel_hash + num_earlier_copies[pixel_hash]) % 2**64)
        num_earlier_copies[pixel_hash] += 1
    return np.array(ids, np.uint64)
