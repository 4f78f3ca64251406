"""Brings images to the size that an external model takes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from wscat_jax.data import cache, image_io
from wscat_jax.data.dataset import Originals
from wscat_jax.data.prepared import Data
from wscat_jax.external.loading import ExternalModel
from wscat_jax.models import resizing
from wscat_jax.models.source import Source
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError

MAX_INPUT_SIDE = 1024  # A model's input may have as many pixels as a square of this side.
HOW_TO_STATE_SIZE = "Give it an attribute image_shape = (H, W, C), or give --config.data.resize."


def with_stated_resizing(model: ExternalModel, data: Data, resize: str, side: int) -> ExternalModel:
    """Returns the model with the resizing that the user has stated, or as it is if there is none.

    Args:
        model: the model, with any resizing of its own.
        data: gives the number of channels, if the model does not.
        resize: the value of `data.resize`.
        side: the side of a square to stretch the images to, or 0. It goes before `resize`.
    """
    channels = model.resizing.channels if model.resizing else data.dataset.image_shape[-1]
    if side:
        return model._replace(resizing=resizing.stretching(side, side, channels))
    if resize in ("", resizing.OWN):
        return model
    return model._replace(resizing=resizing.parse(resize, channels))


def input_shape(model: ExternalModel, originals: Originals, data_channels: int) -> tuple[int, ...]:
    """Returns the (H, W, C) in which the model gets the first image, or refuses one too large.

    Args:
        model: the model, whose resizing is applied to that image.
        originals: image files or arrays, before any resizing.
        data_channels: the data's number of channels, which holds if the model has no resizing.
    """
    channels = model.resizing.channels if model.resizing else data_channels
    shape = next(_apply_resizing(model, originals[:1], channels)).shape
    height, width, _ = shape
    if height * width > MAX_INPUT_SIDE**2:
        raise UserError(
            f"{model.name} would get images of {height} x {width} pixels, which is past the "
            f"limit of {MAX_INPUT_SIDE} x {MAX_INPUT_SIDE}. {HOW_TO_STATE_SIZE}"
        )
    return shape


def resize_each(
    model: ExternalModel, originals: Originals, shape: tuple[int, ...]
) -> Iterator[np.ndarray]:
    """Yields each image as uint8 after the model's resizing, and refuses one of another `shape`."""
    for image in _apply_resizing(model, originals, shape[-1]):
        if image.shape != shape:
            raise UserError(
                f"The images have several sizes, such as {shape[:2]} and {image.shape[:2]}, and "
                f"{model.name} does not bring them to one. {HOW_TO_STATE_SIZE}"
            )
        yield image


def resize_to_batch(
    model: ExternalModel, originals: Originals, shape: tuple[int, ...]
) -> np.ndarray:
    """Returns the images after the model's resizing, as one uint8 array [N, *shape]."""
    return np.stack(list(resize_each(model, originals, shape)))


def resize_test_images(model: ExternalModel, source: Source, data: Data) -> np.ndarray:
    """Returns all test images after the model's resizing, as uint8 [N, H, W, C].

    They are kept in the cache on disk, under the name of the model's `source`. They are resized
    again only if the images or the preprocessing have changed.
    """
    originals = data.test_originals(len(data.test.labels))
    shape = input_shape(model, originals, data.dataset.image_shape[-1])

    def write_images(folder: Path) -> None:
        images = resize_each(model, originals, shape)
        cache.write(folder / "images.npy", (len(originals), *shape), np.dtype(np.uint8), images)

    # The first image shows a change in the resizing that its description would miss.
    first_image = next(resize_each(model, originals[:1], shape))
    state = model.describe(), files.fingerprint([data.test_hashes, first_image])
    (images,) = cache.load_or_fill(
        f"test images of {source.absolute}", state, ["images"], write_images
    )
    return images


def _apply_resizing(
    model: ExternalModel, originals: Originals, channels: int
) -> Iterator[np.ndarray]:
    """Yields each image with this many channels, after the model's resizing if it has one."""
    resize = model.resizing.apply if model.resizing else np.asarray
    return image_io.transform(originals, channels, resize)  # type: ignore[arg-type]
