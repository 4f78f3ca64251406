"""Which training images keep their labels, and which of those are held out for validation."""

import logging
from typing import NamedTuple

import numpy as np

from wscat_jax.data.dataset import UNLABELED
from wscat_jax.errors import UserError

MOST_VALIDATION_IMAGES = 2000

log = logging.getLogger(__name__)


class Split(NamedTuple):
    """Disjoint row numbers that together cover the training images."""

    labeled: np.ndarray
    validation: np.ndarray
    unlabeled: np.ndarray

    def visible_labels(self, labels: np.ndarray) -> np.ndarray:
        """All that training may know: `labels`, with every other row UNLABELED."""
        visible = np.full_like(labels, UNLABELED)
        visible[self.labeled] = labels[self.labeled]
        return visible


def split(labels: np.ndarray, *, num_labeled: int, validation_share: float, seed: int) -> Split:
    """Keeps `num_labeled` labels, equally many per class, or all of them if that is 0."""
    num_classes = int(labels.max()) + 1
    if num_labeled % num_classes:
        raise UserError(
            f"data.num_labeled is {num_labeled}, which {num_classes} classes cannot share equally. "
            f"Give a multiple of {num_classes}, or 0 to keep every label."
        )
    rng = np.random.default_rng(seed)
    kept = [
        rng.permutation(np.flatnonzero(labels == label))[: num_labeled // num_classes or None]
        for label in range(num_classes)
    ]
    total = sum(map(len, kept))
    if total < num_labeled:
        log.warning("Only %d of the %d labels of data.num_labeled exist.", total, num_labeled)
    share = min(validation_share, MOST_VALIDATION_IMAGES / total)
    validation = np.concatenate([rows[: int(len(rows) * share + 1e-9)] for rows in kept])
    if not len(validation):
        raise UserError(
            f"data.validation_share={validation_share} of {total} labels leaves no image to "
            "validate on. Raise it, or label more images."
        )
    known = np.concatenate(kept)
    unlabeled = np.setdiff1d(np.arange(len(labels)), known)
    return Split(np.setdiff1d(known, validation), validation, unlabeled)
