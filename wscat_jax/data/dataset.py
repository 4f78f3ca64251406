"""A data set, the checks that arrays pass to become one, and what is measured of it."""

import logging
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from wscat_jax.data import thumbnails
from wscat_jax.data.hashes import NO_NAME, SeenImages, short_hashes
from wscat_jax.data.manifest import Manifest
from wscat_jax.utils.errors import UserError, list_some

UNLABELED = -1
MAX_SIDE = 256  # The networks keep the full resolution through a third of their depth.
KEYS = ("x_train", "y_train", "x_test", "y_test", "class_names")

Originals = Sequence[str | np.ndarray] | np.ndarray  # Image files, or uint8 images.

log = logging.getLogger(__name__)


class Examples(NamedTuple):
    images: np.ndarray  # [N, H, W, C]. A data set's are uint8.
    labels: np.ndarray  # int32 [N]

    def take(self, rows: np.ndarray | slice) -> "Examples":
        return Examples(self.images[rows], self.labels[rows])


class Dataset(NamedTuple):
    train: Examples  # Its labels may be UNLABELED.
    test: Examples  # It may be empty.
    class_names: tuple[str, ...]
    num_validation: int = 0  # So many of the last training rows came as a validation set.
    manifest: Manifest = MappingProxyType({})  # Any files: of the training, then the test rows.
    originals: Originals | None = None  # The same rows, as files or before they were resized.
    is_test_shuffled: bool = False  # Whether the test images are in the order of testing already.
    unloaded: SeenImages = SeenImages()  # Training images that are not in it.
    names: np.ndarray | None = None  # For each row of files, a hash from `variant_names`.
    is_published: bool = False  # Whether its source vouches that this is a benchmark's own split.

    @property
    def file_names(self) -> list[str]:
        return list(self.manifest)

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.train.images.shape[1:]

    def name_hashes(self, rows: np.ndarray) -> np.ndarray:
        """Returns a hash for each row, which the variants of a photograph share, or NO_NAME."""
        return np.full(len(rows), NO_NAME) if self.names is None else self.names[rows]

    def hashes(self, pixel_hashes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """A row for each image: the hash of its pixels, and that of its original at any size."""
        if (originals := self.originals) is None:
            return pixel_hashes[rows, None]
        return np.stack([pixel_hashes[rows], short_hashes(originals[i] for i in rows)], axis=1)


def from_arrays(arrays: Mapping[str, Any]) -> Dataset:
    """Checks `x_train`, `y_train` and, if given, `x_test`, `y_test` and `class_names`."""
    has_test = "x_test" in arrays or "y_test" in arrays
    if missing := [key for key in KEYS[: 4 if has_test else 2] if key not in arrays]:
        raise UserError(f"The data lacks {', '.join(missing)}. It has: {list_some([*arrays])}.")
    if unused := [key for key in arrays if key not in (*KEYS, "format_version", "fingerprint")]:
        log.warning(
            "Skipped the arrays %s. Only these are read: %s.", list_some(unused), list_some(KEYS)
        )
    train = checked_examples(arrays, "x_train", "y_train")
    test = checked_examples(arrays, "x_test", "y_test") if has_test else train.take(slice(0))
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
    if unknown := np.setdiff1d(test.labels, classes).tolist():
        raise UserError(f"y_test has labels that are not classes of y_train: {unknown}.")
    names = np.ravel(arrays.get("class_names", classes)).astype(str).tolist()
    if len(names) != len(classes):
        raise UserError(f"y_train has {len(classes)} classes, but class_names {len(names)}.")
    return Dataset(train, test, tuple(names))


def from_test_arrays(arrays: Mapping[str, Any]) -> Dataset:
    """Checks `x_test` and `y_test` alone, which need not have every class."""
    test = checked_examples(arrays, "x_test", "y_test")
    names = np.ravel(arrays.get("class_names", range(test.labels.max() + 1))).astype(str).tolist()
    if not 0 <= test.labels.min() <= test.labels.max() < len(names):
        raise UserError(f"y_test must hold class numbers from 0 to {len(names) - 1}.")
    unloaded = SeenImages()
    if "x_train" in arrays:
        train = _images(np.asarray(arrays["x_train"]), "x_train")
        unloaded = SeenImages(short_hashes(train), thumbnails=thumbnails.of_images(train))
    return Dataset(test.take(slice(0)), test, tuple(names), unloaded=unloaded)


def to_arrays(dataset: Dataset) -> dict[str, Any]:
    """The inverse of `from_arrays`."""
    arrays: dict[str, Any] = {"class_names": dataset.class_names}
    for part, (images, labels) in (("train", dataset.train), ("test", dataset.test)):
        if len(labels):
            arrays |= {f"x_{part}": images, f"y_{part}": labels}
    return arrays


def from_parts(images: np.ndarray, labels: Sequence[Any], class_names: tuple[str, ...]) -> Dataset:
    """Views of one array of the labelled, unlabelled, validation and test images, in turn."""
    *_, validation, test = labels
    whole = Examples(images, np.concatenate(labels).astype(np.int32))
    size = len(images) - len(test)
    return Dataset(
        whole.take(slice(size)), whole.take(slice(size, None)), class_names, len(validation)
    )


def check_image_size(shape: tuple[int, ...]) -> None:
    if shape[0] * shape[1] > MAX_SIDE**2:
        raise UserError(
            f"Images of {shape[0]} x {shape[1]} pixels are past the limit of {MAX_SIDE} x "
            f"{MAX_SIDE}. Shrink them with, for example, --config.data.image_size=64."
        )


def channel_statistics(
    images: np.ndarray, rows: np.ndarray
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation over `rows`, on the [0, 1] scale."""
    channels = range(images.shape[-1])
    counts = np.zeros((len(channels), 256))
    for part in np.array_split(rows, 1 + images.size // 2**20):
        block = images[part]
        counts += [np.bincount(block[..., c].ravel(), minlength=256) for c in channels]
    frequencies, levels = counts / counts.sum(axis=1, keepdims=True), np.arange(256) / 255
    mean = frequencies @ levels
    std = np.sqrt(np.maximum(frequencies @ levels**2 - mean**2, 1e-4))
    return tuple(mean.round(4).tolist()), tuple(std.round(4).tolist())


def widest_span(images: np.ndarray) -> int:
    """In grey levels, from the darkest to the brightest value of any one channel."""
    darkest, brightest = images.min(axis=0).min(axis=(0, 1)), images.max(axis=0).max(axis=(0, 1))
    return int((brightest - darkest).max())


def checked_examples(arrays: Mapping[str, np.ndarray], x: str, y: str) -> Examples:
    """Of the arrays that are named `x` and `y`."""
    images, labels = _images(np.asarray(arrays[x]), x), _labels(np.asarray(arrays[y]), y)
    if len(images) != len(labels):
        raise UserError(f"{x} has {len(images)} images, but {y} {len(labels)} labels.")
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
