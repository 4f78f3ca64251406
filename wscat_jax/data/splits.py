"""Which images are trained, validated and tested on. Test images are kept apart only here."""

import logging
from typing import NamedTuple

import numpy as np

from wscat_jax.data import ordering
from wscat_jax.data.dataset import UNLABELED, Dataset
from wscat_jax.data.near_copies import NO_PAIRS
from wscat_jax.settings import DataSettings
from wscat_jax.utils.errors import UserError

MAX_HELD_OUT = {"validation": 2000, "test": 10_000}
NO_ROWS = np.zeros(0, int)

log = logging.getLogger(__name__)


class Split(NamedTuple):
    """Disjoint rows of a data set, whose test images are numbered after its training images.

    Only copies of held-out images are in none of them.
    """

    labeled: np.ndarray
    validation: np.ndarray
    unlabeled: np.ndarray
    test: np.ndarray  # In the order of testing. They are training images, if there are no others.
    unscored: np.ndarray = NO_ROWS  # Test images that the model has been trained on.

    def visible_labels(self, labels: np.ndarray) -> np.ndarray:
        """All that training may know: `labels`, with every other row UNLABELED."""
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
    """Keeps `data.num_labeled` labels, equally many per class, or all of them if that is 0.

    No copy of a test or a validation image is trained on. If no class has a label to spare, the
    validation set stays empty.

    Args:
        dataset: the images.
        settings: how many to hold out, and how many labels to keep.
        seed: chooses the labels and the validation images.
        first_copy: is equal for the rows that show one image.
        seen: the rows that the model has been trained on already. None of them is tested on.
        earlier_test: the rows that it has been tested on. They stay held out.
        near_pairs: further rows [P, 2] that are near-copies of each other.
        test_order: the rows of the data set's test images, if not in the usual order.
    """
    num_labeled, num_classes = settings.num_labeled, len(dataset.class_names)
    all_rows = np.arange(len(dataset.train.labels))
    test = len(all_rows) + (ordering.order(dataset) if test_order is None else test_order)
    if not len(all_rows):
        return without_seen(Split(all_rows, all_rows, all_rows, test), seen)
    if num_labeled % num_classes:
        raise UserError(
            f"data.num_labeled is {num_labeled}, which {num_classes} classes cannot share equally. "
            f"Give a multiple of {num_classes}, or 0 to keep every label."
        )

    def shuffled_classes(rows: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        """Each image once, so that a class which keeps a row keeps an image."""
        labels = dataset.train.labels[rows]
        classes = (rows[labels == label] for label in range(num_classes))
        distinct = (part[np.unique(first_copy[part], return_index=True)[1]] for part in classes)
        return [rng.permutation(np.sort(part)) for part in distinct]

    def without(rows: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        """Returns the rows that are no copies of those that are `held_out`."""
        groups, linked = first_copy[held_out], first_copy[near_pairs]
        neighbors = linked[np.isin(linked, groups).any(axis=1)]
        return rows[~np.isin(first_copy[rows], np.append(groups, neighbors))]

    available, validation = np.split(all_rows, [len(all_rows) - dataset.num_validation])
    available = without(available, validation)
    test = test if len(test) else earlier_test
    if not len(test):
        rng = np.random.default_rng(0)  # Runs of every seed are tested on the same images.
        classes = shuffled_classes(available, rng)
        unseen_first = [rows[np.argsort(np.isin(rows, seen), stable=True)] for rows in classes]
        drawn = _hold_out("test", unseen_first, settings.test_share)
        test = rng.permutation(drawn[~np.isin(drawn, seen)])
    *_, test, unscored = without_seen(Split(NO_ROWS, NO_ROWS, NO_ROWS, test), seen)
    available, validation = without(available, test), without(validation, test)
    classes = shuffled_classes(available, np.random.default_rng(seed))
    by_class = [rows[: num_labeled // num_classes or None] for rows in classes]
    known = np.concatenate(by_class)
    if len(known) < num_labeled:
        log.warning("Only %d of the %d labels of data.num_labeled exist.", len(known), num_labeled)
    if not len(validation) and max(map(len, by_class)) > 1:
        validation = _hold_out("validation", by_class, settings.validation_share)
    available = without(available, validation)
    is_labeled = np.isin(available, known) if num_labeled else dataset.train.labels[available] >= 0
    return Split(available[is_labeled], validation, available[~is_labeled], test, unscored)


def without_seen(split: Split, seen: np.ndarray) -> Split:
    is_seen = np.isin(split.test, seen)
    return split._replace(test=split.test[~is_seen], unscored=split.test[is_seen])


def without_fraction(
    rows: np.ndarray,
    fraction: float,
    seed: int,
    first_copy: np.ndarray,
    near_pairs: np.ndarray | None = None,
) -> np.ndarray:
    """Returns `rows` in their order, less a random fraction to validate on.

    An image goes with all its copies, or stays if one of them is not among the `rows` or is in
    another group by the `near_pairs`. If those are not given, all images with copies stay.
    """
    count = min(int(fraction * len(rows)), MAX_HELD_OUT["validation"])
    groups = first_copy[rows]
    sizes = np.bincount(first_copy)
    if near_pairs is None:
        may_go = sizes == 1
    else:
        may_go = sizes == np.bincount(groups, minlength=len(sizes))
        among_training = near_pairs[(near_pairs < len(first_copy)).all(axis=1)]
        may_go[first_copy[among_training]] = False
    drawn = groups[np.random.default_rng(seed).permutation(len(rows))]
    drawn = drawn[may_go[drawn]]
    drawn = drawn[np.sort(np.unique(drawn, return_index=True)[1])]
    num_before = np.cumsum(sizes[drawn]) - sizes[drawn]
    return rows[~np.isin(groups, drawn[num_before < count])]


def too_few_labels(name: str, fraction: float, total: int) -> UserError:
    return UserError(
        f"data.{name}_share={fraction} of {total} labels leaves no image for the {name} set. Raise "
        "it, or label more images."
    )


def _hold_out(name: str, classes: list[np.ndarray], fraction: float) -> np.ndarray:
    """The first rows of each class: that `fraction`, rounded down. Every class keeps an image."""
    total = sum(map(len, classes))
    capped = min(fraction, MAX_HELD_OUT[name] / total)
    counts = [int(len(rows) * capped + 1e-9) for rows in classes]
    if fraction and not any(counts):
        counts = [int(len(rows) > 1) for rows in classes]
    if not any(counts):
        raise too_few_labels(name, fraction, total)
    return np.concatenate([rows[:count] for rows, count in zip(classes, counts, strict=True)])
