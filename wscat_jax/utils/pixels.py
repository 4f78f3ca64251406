"""Converts, resizes and checks images, which are stored as uint8 and given to models as floats."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image

from wscat_jax.utils.errors import UserError, warn

Pixels = TypeVar("Pixels", Array, np.ndarray)

# How far pixels may lie outside [0, 1] without a warning. Noise that was not clipped stays within.
MAX_OVERSHOOT = 0.5

MODE_OF_CHANNELS = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # Pillow's name for each kind of image.
MAX_PICTURE_CHANNELS = max(MODE_OF_CHANNELS)  # An image with more can only be given as an array.


def to_float(images: Pixels) -> Pixels:
    """Returns uint8 images as float32 in [0, 1]."""
    return images.astype(np.float32) / 255


def check_picture(channels: int, need: str) -> None:
    """Refuses more channels than a grey or a colour picture has, with or without its opacity.

    Args:
        channels: the images' number of channels.
        need: a clause that says what needs pictures, and what to do instead.
    """
    if channels > MAX_PICTURE_CHANNELS:
        raise UserError(f"Images of {channels} channels are neither grey nor RGB, but {need}.")


def to_pil(image: np.ndarray) -> Image.Image:
    """Returns a uint8 image [H, W, C] as a PIL image, which is grey if it has one channel."""
    check_picture(image.shape[-1], "the model or its resizing takes only those")
    return Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)


def resize(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Returns a uint8 image [H, W, C] stretched, bicubically, to the height and width in `size`."""
    if image.shape[:2] == size:
        return image
    width_and_height = (size[1], size[0])  # PIL's order.
    channels = []
    for channel in np.moveaxis(image, -1, 0):
        resized = Image.fromarray(channel).resize(width_and_height, Image.Resampling.BICUBIC)
        channels.append(np.asarray(resized))
    return np.dstack(channels)


def check_input(images: Any, channels: int, size: tuple[int, ...]) -> Any:
    """Returns the images that a user hands to a classifier as floats, after checking them.

    A wrong layout or type is refused. An unusual size or range of pixels gives a warning.

    Args:
        images: a batch [B, H, W, C] of uint8, or of floats in [0, 1]. They may be traced.
        channels: the number of channels that the classifier takes. Grey images always pass.
        size: the height and width that it was trained on, or () if they are unknown.
    """
    if not hasattr(images, "dtype"):
        images = np.asarray(images)
    if images.ndim != 4 or images.shape[-1] not in (1, channels):
        raise UserError(
            f"The model takes a batch [B, H, W, {channels}], with the channels last, but the "
            f"images have shape {tuple(images.shape)}."
        )
    if size and images.shape[1:3] != size:
        warn(f"The model was trained on images of {size} pixels, not {images.shape[1:3]}.")
    if images.dtype == np.uint8:
        return to_float(images)
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise UserError(f"Images must be floats in [0, 1] or uint8, not {images.dtype}.")
    if not isinstance(images, jax.core.Tracer) and images.size:
        darkest = float(np.min(np.asarray(images)))
        brightest = float(np.max(np.asarray(images)))
        if darkest < -MAX_OVERSHOOT or brightest > 1 + MAX_OVERSHOOT:
            warn(
                f"The model takes images in [0, 1], but these span [{darkest:g}, {brightest:g}]. "
                "Divide 0..255 pixels by 255, and leave the normalisation to the model."
            )
    return images


def as_floats(images: np.ndarray) -> np.ndarray:
    """Returns uint8 images scaled to [0, 1], and any others as they are."""
    return to_float(images) if images.dtype == np.uint8 else images
