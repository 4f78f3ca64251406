"""Holds pseudo-labels, and writes and reads their file, which the user may also bring."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wscat_jax.data.dataset import UNLABELED
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError

SUM_TOLERANCE = 0.01  # How far a row of a user's probabilities may be from summing to 1.


class LabeledPredictions(NamedTuple):
    """The teacher's predictions for training images that have a label.

    Attributes:
        rows: the row numbers of those images.
        probabilities: [len(rows), K].
        unseen: for each of the rows, whether the teacher predicted it without knowing its label.
    """

    rows: np.ndarray
    probabilities: np.ndarray
    unseen: np.ndarray

    def outcomes(self, labels: np.ndarray) -> np.ndarray:
        """Returns whether each prediction is right, for the images whose label was unseen.

        Those are a fair sample of the teacher's accuracy. `labels` covers all the training images,
        and a row whose label is -1 there is left out.
        """
        true_labels = labels[self.rows]
        is_correct = self.probabilities.argmax(axis=-1) == true_labels
        return is_correct[self.unseen & (true_labels != UNLABELED)]


class HeldOutPredictions(NamedTuple):
    """The teacher's predictions for the first test images, whose labels it is never given.

    Attributes:
        hashes: the hashes of those images' pixels. They identify the images, since a run that
            takes this file may have other test images.
        classes: the predicted class of each image.
    """

    hashes: np.ndarray
    classes: np.ndarray

    def outcomes(self, hashes: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Returns whether the teacher is right, for each given test image that it has predicted.

        Args:
            hashes: the hashes of a run's test images.
            labels: the labels of the same images.
        """
        _, in_predictions, in_test = np.intersect1d(self.hashes, hashes, return_indices=True)
        return self.classes[in_predictions] == labels[in_test]


class PseudoLabels(NamedTuple):
    """A teacher's class probabilities for the unlabelled images, and the evidence of its quality.

    Attributes:
        rows: the row numbers of the unlabelled images among the training images.
        probabilities: float32 [len(rows), K].
        seconds: the time that the teacher took.
        check: the teacher's predictions for the labelled images.
        outside_data: the name of the pretrained model behind the teacher, or "" if there is none.
        test: the teacher's predictions for the first test images.
        outliers: the rows that resemble no class, the least alike first. It is None if the teacher
            does not look for them.
        view_probabilities: float32 [V, K] for the run's views, or None if it has none.
    """

    rows: np.ndarray
    probabilities: np.ndarray
    seconds: float
    check: LabeledPredictions | None = None
    outside_data: str = ""
    test: HeldOutPredictions | None = None
    outliers: np.ndarray | None = None
    view_probabilities: np.ndarray | None = None

    @property
    def labels(self) -> np.ndarray:
        """The likeliest class of each of the rows, as int32."""
        return self.probabilities.argmax(axis=-1).astype(np.int32)

    def with_views_as_rows(self, first_row: int) -> "PseudoLabels":
        """Returns pseudo-labels whose `rows` include any views, numbered from `first_row` on."""
        if self.view_probabilities is None:
            return self
        view_rows = first_row + np.arange(len(self.view_probabilities))
        return self._replace(
            rows=np.concatenate([self.rows, view_rows]),
            probabilities=np.concatenate([self.probabilities, self.view_probabilities]),
            view_probabilities=None,
        )

    def softened(self, temperature: float) -> np.ndarray:
        """Returns the probabilities as if the teacher's logits were divided by `temperature`."""
        if temperature == 1:
            return self.probabilities
        relative = self.probabilities / self.probabilities.max(axis=-1, keepdims=True)
        powers = relative ** (1 / temperature)
        return powers / powers.sum(axis=-1, keepdims=True)

    def accuracy(self, hidden: np.ndarray) -> float | None:
        """Returns the percentage of the pseudo-labels that agree with the `hidden` true labels.

        `hidden` covers all the training images, with -1 where the data has no label. If none of the
        rows has a label, the result is None. This figure, which is only reported, is the one use of
        the labels that are hidden from training.
        """
        true_labels = hidden[self.rows]
        is_correct = (self.labels == true_labels)[true_labels != UNLABELED]
        if not len(is_correct):
            return None
        return 100 * int(is_correct.sum()) / len(is_correct)

    def save(self, path: Path) -> None:
        """Writes the pseudo-labels to an .npz file, which `read` reads."""
        arrays: dict[str, Any] = {
            "rows": self.rows,
            "probabilities": self.probabilities,
            "seconds": self.seconds,
            "outside_data": self.outside_data,
        }
        if self.outliers is not None:
            arrays["outliers"] = self.outliers
        if self.view_probabilities is not None:
            arrays["view_probabilities"] = self.view_probabilities
        arrays["labels"] = self.labels
        if self.check:
            arrays["check_rows"] = self.check.rows
            arrays["check_probabilities"] = self.check.probabilities
            arrays["check_unseen"] = self.check.unseen
        if self.test:
            arrays["test_hashes"] = self.test.hashes
            arrays["test_classes"] = self.test.classes
        files.write_arrays(path, arrays)


