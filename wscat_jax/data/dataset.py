"""Defines a data set, checks the arrays that become one, and measures its pixel values."""

import logging
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from wscat_jax.data import thumbnails
from wscat_jax.data.hashes import NO_NAME, SeenImages, short_hashes
from wscat_jax.data.manifest import Manifest
from wscat_jax.utils.errors import UserError, list_some
from wscat_jax.utils.pixels import MAX_PICTURE_CHANNELS

UNLABELED = -1
MAX_SIDE = 256  # The networks keep the full resolution through a third of their depth.
MIN_VARIANCE = 1e-4  # A constant channel gets this variance, so that it can be normalised.
VALUES_PER_CHUNK = 2**20  # About this many pixel values are counted at a time.

# The names of a data set's arrays, and of those that this package stores beside them.
TRAIN_KEYS = ("x_train", "y_train")
TEST_KEYS = ("x_test", "y_test")
KEYS = (*TRAIN_KEYS, *TEST_KEYS, "class_names")
METADATA_KEYS = ("format_version", "fingerprint")

# Images at their full size: the paths of their files, or uint8 arrays.
Originals = Sequence[str | np.ndarray] | np.ndarray

log = logging.getLogger(__name__)


class Examples(NamedTuple):
    """Images with their labels.

    Attributes:
        images: [N, H, W, C]. In a `Dataset` they are uint8.
        labels: int32 [N].
    """

    images: np.ndarray
    labels: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Examples":
        """Returns the images and the labels at these rows."""
        return Examples(self.images[rows], self.labels[rows])


class Dataset(NamedTuple):
    """The images and labels of a data set as it was loaded, before a run has split it.

    Its rows number the training images first, and then the test images.

    Attributes:
        train: the training images. An image without a label has `UNLABELED`.
        test: the test images. There may be none.
        class_names: the name of each class, by its label.
        num_validation: this many of the last training images came as a validation set.
        manifest: the file of each row, in order. It is empty unless the data is a folder.
        originals: the image of each row, as a file or as an array before it was resized. None
            means that there is nothing but `train` and `test`.
        is_test_shuffled: whether the test images are in the order of testing already.
        unloaded: the record of further training images that were not loaded.
        variant_hashes: for each row of a folder, the hash that `variant_names` gives its file name.
        is_published: whether the source vouches that this is a benchmark's official split.
    """

    train: Examples
    test: Examples
    class_names: tuple[str, ...]
    num_validation: int = 0
    manifest: Manifest = MappingProxyType({})
    originals: Originals | None = None
    is_test_shuffled: bool = False
    unloaded: SeenImages = SeenImages()
    variant_hashes: np.ndarray | None = None
    is_published: bool = False

    @property
    def file_names(self) -> list[str]:
        """The path of each row's file below the data's folder, or no paths if there is none."""
        return list(self.manifest)

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The height, the width and the number of channels of every image."""
        return self.train.images.shape[1:]

    def name_hashes(self, rows: np.ndarray) -> np.ndarray:
        """Returns, for each of the `rows`, a hash that is equal for the variants of a photograph.

        It is `NO_NAME` for an image whose file name does not mark it as such a variant.
        """
        if self.variant_hashes is None:
            return np.full(len(rows), NO_NAME)
        return self.variant_hashes[rows]

    def hashes(self, pixel_hashes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns the hashes that identify the images at `rows`, as uint64 [len(rows), 1 or 2].

        The first column is the hash of the pixels, from `pixel_hashes`, which covers every row. If
        there are originals, the second column is their hash, which resizing does not change.
        """
        if self.originals is None:
            return pixel_hashes[rows, None]
        original_hashes = short_hashes(self.originals[row] for row in rows)
        return np.stack([pixel_hashes[rows], original_hashes], axis=1)


def from_arrays(arrays: Mapping[str, Any], layout: str = "auto") -> Dataset:
    """Returns the data set of a user's arrays, or refuses arrays that are malformed.

    Args:
        arrays: `x_train` and `y_train`, and optionally `x_test`, `y_test` and `class_names`. Every
            class must have an image in `y_train`.
        layout: the config's `data.layout`.
    """
    has_test = any(key in arrays for key in TEST_KEYS)
    _check_keys(arrays, required=TRAIN_KEYS + TEST_KEYS if has_test else TRAIN_KEYS)
    train = checked_examples(arrays, "x_train", "y_train", layout)
    test = train.take(slice(0))
    if has_test:
        test = checked_examples(arrays, "x_test", "y_test", layout)
    if train.images.shape[1:] != test.images.shape[1:]:
        raise UserError(
            f"Images in x_train have shape {train.images.shape[1:]}, "
            f"but those in x_test have shape {test.images.shape[1:]}."
        )
    classes = _checked_classes(train.labels, test.labels)
    names = names_as_text(arrays.get("class_names", classes))
    if len(names) != len(classes):
        raise UserError(
            f"y_train has {len(classes)} classes, but class_names has {len(names)} names."
        )
    return Dataset(train, test, names)


