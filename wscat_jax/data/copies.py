"""Finds the rows of a data set that show the same image, and those that a model was trained on.

There are three kinds of copies: images with equal pixels, near-copies (see `near_copies`), and
variants of one photograph, which their file names reveal (see `variant_names`).

The rows of a data set number its training images first, and then its test images.
"""

from typing import NamedTuple

import numpy as np

from wscat_jax.data import near_copies, published, thumbnails
from wscat_jax.data.dataset import UNLABELED, Dataset
from wscat_jax.data.hashes import NO_NAME, SeenImages, find_rows, first_copies, short_hashes


class Copies(NamedTuple):
    """The rows of a data set, sorted into groups that each show one image.

    Attributes:
        first: for each row, the first row of its group.
        near_pairs: pairs of rows [P, 2] that the search for near-copies links but does not put in
            one group, as in a long chain of similar images.
    """

    first: np.ndarray
    near_pairs: np.ndarray = near_copies.NO_PAIRS


def thumbnails_of(dataset: Dataset) -> np.ndarray:
    """Returns a thumbnail of each training image, and then of each test image, in one array."""
    train = thumbnails.of_images(dataset.train.images)
    test = thumbnails.of_images(dataset.test.images)
    return np.concatenate([train, test])


def is_published(dataset: Dataset, pixel_hashes: np.ndarray) -> bool:
    """Returns whether the data set is a published benchmark, whole and in its official split.

    No near-copy is taken out of such a split. `pixel_hashes` has the hash of each row's pixels.
    """
    if dataset.is_published:
        return True
    if dataset.originals is not None and not dataset.manifest:  # These are arrays, now resized.
        pixel_hashes = short_hashes(dataset.originals)
    train, test = np.split(pixel_hashes, [len(dataset.train.labels)])
    return published.is_published_split(np.concatenate([train, dataset.unloaded.hashes]), test)


def find(dataset: Dataset, pixel_hashes: np.ndarray, row_thumbnails: np.ndarray) -> Copies:
    """Returns the data set's rows in groups of exact copies, near-copies and named variants.

    Args:
        dataset: the images.
        pixel_hashes: the hash of each row's pixels.
        row_thumbnails: the thumbnail of each row.
    """
    all_rows = np.arange(len(pixel_hashes))
    first_exact_copy = first_copies(pixel_hashes)
    exact_links = np.column_stack([all_rows, first_exact_copy])

    distinct_rows = np.unique(first_exact_copy)
    judge = near_copies.Judge(row_thumbnails[: len(dataset.train.labels)])
    first_near_copy, near_pairs = judge.groups(row_thumbnails[distinct_rows])
    near_links = np.column_stack([distinct_rows, distinct_rows[first_near_copy]])

    name_hashes = dataset.name_hashes(all_rows)
    named_rows = np.flatnonzero(name_hashes != NO_NAME)
    first_variant = first_copies(name_hashes[named_rows])
    variant_links = np.column_stack([named_rows, named_rows[first_variant]])

    links = np.concatenate([exact_links, near_links, variant_links])
    return Copies(near_copies.connected(len(all_rows), links), distinct_rows[near_pairs])


def testable_rows(dataset: Dataset) -> np.ndarray:
    """Returns the rows of the test images or, if there are none, of all the labelled images.

    In the second case, the test images will be held out of these rows.
    """
    if len(dataset.test.labels):
        return len(dataset.train.labels) + np.arange(len(dataset.test.labels))
    return np.flatnonzero(dataset.train.labels != UNLABELED)


def record_of_training_images(
    dataset: Dataset, pixel_hashes: np.ndarray, row_thumbnails: np.ndarray
) -> SeenImages:
    """Returns a record of the data's training images, which an external model may have seen.

    The record includes the training images that were not loaded, but not a validation set.

    Args:
        dataset: the images.
        pixel_hashes: the hash of each row's pixels.
        row_thumbnails: the thumbnail of each row.
    """
    rows = np.arange(len(dataset.train.labels) - dataset.num_validation)
    unloaded = dataset.unloaded
    return SeenImages(
        hashes=np.concatenate([pixel_hashes[rows], unloaded.hashes]),
        thumbnails=np.concatenate([row_thumbnails[rows], unloaded.thumbnails]),
        names=np.concatenate([dataset.name_hashes(rows), unloaded.names]),
    )


def exactly_seen(
    dataset: Dataset, pixel_hashes: np.ndarray, seen: SeenImages, also_seen: SeenImages
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the testable rows that a model was trained on, and the rows that it was tested on.

    Only exact copies count. The second array is in the order of that earlier test.

    Args:
        dataset: the images.
        pixel_hashes: the hash of each row's pixels.
        seen: the record of the model's training images and test images.
        also_seen: further images that the model is assumed to have been trained on.
    """
    rows = testable_rows(dataset)
    if len(seen.hashes) or len(dataset.unloaded.hashes):
        row_hashes = dataset.hashes(pixel_hashes, rows)
    else:  # There is no record that the hashes of the originals could match.
        row_hashes = pixel_hashes[rows, None]
    seen_hashes = np.concatenate([seen.hashes, also_seen.hashes])
    is_seen = np.isin(row_hashes, seen_hashes).any(axis=1)
    return rows[is_seen], rows[find_rows(row_hashes, seen.test)]


def nearly_seen(
    dataset: Dataset, row_thumbnails: np.ndarray, rows: np.ndarray, seen: SeenImages
) -> np.ndarray:
    """Returns those of the `rows` that are near-copies or named variants of an image in `seen`.

    `row_thumbnails` has the thumbnail of every row of the data set.
    """
    name_hashes = dataset.name_hashes(rows)
    is_variant = (name_hashes != NO_NAME) & np.isin(name_hashes, seen.names)
    judge = near_copies.Judge(seen.thumbnails)
    is_near_copy = judge.has_copy(row_thumbnails[rows], seen.thumbnails)
    return rows[is_variant | is_near_copy]
