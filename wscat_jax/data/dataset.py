"""A data set in memory, and the checks that arrays pass to become one."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from wscat_jax.errors import UserError

UNLABELED = -1


class Examples(NamedTuple):
    images: np.ndarray  # uint8 [N, H, W, C]
    labels: np.ndarray  # int32 [N]

    def take(self, rows: np.ndarray | slice) -> "Examples":
        return Examples(self.images[rows], self.labels[rows])


class Dataset(NamedTuple):
    train: Examples  # Its labels may be UNLABELED.
    test: Examples
    class_names: tuple[str, ...]


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Dataset:
    """Checks `x_train`, `y_train`, `x_test` and `y_test`, and brings them into one form."""
    missing = [key for key in ("x_train", "y_train", "x_test", "y_test") if key not in arrays]
    if missing:
        raise UserError(f"The data lacks {', '.join(missing)}. It has: {', '.join(arrays)}.")
    train, test = (_examples(arrays, part) for part in ("train", "test"))
    if train.images.shape[1:] != test.images.shape[1:]:
        raise UserError(
            f"Images in x_train have shape {train.images.shape[1:]}, "
            f"but those in x_test {test.images.shape[1:]}."
        )
    classes = np.unique(train.labels[train.labels != UNLABELED])
    if len(classes) < 2:
        raise UserError("y_train must label at least two classes.")
    if classes[-1] != len(classes) - 1:
        empty = np.flatnonzero(classes != np.arange(len(classes)))[0]
        raise UserError(f"Class {empty} has no image in y_train. Number the classes 0, 1, 2, ...")
    if strangers := np.setdiff1d(test.labels, classes).tolist():
        raise UserError(f"y_test has labels that are not classes of y_train: {strangers}.")
    return Dataset(train, test, tuple(map(str, classes)))


def channel_statistics(images: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation, on the [0, 1] scale."""
    channels = range(images.shape[-1])
    counts = np.zeros((len(channels), 256))
    for block in np.array_split(images, 1 + images.size // 2**20):
        counts += [np.bincount(block[..., c].ravel(), minlength=256) for c in channels]
    shares, levels = counts / counts.sum(axis=1, keepdims=True), np.arange(256) / 255
    mean = shares @ levels
    std = np.sqrt(np.maximum(shares @ levels**2 - mean**2, 1e-4))
    return tuple(mean.round(4).tolist()), tuple(std.round(4).tolist())


def _examples(arrays: Mapping[str, np.ndarray], part: str) -> Examples:
    images = _images(np.asarray(arrays[f"x_{part}"]), f"x_{part}")
    labels = _labels(np.asarray(arrays[f"y_{part}"]), f"y_{part}")
    if len(images) != len(labels):
        raise UserError(f"x_{part} has {len(images)} images, but y_{part} {len(labels)} labels.")
    return Examples(images, labels)


def _images(images: np.ndarray, name: str) -> np.ndarray:
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim != 4 or images.shape[-1] > 4 or not images.size:
        raise UserError(
            f"{name} has shape {images.shape}, but must be [N, H, W] or [N, H, W, C] with the "
            "channels last, and not empty."
        )
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind not in "biuf":
        raise UserError(f"{name} must hold numbers, not {images.dtype}.")
    top = 255 if images.dtype.kind in "iu" else 1
    low, high = images.min(), images.max()
    if not 0 <= low <= high <= top:
        raise UserError(
            f"{name} is {images.dtype} and spans [{low:g}, {high:g}]. Give integers in 0..255 or "
            "floats in [0, 1], without normalisation."
        )
    pixels = np.empty(images.shape, np.uint8)
    for target, image in zip(pixels, images, strict=True):
        target[...] = np.rint(image * np.float32(255 / top))
    return pixels


def _labels(labels: np.ndarray, name: str) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise UserError(
            f"{name} has shape {labels.shape}, but must hold one class number per image."
        )
    if labels.dtype.kind not in "biuf" or not np.all((labels >= UNLABELED) & (labels % 1 == 0)):
        raise UserError(f"{name} must hold whole class numbers from 0, or -1 for unlabelled.")
    return labels.astype(np.int32)