def from_test_arrays(arrays: Mapping[str, Any], layout: str = "auto") -> Dataset:
    """Returns a data set that holds only the test images of a user's arrays, after checking them.

    `y_test` need not have every class. If there is an `x_train`, only its hashes and thumbnails are
    kept, so that its copies can be found among the test images. `layout` is `data.layout`.
    """
    test = checked_examples(arrays, "x_test", "y_test", layout)
    names = names_as_text(arrays.get("class_names", range(test.labels.max() + 1)))
    if not 0 <= test.labels.min() <= test.labels.max() < len(names):
        raise UserError(f"y_test must hold class numbers from 0 to {len(names) - 1}.")
    unloaded = SeenImages()
    if "x_train" in arrays:
        train = checked_images(np.asarray(arrays["x_train"]), "x_train", layout)
        unloaded = SeenImages(short_hashes(train), thumbnails=thumbnails.of_images(train))
    return Dataset(test.take(slice(0)), test, names, unloaded=unloaded)


def to_arrays(dataset: Dataset) -> dict[str, Any]:
    """Returns the data set's images, labels and class names as the arrays of `from_arrays`."""
    arrays: dict[str, Any] = {"class_names": dataset.class_names}
    if len(dataset.train.labels):
        arrays["x_train"] = dataset.train.images
        arrays["y_train"] = dataset.train.labels
    if len(dataset.test.labels):
        arrays["x_test"] = dataset.test.images
        arrays["y_test"] = dataset.test.labels
    return arrays


def from_parts(images: np.ndarray, labels: Sequence[Any], class_names: tuple[str, ...]) -> Dataset:
    """Returns a data set whose training and test images are views of one array.

    Args:
        images: the labelled, the unlabelled, the validation and the test images, in this order.
        labels: four sequences, with the labels of each of those parts.
        class_names: the name of each class.
    """
    _, _, validation_labels, test_labels = labels
    examples = Examples(images, np.concatenate(labels).astype(np.int32))
    num_train = len(images) - len(test_labels)
    return Dataset(
        train=examples.take(slice(num_train)),
        test=examples.take(slice(num_train, None)),
        class_names=class_names,
        num_validation=len(validation_labels),
    )


def check_image_size(shape: tuple[int, ...]) -> None:
    """Refuses images of shape (H, W, ...) that have more pixels than a square of `MAX_SIDE`."""
    height, width = shape[:2]
    if height * width > MAX_SIDE**2:
        raise UserError(
            f"Images of {height} x {width} pixels are past the limit of {MAX_SIDE} x "
            f"{MAX_SIDE}. Shrink them with, for example, --config.data.image_size=64."
        )


