"""Images are stored as uint8, and models take floats in [0, 1]."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image

from wscat_jax.utils.errors import UserError, warn

Pixels = TypeVar("Pixels", Array, np.ndarray)

MAX_OVERSHOOT = 0.5  # Beyond [0, 1]. Noise that was not clipped stays within it.


def to_float(images: Pixels) -> Pixels:
    return images.astype(np.float32) / 255


def to_pil(image: np.ndarray) -> Image.Image:
    return Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)


def resize(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Stretches uint8 [H, W, C] to the height and width in `size`. Nothing is cut off."""
    if image.shape[:2] == size:
        return image
    planes = (Image.fromarray(plane) for plane in np.moveaxis(image, -1, 0))
    resized = (plane.resize((size[1], size[0]), Image.Resampling.BICUBIC) for plane in planes)
    return np.dstack(list(map(np.asarray, resized)))


def check_input(images: Any, channels: int, size: tuple[int, ...]) -> Any:
    """What a user hands to a classifier of so many `channels` and, if known, of that `size`."""
    images = images if hasattr(images, "dtype") else np.asarray(images)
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
        darkest, brightest = float(np.min(np.asarray(images))), float(np.max(np.asarray(images)))
        if darkest < -MAX_OVERSHOOT or brightest > 1 + MAX_OVERSHOOT:
            warn(
                f"The model takes images in [0, 1], but these span [{darkest:g}, {brightest:g}]. "
                "Divide 0..255 pixels by 255, and leave the normalisation to the model."
            )
    return images
