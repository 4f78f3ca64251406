"""Chooses which images a run trains, validates and tests on.

This is the only place that keeps the test images, and their copies, apart from the others.
"""

import logging
from typing import NamedTuple

import numpy as np

from wscat_jax.data import ordering
from wscat_jax.data.dataset import UNLABELED, Dataset
from wscat_jax.data.near_copies import NO_PAIRS
from wscat_jax.settings import DataSettings
from wscat_jax.utils.errors import UserError

MAX_HELD_OUT = {"validation": 2000, "test": 10_000}
ROUNDING_MARGIN = 1e-9  # It keeps a product such as 0.29 * 100 from being rounded down to 28.
NO_ROWS = np.zeros(0, int)

log = logging.getLogger(__name__)


class Split(NamedTuple):
    """Disjoint sets of a data set's rows, where the test images are numbered after the others.

    A row is in none of the sets only if it is a copy of a test or a validation image.

    Attributes:
        labeled: the rows that are trained on with their labels.
        validation: the labelled rows that are held out to validate on.
        unlabeled: the rows that are trained on without labels, which are missing or hidden.
        test: the rows to test on, in the order of testing. They are rows of training images if the
            data set has no test images.
        unscored: the rows of test images that are left out, since the model was trained on them.
    """

    labeled: np.ndarray
    validation: np.ndarray
    unlabeled: np.ndarray
    test: np.ndarray
    unscored: np.ndarray = NO_ROWS

    def visible_labels(self, labels: np.ndarray) -> np.ndarray:
        """Returns a copy of the labels with `UNLABELED` in every row that is not in `labeled`."""
        visible = np.full_like(labels, UNLABELED)
        visible[self.labeled] = labels[self.labeled]
        return visible