def read(path: Path, unlabeled: np.ndarray, num_images: int, num_classes: int) -> PseudoLabels:
    """Returns the pseudo-labels that an .npz file gives the `unlabeled` rows, and ignores others.

    Args:
        path: a file that `PseudoLabels.save` wrote, or a user's with `labels` or `probabilities`.
        unlabeled: the sorted row numbers of the training images that need a pseudo-label.
        num_images: the number of all the training images.
        num_classes: the number of classes.

    Raises:
        UserError: if the file is malformed, or lacks a pseudo-label for one of those rows.
    """
    arrays = files.read_npz(path)
    files.check_version(arrays.get("format_version", files.FORMAT_VERSION), path)
    file_probabilities = _probabilities(arrays, path, num_classes)
    file_rows = _row_numbers(arrays, path, len(file_probabilities), unlabeled, num_images)
    _, _, positions_in_file = np.intersect1d(unlabeled, file_rows, return_indices=True)
    probabilities = file_probabilities[positions_in_file]

    num_missing = len(unlabeled) - np.count_nonzero(probabilities.any(axis=1))
    if num_missing:
        raise UserError(
            f"{path} has no pseudo-label for {num_missing} of the {len(unlabeled)} unlabelled "
            "images. Was it made for another seed or split?"
        )
    sums_to_one = np.allclose(probabilities.sum(axis=1), 1, atol=SUM_TOLERANCE)
    if not sums_to_one or probabilities.min(initial=0) < 0:
        raise UserError(f"`probabilities` in {path} must be rows that sum to 1, not logits.")

    outliers = arrays.get("outliers")
    if outliers is not None:
        outliers = outliers[np.isin(outliers, unlabeled)]
    return PseudoLabels(
        rows=unlabeled,
        probabilities=probabilities,
        seconds=float(arrays.get("seconds", 0)),
        check=_labeled_predictions(arrays, num_images),
        outside_data=str(arrays.get("outside_data", "")),
        test=predictions_on_test(arrays),
        outliers=outliers,
        view_probabilities=arrays.get("view_probabilities"),
    )


def predictions_on_test(arrays: Mapping[str, np.ndarray]) -> HeldOutPredictions | None:
    """Returns the predictions for test images among a pseudo-label file's `arrays`, or None."""
    if "test_hashes" not in arrays or "test_classes" not in arrays:
        return None
    return HeldOutPredictions(arrays["test_hashes"], arrays["test_classes"])


def _labeled_predictions(
    arrays: Mapping[str, np.ndarray], num_images: int
) -> LabeledPredictions | None:
    """Returns the predictions for labelled images among a pseudo-label file's `arrays`.

    The result is None if the file has none, or if they name a row beyond the run's `num_images`.
    """
    if not all(name in arrays for name in ("check_rows", "check_probabilities", "check_unseen")):
        return None
    rows = arrays["check_rows"]
    if rows.max(initial=0) >= num_images:
        return None
    return LabeledPredictions(rows, arrays["check_probabilities"], arrays["check_unseen"])


def _row_numbers(
    arrays: Mapping[str, np.ndarray], path: Path, count: int, unlabeled: np.ndarray, num_images: int
) -> np.ndarray:
    """Returns the row of the training images that each of a file's `count` pseudo-labels is for.

    A file without `rows` must cover either all `num_images` images or just the `unlabeled` ones.
    """
    if "rows" in arrays:
        rows = np.ravel(arrays["rows"])
        if not len(rows) == len(np.unique(rows)) == count:
            raise UserError(f"`rows` in {path} must hold {count} different row numbers.")
        return rows
    if count == num_images:
        return np.arange(count)
    if count == len(unlabeled):
        return unlabeled
    raise UserError(
        f"{path} has {count} pseudo-labels. Give one for each of the {len(unlabeled)} "
        f"unlabelled images, or for all {num_images} training images, or say which in `rows`."
    )


def _probabilities(arrays: Mapping[str, np.ndarray], path: Path, num_classes: int) -> np.ndarray:
    """Returns a file's pseudo-labels as float32 [N, K], from its `probabilities` or its `labels`.

    A label becomes a one-hot row, and a label of -1 a row of zeros. It refuses arrays of the wrong
    shape or range, and labels that disagree with the probabilities.
    """
    soft = arrays.get("probabilities")
    hard = arrays.get("labels")
    if soft is not None:
        is_numeric = soft.dtype.kind in "biuf"  # Booleans, integers or floats.
        if soft.shape[1:] != (num_classes,) or not is_numeric:
            raise UserError(f"`probabilities` in {path} must be numbers [N, {num_classes}].")
    if hard is None:
        if soft is None:
            raise UserError(f"{path} needs `labels` or `probabilities`: it has {list(arrays)}.")
        return soft.astype(np.float32)

    is_one_per_image = math.prod(hard.shape[1:]) <= 1
    if not is_one_per_image or not np.isin(hard, range(UNLABELED, num_classes)).all():
        raise UserError(f"`labels` in {path} must be one class in 0..{num_classes - 1} per image.")
    if soft is None:
        return (hard.reshape(-1, 1) == np.arange(num_classes)).astype(np.float32)
    if not np.array_equal(soft.argmax(axis=1), hard.ravel()):
        raise UserError(f"`labels` and `probabilities` in {path} disagree. Keep only one of them.")
    return soft.astype(np.float32)
