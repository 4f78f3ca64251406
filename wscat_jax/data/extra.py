"""Loads `data.extra`: further labelled images, such as generated ones, for the student alone."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wscat_jax.data import thumbnails
from wscat_jax.data.class_names import are_only_numbered, canonical
from wscat_jax.data.dataset import Examples, checked_examples, names_as_text
from wscat_jax.data.hashes import SeenImages, short_hashes
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, list_some

NO_MATCH = -1

log = logging.getLogger(__name__)


class Extra(NamedTuple):
    """The images of `data.extra`, labelled by the run's classes.

    Attributes:
        examples: every image of the file, with its label.
        rows: the rows that may be trained on, since they are no copies of held-out images.
        hashes: the hash of every image's pixels.
        thumbnails: the thumbnail of every image.
        fingerprint: a digest of the file's images and labels.
    """

    examples: Examples
    rows: np.ndarray
    hashes: np.ndarray
    thumbnails: np.ndarray
    fingerprint: str

    @property
    def seen_images(self) -> SeenImages:
        """The hashes and thumbnails of the extra images that may be trained on."""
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
    """Returns the extra training images of an `.npz` file, or refuses a file that does not fit.

    Copies of test and validation images are left out of `Extra.rows`. They stay in the array, so
    that the images need not be copied in memory.

    Args:
        path: the file, with the arrays `image`, `label` and optionally `class_names`.
        shape: the (H, W, C) of the run's images.
        num_classes: the number of the run's classes.
        held_out: the pixel hashes of the run's test and validation images.
        class_names: the run's classes. If the file names its classes too, they are matched by name.
        is_near_held_out: returns, for each of some thumbnails, whether it is a near-copy of a test
            or validation image.
    """
    (images, file_labels), file_classes = _read(path)
    if images.shape[1:] != shape:
        raise UserError(
            f"The images of {path} have shape {images.shape[1:]}, but the run's have {shape}."
        )
    labels = file_labels
    if file_classes and class_names:
        labels = _renumbered_labels(file_labels, file_classes, class_names, path)
    if not 0 <= labels.min() <= labels.max() < num_classes:
        raise UserError(
            f"The labels of {path} span {labels.min()} to {labels.max()}, but the run's classes "
            f"are 0 to {num_classes - 1}."
        )

    hashes = short_hashes(images)
    image_thumbnails = thumbnails.of_images(images)
    is_copy = np.isin(hashes, held_out)
    if is_near_held_out:
        is_copy |= is_near_held_out(image_thumbnails)
    if is_copy.all():
        raise UserError(f"Every image of {path} is also a test or a validation image.")
    if is_copy.any():
        log.info("Left out of data.extra: %d copies of test or validation images.", is_copy.sum())
    return Extra(
        examples=Examples(images, labels),
        rows=np.flatnonzero(~is_copy),
        hashes=hashes,
        thumbnails=image_thumbnails,
        fingerprint=files.fingerprint([hashes, file_labels]),
    )


def fingerprint(path: Path) -> str:
    """Returns a digest of the images and labels in a file of extra images, as `load` gives it."""
    examples, _ = _read(path)
    return files.fingerprint([short_hashes(examples.images), examples.labels])


def _read(path: Path) -> tuple[Examples, tuple[str, ...]]:
    """Returns the file's checked images and labels, and the names of its classes if it has any."""
    if not path.exists():
        raise UserError(f"data.extra is {path}, which does not exist.")
    arrays = files.read_npz(path)
    if "image" not in arrays or "label" not in arrays:
        raise UserError(
            f"{path} must hold the arrays image and label, but has {list_some(list(arrays))}."
        )
    class_names = names_as_text(arrays.get("class_names", []))
    # `load` compares the images' shape with the run's, which settles the order of their axes.
    return checked_examples(arrays, "image", "label", "channels_last"), class_names


def _renumbered_labels(
    labels: np.ndarray, file_classes: Sequence[str], run_classes: Sequence[str], path: Path
) -> np.ndarray:
    """Returns a file's labels as numbers of the run's classes, which are matched by their names.

    If the names do not match because one side only numbers its classes, the labels stay as they
    are. Any other class that the run lacks is refused.

    Args:
        labels: indices into `file_classes`.
        file_classes: the names of the file's classes.
        run_classes: the names of the run's classes.
        path: the file, which messages name.
    """
    if not 0 <= labels.min() <= labels.max() < len(file_classes):
        raise UserError(
            f"The labels of {path} span {labels.min()} to {labels.max()}, but it has "
            f"{len(file_classes)} class_names."
        )
    number_of_name = {canonical(name): number for number, name in enumerate(run_classes)}
    for number, name in enumerate(run_classes):
        number_of_name[name] = number  # An exact spelling wins over a canonical one.
    run_labels = []
    for name in file_classes:
        spelling = name if name in number_of_name else canonical(name)
        run_labels.append(number_of_name.get(spelling, NO_MATCH))

    unknown = [file_classes[label] for label in np.unique(labels) if run_labels[label] == NO_MATCH]
    if not unknown:
        return np.array(run_labels, np.int32)[labels]
    if are_only_numbered(file_classes) or are_only_numbered(run_classes):
        return labels
    raise UserError(
        f"{path} has the classes {list_some(unknown)}, which are not among the run's: "
        f"{list_some(run_classes)}. Rename them in its class_names, or leave their images out."
    )