def split(
    dataset: Dataset,
    settings: DataSettings,
    seed: int,
    first_copy: np.ndarray,
    seen: np.ndarray = NO_ROWS,
    earlier_test: np.ndarray = NO_ROWS,
    *,
    near_pairs: np.ndarray = NO_PAIRS,
    test_order: np.ndarray | None = None,
) -> Split:
    """Returns the data set's rows, split into labelled, unlabelled, validation and test rows.

    It keeps `data.num_labeled` labels, equally many per class, or all of them if that is 0. A test
    set or a validation set that the data lacks is held out of the labelled images. No copy of a
    held-out image is trained on. If no class has a label to spare, the validation set stays empty.

    Args:
        dataset: the images.
        settings: says how many images to hold out, and how many labels to keep.
        seed: chooses the labels to keep and the validation images, but not the test images.
        first_copy: a number for each row, which is equal for the rows that show one image.
        seen: the rows that the model has been trained on already. None of them is tested on.
        earlier_test: the rows that the model has been tested on. If the data set has no test
            images, these rows are the test again.
        near_pairs: further pairs of rows [P, 2] that are near-copies of each other.
        test_order: indices into `dataset.test` in the order of testing. None means the usual order.
    """
    num_train = len(dataset.train.labels)
    num_classes = len(dataset.class_names)
    num_labeled = settings.num_labeled
    if test_order is None:
        test_order = ordering.order(dataset)
    test = num_train + test_order
    if not num_train:
        return without_seen(Split(NO_ROWS, NO_ROWS, NO_ROWS, test), seen)
    if num_labeled % num_classes:
        raise UserError(
            f"data.num_labeled is {num_labeled}, which {num_classes} classes cannot share equally. "
            f"Give a multiple of {num_classes}, or 0 to keep every label."
        )

    # Set aside the validation images that came with the data, if any did.
    available, validation = np.split(np.arange(num_train), [num_train - dataset.num_validation])
    available = _without_copies(available, validation, first_copy, near_pairs)

    # Settle the test images, and take their copies out of the rest.
    if not len(test):
        test = earlier_test
    if not len(test):
        test = _draw_test(dataset, available, first_copy, seen, settings.test_share)
    is_seen = np.isin(test, seen)
    unscored = test[is_seen]
    test = test[~is_seen]
    available = _without_copies(available, test, first_copy, near_pairs)
    validation = _without_copies(validation, test, first_copy, near_pairs)

    # Choose the labels to keep, and hold some of them out if there are no validation images yet.
    rows_by_class = _shuffled_by_class(dataset, available, first_copy, np.random.default_rng(seed))
    if num_labeled:
        rows_by_class = [rows[: num_labeled // num_classes] for rows in rows_by_class]
    kept = np.concatenate(rows_by_class)
    if len(kept) < num_labeled:
        log.warning("Only %d of the %d labels of data.num_labeled exist.", len(kept), num_labeled)
    if not len(validation) and any(len(rows) > 1 for rows in rows_by_class):
        validation = _hold_out("validation", rows_by_class, settings.validation_share)
    available = _without_copies(available, validation, first_copy, near_pairs)

    is_labeled = np.isin(available, kept) if num_labeled else dataset.train.labels[available] >= 0
    return Split(
        labeled=available[is_labeled],
        validation=validation,
        unlabeled=available[~is_labeled],
        test=test,
        unscored=unscored,
    )


def without_seen(split: Split, seen: np.ndarray) -> Split:
    """Returns the split with the test rows that are in `seen` taken out, as its `unscored` rows."""
    is_seen = np.isin(split.test, seen)
    return split._replace(test=split.test[~is_seen], unscored=split.test[is_seen])


def without_validation_share(
    rows: np.ndarray,
    fraction: float,
    seed: int,
    first_copy: np.ndarray,
    near_pairs: np.ndarray | None = None,
) -> np.ndarray:
    """Returns the `rows` in their order, less a random fraction that is held out to validate on.

    An image is held out together with all its copies, or not at all.

    Args:
        rows: rows of training images.
        fraction: the share of the rows to hold out, up to the largest size of a validation set.
        seed: chooses the rows to hold out.
        first_copy: for every training image, the first row that shows the same image. An image is
            not held out if one of its copies is outside the `rows`.
        near_pairs: further pairs of rows [P, 2] that are near-copies. No image of a pair of
            training images is held out. If this is None, no image that has a copy is held out.
    """
    num_wanted = min(int(fraction * len(rows)), MAX_HELD_OUT["validation"])
    groups = first_copy[rows]
    group_sizes = np.bincount(first_copy)
    if near_pairs is None:
        may_hold_out = group_sizes == 1
    else:
        may_hold_out = group_sizes == np.bincount(groups, minlength=len(group_sizes))
        training_pairs = near_pairs[(near_pairs < len(first_copy)).all(axis=1)]
        may_hold_out[first_copy[training_pairs]] = False

    # Groups are drawn in random order, each once, until they have enough rows between them.
    drawn = groups[np.random.default_rng(seed).permutation(len(rows))]
    drawn = drawn[may_hold_out[drawn]]
    _, first_draws = np.unique(drawn, return_index=True)
    drawn = drawn[np.sort(first_draws)]
    num_rows_before = np.cumsum(group_sizes[drawn]) - group_sizes[drawn]
    held_out_groups = drawn[num_rows_before < num_wanted]
    return rows[~np.isin(groups, held_out_groups)]


def too_few_labels_error(name: str, fraction: float, total: int) -> UserError:
    """Returns the error that says a `fraction` of `total` labels is too few for a held-out set.

    The set's `name` is "validation" or "test".
    """
    return UserError(
        f"data.{name}_share={fraction} of {total} labels leaves no image for the {name} set. Raise "
        "it, or label more images."
    )


def _draw_test(
    dataset: Dataset, rows: np.ndarray, first_copy: np.ndarray, seen: np.ndarray, fraction: float
) -> np.ndarray:
    """Returns a test set in random order, which is a `fraction` of each class among the `rows`.

    The draw does not depend on the run's seed, so runs of every seed are tested on the same images.
    No row in `seen` is drawn, even if the test set then falls short. `first_copy` is equal for the
    rows that show one image, of which only one is drawn.
    """
    rng = np.random.default_rng(0)
    unseen_first = []
    for class_rows in _shuffled_by_class(dataset, rows, first_copy, rng):
        order = np.argsort(np.isin(class_rows, seen), stable=True)
        unseen_first.append(class_rows[order])
    drawn = _hold_out("test", unseen_first, fraction)
    return rng.permutation(drawn[~np.isin(drawn, seen)])


def _shuffled_by_class(
    dataset: Dataset, rows: np.ndarray, first_copy: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Returns, for each class, those of the `rows` that have its label, in random order.

    Of the copies of an image, which are equal in `first_copy`, a class lists only the first. So a
    class that keeps a row for training keeps an image, even once copies are taken out.
    """
    labels = dataset.train.labels[rows]
    rows_by_class = []
    for label in range(len(dataset.class_names)):
        class_rows = rows[labels == label]
        _, first_occurrences = np.unique(first_copy[class_rows], return_index=True)
        rows_by_class.append(rng.permutation(np.sort(class_rows[first_occurrences])))
    return rows_by_class


def _without_copies(
    rows: np.ndarray, held_out: np.ndarray, first_copy: np.ndarray, near_pairs: np.ndarray
) -> np.ndarray:
    """Returns those of the `rows` that are neither `held_out` nor copies of a held-out row.

    Copies are equal in `first_copy`, or belong to two groups that one of the `near_pairs` links.
    """
    held_out_groups = first_copy[held_out]
    linked_groups = first_copy[near_pairs]
    touches_held_out = np.isin(linked_groups, held_out_groups).any(axis=1)
    excluded_groups = np.append(held_out_groups, linked_groups[touches_held_out])
    return rows[~np.isin(first_copy[rows], excluded_groups)]


def _hold_out(name: str, rows_by_class: list[np.ndarray], fraction: float) -> np.ndarray:
    """Returns the rows of a held-out set, which are the first `fraction` of each class's rows.

    Each class's share is rounded down, so that it keeps an image. If that gives no row at all, each
    class with several rows gives one. An empty set is refused.

    Args:
        name: "validation" or "test". It decides the largest size of the set.
        rows_by_class: the rows of each class, in the order in which they are taken.
        fraction: the share to hold out.
    """
    total = sum(len(rows) for rows in rows_by_class)
    capped_fraction = min(fraction, MAX_HELD_OUT[name] / total)
    counts = [int(len(rows) * capped_fraction + ROUNDING_MARGIN) for rows in rows_by_class]
    if fraction and not any(counts):
        counts = [1 if len(rows) > 1 else 0 for rows in rows_by_class]
    if not any(counts):
        raise too_few_labels_error(name, fraction, total)
    return np.concatenate([rows[:count] for rows, count in zip(rows_by_class, counts, strict=True)])