def channel_statistics(
    images: np.ndarray, rows: np.ndarray
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns each channel's mean and standard deviation over the uint8 images at `rows`.

    Both are on the scale of [0, 1], and are rounded to four decimals.
    """
    num_channels = images.shape[-1]
    histograms = np.zeros((num_channels, 256))
    for chunk_rows in np.array_split(rows, 1 + images.size // VALUES_PER_CHUNK):
        chunk = images[chunk_rows]
        for channel in range(num_channels):
            histograms[channel] += np.bincount(chunk[..., channel].ravel(), minlength=256)
    frequencies = histograms / histograms.sum(axis=1, keepdims=True)
    levels = np.arange(256) / 255
    mean = frequencies @ levels
    std = np.sqrt(np.maximum(frequencies @ levels**2 - mean**2, MIN_VARIANCE))
    return tuple(mean.round(4).tolist()), tuple(std.round(4).tolist())


def widest_span(images: np.ndarray) -> int:
    """Returns the largest difference, in grey levels, between two values of the same channel.

    The values may lie in any of the uint8 images [N, H, W, C].
    """
    darkest = images.min(axis=0).min(axis=(0, 1))
    brightest = images.max(axis=0).max(axis=(0, 1))
    return int((brightest - darkest).max())


def checked_examples(
    arrays: Mapping[str, np.ndarray], images_key: str, labels_key: str, layout: str
) -> Examples:
    """Returns two of a user's arrays as uint8 images and int32 labels, or refuses them."""
    images = checked_images(np.asarray(arrays[images_key]), images_key, layout)
    labels = _checked_labels(np.asarray(arrays[labels_key]), labels_key)
    if len(images) != len(labels):
        raise UserError(
            f"{images_key} has {len(images)} images, but {labels_key} has {len(labels)} labels."
        )
    return Examples(images, labels)


def names_as_text(names: Any) -> tuple[str, ...]:
    """Returns an array of class names, which may hold numbers or bytes, as a tuple of strings."""
    return tuple(np.ravel(names).astype(str).tolist())


def _check_keys(arrays: Mapping[str, Any], required: Sequence[str]) -> None:
    """Refuses arrays that lack a `required` one, and warns of any that will not be read."""
    missing = [key for key in required if key not in arrays]
    if missing:
        raise UserError(f"The data lacks {', '.join(missing)}. It has: {list_some(list(arrays))}.")
    unused = [key for key in arrays if key not in KEYS + METADATA_KEYS]
    if unused:
        log.warning(
            "Skipped the arrays %s. Only these are read: %s.", list_some(unused), list_some(KEYS)
        )


def _checked_classes(train_labels: np.ndarray, test_labels: np.ndarray) -> np.ndarray:
    """Returns the class numbers 0, 1, 2, ... that the training labels use.

    It refuses fewer than two classes, a gap in their numbers, and a test label of another class.
    """
    classes = np.unique(train_labels[train_labels != UNLABELED])
    if len(classes) < 2:
        raise UserError("y_train must label at least two classes.")
    if classes[-1] != len(classes) - 1:
        empty = np.flatnonzero(classes != np.arange(len(classes)))[0]
        raise UserError(f"Class {empty} has no image in y_train. Number the classes 0, 1, 2, ...")
    unknown = np.setdiff1d(test_labels, classes).tolist()
    if unknown:
        raise UserError(f"y_test has labels that are not classes of y_train: {unknown}.")
    return classes


def checked_images(images: np.ndarray, name: str, layout: str) -> np.ndarray:
    """Returns a user's images as uint8 [N, H, W, C], or refuses the array under its `name`.

    The images may lack the axis of channels, and be integers in 0..255 or floats in [0, 1]. Unless
    `layout` is "channels_last", they are refused if their channels may come first.
    """
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim != 4 or not images.size:
        raise UserError(
            f"{name} has shape {images.shape}, but must be [N, H, W] or [N, H, W, C] with the "
            "channels last, and not empty."
        )
    if layout != "channels_last":
        _check_channels_last(images.shape, name)
    if images.dtype == np.uint8:
        return images
    if not _holds_numbers(images):
        raise UserError(f"{name} must hold numbers, not {images.dtype}.")
    is_integer = images.dtype.kind in "iu"
    white = 255 if is_integer else 1
    low, high = images.min(), images.max()
    if not 0 <= low <= high <= white:
        raise UserError(
            f"{name} is {images.dtype} and spans [{low:g}, {high:g}]. Give integers in 0..255 or "
            "floats in [0, 1], without normalisation."
        )
    pixels = np.empty(images.shape, np.uint8)
    for row, image in enumerate(images):
        pixels[row] = np.rint(image * np.float32(255 / white))
    return pixels


def _check_channels_last(shape: tuple[int, ...], name: str) -> None:
    """Refuses an array of four axes whose shape suggests [N, C, H, W], or fits that as well.

    More channels than a picture has are taken on trust only if the image is square and they differ
    from its side, or if they are fewer than either side.
    """
    _, height, width, channels = shape
    is_square = height == width != channels
    if channels <= MAX_PICTURE_CHANNELS or is_square or channels < min(height, width):
        return
    transposing = "transpose it with .transpose(0, 2, 3, 1)"
    if height <= MAX_PICTURE_CHANNELS < width:
        raise UserError(
            f"{name} has shape {shape}, which looks like [N, C, H, W], but it must have the "
            f"channels last: {transposing}. If its images really have {height} x {width} pixels, "
            "set data.layout=channels_last."
        )
    raise UserError(
        f"{name} has shape {shape}, so its images may have {channels} channels of {height} x "
        f"{width} pixels, or {height} channels of {width} x {channels}. It must have the channels "
        f"last. If it has them first, {transposing}. If they are last, set "
        "data.layout=channels_last."
    )


def _checked_labels(labels: np.ndarray, name: str) -> np.ndarray:
    """Returns a user's labels as int32 [N], or refuses the array under its `name`.

    The labels may have the shape [N] or [N, 1], and must be whole numbers from -1.
    """
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise UserError(
            f"{name} has shape {labels.shape}, but must hold one class number per image."
        )
    if not _holds_numbers(labels) or not np.all((labels >= UNLABELED) & (labels % 1 == 0)):
        raise UserError(f"{name} must hold whole class numbers from 0, or -1 for unlabelled.")
    return labels.astype(np.int32)


def _holds_numbers(array: np.ndarray) -> bool:
    """Returns whether the array's type is boolean, integer or floating-point."""
    return array.dtype.kind in "biuf"
