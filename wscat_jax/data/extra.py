"""Further labelled images, such as generated ones, which only the student's batches take."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wscat_jax.data import thumbnails
from wscat_jax.data.class_names import canonical
from wscat_jax.data.dataset import Examples, checked_examples
from wscat_jax.data.hashes import SeenImages, short_hashes
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, list_some

KEYS = "image", "label"

log = logging.getLogger(__name__)


class Extra(NamedTuple):
    """The images of `data.extra`, labelled by the run's classes."""

    examples: Examples
    rows: np.ndarray  # Those that may be trained on.
    hashes: np.ndarray  # Of every image's pixels.
    thumbnails: np.ndarray  # Of every image.
    fingerprint: str

    @property
    def seen_images(self) -> SeenImages:
        """The record of those that may be trained on."""
        return SeenImages(self.hashes[self.rows], thumbnails=self.thumbnails[self.rows])


def load(
    path: Path,
    shape: tuple[int, ...],
    num_classes: int,
    held_out: np.ndarray,
    *,
    class_names: Sequence[str] = (),
    is_near_held_out: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Extra:
    """Reads `data.extra`, and makes no copy of its images.

    Args:
        path: the `.npz` file.
        shape: that of the run's images.
        num_classes: the run's.
        held_out: the hashes of images to leave out.
        class_names: the run's. If the file names its classes too, they are matched by name.
        is_near_held_out: says which of some thumbnails are near-copies of images to leave out.
    """
    (images, labels), own_names = _read(path)
    if images.shape[1:] != shape:
        raise UserError(
            f"The images of {path} have shape {images.shape[1:]}, but the run's have {shape}."
        )
    hashes, small = short_hashes(images), thumbnails.of_images(images)
    content = files.fingerprint([hashes, labels])
    if own_names and class_names:
        labels = _matched(labels, own_names, class_names, path)
    if not 0 <= labels.min() <= labels.max() < num_classes:
        raise UserError(
            f"The labels of {path} span {labels.min()} to {labels.max()}, but the run's classes "
            f"are 0 to {num_classes - 1}."
        )
    is_copy = np.isin(hashes, held_out)
    if is_near_held_out:
        is_copy |= is_near_held_out(small)
    if is_copy.all():
        raise UserError(f"Every image of {path} is also a test or a validation image.")
    if is_copy.any():
        log.info("Left out of data.extra: %d copies of test or validation images.", is_copy.sum())
    return Extra(Examples(images, labels), np.flatnonzero(~is_copy), hashes, small, content)


def fingerprint(path: Path) -> str:
    """Returns the digest of the file's images and labels that `load` would give."""
    (images, labels), _ = _read(path)
    return files.fingerprint([short_hashes(images), labels])


def _read(path: Path) -> tuple[Examples, list[str]]:
    """Returns the file's checked images and labels, and the names of its classes if it has any."""
    if not path.exists():
        raise UserError(f"data.extra is {path}, which does not exist.")
    arrays = files.read_npz(path)
    if not set(KEYS) <= set(arrays):
        raise UserError(
            f"{path} must hold the arrays image and label, but has {list_some([*arrays])}."
        )
    names = np.ravel(arrays.get("class_names", [])).astype(str).tolist()
    return checked_examples(arrays, *KEYS), names


def _matched(
    labels: np.ndarray, own_names: Sequence[str], class_names: Sequence[str], path: Path
) -> np.ndarray:
    """Returns labels that number the file's `own_names` as numbers of the run's `class_names`."""
    if not 0 <= labels.min() <= labels.max() < len(own_names):
        raise UserError(
            f"The labels of {path} span {labels.min()} to {labels.max()}, but it has "
            f"{len(own_names)} class_names."
        )
    numbers = {canonical(name): number for number, name in enumerate(class_names)}
    numbers |= {name: number for number, name in enumerate(class_names)}
    matches = np.array([numbers.get(name, numbers.get(canonical(name), -1)) for name in own_names])
    unknown = [own_names[label] for label in np.unique(labels) if matches[label] < 0]
    if not unknown:
        return matches.astype(np.int32)[labels]
    for names in (own_names, class_names):
        if list(names) == [str(number) for number in range(len(names))]:
            return labels  # One side only numbers its classes, so there are no names to match.
    raise UserError(
        f"{path} has the classes {list_some(unknown)}, which are not among the run's: "
        f"{list_some(class_names)}. Rename them in its class_names, or leave their images out."
    )
