"""Brings images to the size that an external model takes."""

from collections.abc import Iterator

import numpy as np

from wscat_jax.data import image_io
from wscat_jax.data.dataset import Originals
from wscat_jax.external.loading import ExternalModel
from wscat_jax.utils.errors import UserError

MAX_SIDE = 1024
ADVICE = "Give it an attribute image_shape = (H, W, C), or give --config.data.resize."


def input_shape(model: ExternalModel, originals: Originals, channels: int) -> tuple[int, ...]:
    """The shape in which the model gets the first image. The data has so many `channels`."""
    resize, channels, *_ = model.resizing or (np.asarray, channels)
    shape = next(image_io.transform(originals[:1], channels, resize)).shape  # type: ignore[arg-type]
    if shape[0] * shape[1] > MAX_SIDE**2:
        raise UserError(
            f"{model.name} would get images of {shape[0]} x {shape[1]} pixels, which is past the "
            f"limit of {MAX_SIDE} x {MAX_SIDE}. {ADVICE}"
        )
    return shape


def resized(
    model: ExternalModel, originals: Originals, shape: tuple[int, ...]
) -> Iterator[np.ndarray]:
    """The images as the model takes them, which must all have that `shape`."""
    resize = model.resizing.apply if model.resizing else np.asarray
    for image in image_io.transform(originals, shape[-1], resize):  # type: ignore[arg-type]
        if image.shape != shape:
            raise UserError(
                f"The images have several sizes, such as {shape[:2]} and {image.shape[:2]}, and "
                f"{model.name} does not bring them to one. {ADVICE}"
            )
        yield image
