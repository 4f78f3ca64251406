"""The file of pseudo-labels: a teacher's, or one that the user brings."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wscat_jax.data.dataset import UNLABELED
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError


class LabeledPredictions(NamedTuple):
    """The teacher's predictions for images that have a label."""

    rows: np.ndarray
    probabilities: np.ndarray
    unseen: np.ndarray  # Whether the prediction was made without knowing that label.

    def outcomes(self, labels: np.ndarray) -> np.ndarray:
        """Which of the unseen predictions are right: a fair sample of the teacher's accuracy."""
        counted = self.unseen & (labels[self.rows] != UNLABELED)
        return (self.probabilities.argmax(axis=-1) == labels[self.rows])[counted]


class HeldOutPredictions(NamedTuple):
    """The teacher's classes for the first test images, whose labels it is never given."""

    hashes: np.ndarray  # Of their pixels, since a run that takes the file may test on others.
    classes: np.ndarray

    def outcomes(self, hashes: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Whether it is right, for each of those images that it has a prediction for."""
        _, ours, theirs = np.intersect1d(self.hashes, hashes, return_indices=True)
        return self.classes[ours] == labels[theirs]


class PseudoLabels(NamedTuple):
    rows: np.ndarray  # Row numbers of the training images.
    probabilities: np.ndarray  # float32 [len(rows), K]
    seconds: float  # The teacher's time.
    check: LabeledPredictions | None = None
    outside_data: str = ""  # The pretrained model that they came from, if any.
    test: HeldOutPredictions | None = None
    outliers: np.ndarray | None = None  # The rows that resemble no class, the least alike first.

    @property
    def labels(self) -> np.ndarray:
        return self.probabilities.argmax(axis=-1).astype(np.int32)

    def softened(self, temperature: float) -> np.ndarray:
        """The probabilities, as if the teacher's logits had been divided by `temperature`."""
        if temperature == 1:
            return self.probabilities
        relative = self.probabilities / self.probabilities.max(axis=-1, keepdims=True)
        powers = relative ** (1 / temperature)
        return powers / powers.sum(axis=-1, keepdims=True)

    def accuracy(self, hidden: np.ndarray) -> float | None:
        """The only use of the hidden labels, where the data has them: to be reported."""
        known = hidden[self.rows] != UNLABELED
        correct = (self.labels == hidden[self.rows])[known]
        return 100 * int(correct.sum()) / len(correct) if len(correct) else None

    def save(self, path: Path) -> None:
        arrays = {**self._asdict(), "labels": self.labels}
        for prefix in ("check", "test"):
            if part := arrays.pop(prefix):
                arrays |= {f"{prefix}_{name}": array for name, array in part._asdict().items()}
        files.write_arrays(path, {name: v for name, v in arrays.items() if v is not None})


def read(path: Path, unlabeled: np.ndarray, num_images: int, num_classes: int) -> PseudoLabels:
    """The pseudo-labels of the `unlabeled` rows. What the file says of other rows is ignored."""
    arrays = files.read_npz(path)
    files.check_version(arrays.get("format_version", files.FORMAT_VERSION), path)
    probabilities = _probabilities(arrays, path, num_classes)
    count = len(probabilities)
    if "rows" not in arrays and count not in (num_images, len(unlabeled)):
        raise UserError(
            f"{path} has {count} pseudo-labels. Give one for each of the {len(unlabeled)} "
            f"unlabelled images, or for all {num_images} training images, or say which in `rows`."
        )
    rows = np.ravel(arrays.get("rows", np.arange(count) if count == num_images else unlabeled))
    if not len(rows) == len(np.unique(rows)) == count:
        raise UserError(f"`rows` in {path} must hold {count} different row numbers.")
    _, _, indices = np.intersect1d(unlabeled, rows, return_indices=True)
    chosen = probabilities[indices]
    if missing := len(unlabeled) - np.count_nonzero(chosen.any(axis=1)):
        raise UserError(
            f"{path} has no pseudo-label for {missing} of the {len(unlabeled)} unlabelled images. "
            "Was it made for another seed or split?"
        )
    if not np.allclose(chosen.sum(axis=1), 1, atol=0.01) or chosen.min(initial=0) < 0:
        raise UserError(f"`probabilities` in {path} must be rows that sum to 1, not logits.")
    check = _read_part(LabeledPredictions, "check", arrays)
    if check and check.rows.max(initial=0) >= num_images:
        check = None
    seconds, outside_data = float(arrays.get("seconds", 0)), str(arrays.get("outside_data", ""))
    test, outliers = test_predictions(arrays), arrays.get("outliers")
    if outliers is not None:
        outliers = outliers[np.isin(outliers, unlabeled)]
    return PseudoLabels(unlabeled, chosen, seconds, check, outside_data, test, outliers)


def test_predictions(arrays: Mapping[str, np.ndarray]) -> HeldOutPredictions | None:
    return _read_part(HeldOutPredictions, "test", arrays)


def _read_part(kind: Any, prefix: str, arrays: Mapping[str, np.ndarray]) -> Any:
    names = [f"{prefix}_{name}" for name in kind._fields]
    return kind._make(map(arrays.get, names)) if names[0] in arrays else None


def _probabilities(arrays: Mapping[str, np.ndarray], path: Path, num_classes: int) -> np.ndarray:
    """[N, K]. A label of -1 gives a row of zeros."""
    soft, hard = arrays.get("probabilities"), arrays.get("labels")
    if soft is not None and (soft.shape[1:] != (num_classes,) or soft.dtype.kind not in "biuf"):
        raise UserError(f"`probabilities` in {path} must be numbers [N, {num_classes}].")
    if hard is None:
        if soft is None:
            raise UserError(f"{path} needs `labels` or `probabilities`: it has {list(arrays)}.")
        return soft.astype(np.float32)
    if math.prod(hard.shape[1:]) > 1 or not np.isin(hard, range(UNLABELED, num_classes)).all():
        raise UserError(f"`labels` in {path} must be one class in 0..{num_classes - 1} per image.")
    if soft is None:
        return (hard.reshape(-1, 1) == np.arange(num_classes)).astype(np.float32)
    if not np.array_equal(soft.argmax(axis=1), hard.ravel()):
        raise UserError(f"`labels` and `probabilities` in {path} disagree. Keep only one of them.")
    return soft.astype(np.float32)
