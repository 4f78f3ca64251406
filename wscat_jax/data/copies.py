"""Which rows of a data set show one image, and which of them a model has been trained on.

Copies have equal pixels, or are near-copies, or are variants of one photograph by their names.
"""

from typing import NamedTuple

import numpy as np

from wscat_jax.data import near_copies, published, thumbnails
from wscat_jax.data.dataset import UNLABELED, Dataset
from wscat_jax.data.hashes import NO_NAME, SeenImages, find_rows, first_copies, short_hashes


class Copies(NamedTuple):
    """The copies among a data set's rows.

    Attributes:
        first: for each row, the first one of the group that shows its image.
        near_pairs: the rows [P, 2] of near-copies that lie in different groups, as in a chain.
    """

    first: np.ndarray
    near_pairs: np.ndarray = near_copies.NO_PAIRS


def thumbnails_of(dataset: Dataset) -> np.ndarray:
    """Returns a thumbnail of each training image, and then of each test image."""
    parts = dataset.train.images, dataset.test.images
    return np.concatenate([thumbnails.of_images(images) for images in parts])


def is_published(dataset: Dataset, pixel_hashes: np.ndarray) -> bool:
    """Returns whether this is a benchmark's own split, from which no near-copy is taken out."""
    if dataset.is_published:
        return True
    if dataset.originals is not None and not dataset.manifest:
        pixel_hashes = short_hashes(dataset.originals)
    train, test = np.split(pixel_hashes, [len(dataset.train.labels)])
    return published.is_published_split(np.concatenate([train, dataset.unloaded.hashes]), test)


def find(dataset: Dataset, pixel_hashes: np.ndarray, small: np.ndarray) -> Copies:
    """Returns the copies of every kind. `small` has the thumbnail of each row."""
    all_rows, same_pixels = np.arange(len(pixel_hashes)), first_copies(pixel_hashes)
    distinct = np.unique(same_pixels)
    judge = near_copies.Judge(small[: len(dataset.train.labels)])
    same_look, near_pairs = judge.groups(small[distinct])
    names = dataset.name_hashes(all_rows)
    named = np.flatnonzero(names != NO_NAME)
    links = [
        (all_rows, same_pixels),
        (distinct, distinct[same_look]),
        (named, named[first_copies(names[named])]),
    ]
    first = near_copies.connected(len(all_rows), np.concatenate(links, axis=1).T)
    return Copies(first, distinct[near_pairs])


def testable_rows(dataset: Dataset) -> np.ndarray:
    """Returns the rows of the test images or, if there are none, of those that may be held out."""
    if len(dataset.test.labels):
        return len(dataset.train.labels) + np.arange(len(dataset.test.labels))
    return np.flatnonzero(dataset.train.labels != UNLABELED)


def training_images(dataset: Dataset, pixel_hashes: np.ndarray, small: np.ndarray) -> SeenImages:
    """Returns the data's training images, as a model from elsewhere is taken to have seen them."""
    rows, unloaded = np.arange(len(dataset.train.labels) - dataset.num_validation), dataset.unloaded
    return SeenImages(
        hashes=np.concatenate([pixel_hashes[rows], unloaded.hashes]),
        thumbnails=np.concatenate([small[rows], unloaded.thumbnails]),
        names=np.concatenate([dataset.name_hashes(rows), unloaded.names]),
    )


def exactly_seen(
    dataset: Dataset, pixel_hashes: np.ndarray, seen: SeenImages, also_seen: SeenImages
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the testable rows that a model was trained on, and those that it was tested on.

    Args:
        dataset: the images.
        pixel_hashes: of each of its rows.
        seen: the model's record.
        also_seen: further images that it is taken to have been trained on.
    """
    rows = testable_rows(dataset)
    has_history = len(seen.hashes) or len(dataset.unloaded.hashes)
    of_rows = dataset.hashes(pixel_hashes, rows) if has_history else pixel_hashes[rows, None]
    is_seen = np.isin(of_rows, np.concatenate([seen.hashes, also_seen.hashes])).any(axis=1)
    return rows[is_seen], rows[find_rows(of_rows, seen.test)]


def nearly_seen(
    dataset: Dataset, small: np.ndarray, rows: np.ndarray, seen: SeenImages
) -> np.ndarray:
    """Returns those of the `rows` that are near-copies or variants of an image that was `seen`."""
    names = dataset.name_hashes(rows)
    is_variant = (names != NO_NAME) & np.isin(names, seen.names)
    is_near = near_copies.Judge(seen.thumbnails).has_copy(small[rows], seen.thumbnails)
    return rows[is_variant | is_near]
