"""Further labelled images, such as generated ones, which only the student's batches take."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wscat_jax.data.dataset import Examples, checked_examples
from wscat_jax.data.hashes import short_hashes
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, list_some

KEYS = "image", "label"

log = logging.getLogger(__name__)


class Extra(NamedTuple):
    examples: Examples
    rows: np.ndarray  # Those that may be trained on.
    hashes: np.ndarray  # Of every image's pixels.

    @property
    def fingerprint(self) -> str:
        return files.fingerprint([self.hashes, self.examples.labels])


def load(path: Path, shape: tuple[int, ...], num_classes: int, held_out: np.ndarray) -> Extra:
    """Reads `data.extra`, and makes no copy of its images. `held_out` are hashes to leave out."""
    if not path.exists():
        raise UserError(f"data.extra is {path}, which does not exist.")
    arrays = files.read_npz(path)
    if not set(KEYS) <= set(arrays):
        raise UserError(
            f"{path} must hold the arrays image and label, but has {list_some([*arrays])}."
        )
    images, labels = examples = checked_examples(arrays, *KEYS)
    if images.shape[1:] != shape:
        raise UserError(
            f"The images of {path} have shape {images.shape[1:]}, but the run's have {shape}."
        )
    if not 0 <= labels.min() <= labels.max() < num_classes:
        raise UserError(
            f"The labels of {path} span {labels.min()} to {labels.max()}, but the run's classes "
            f"are 0 to {num_classes - 1}."
        )
    hashes = short_hashes(images)
    if not len(rows := np.flatnonzero(~np.isin(hashes, held_out))):
        raise UserError(f"Every image of {path} is also a test or a validation image.")
    if count := len(labels) - len(rows):
        log.info("Left out of data.extra: %d copies of test or validation images.", count)
    return Extra(examples, rows, hashes)
