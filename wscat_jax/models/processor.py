"""Finds out how a Hugging Face image processor prepares an image for its model.

Whatever its options, a processor maps each channel's pixels by a straight line. So its outputs for
black and for white give the mean and the std that do the same to pixels in [0, 1].
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from wscat_jax.models.resizing import Resizing
from wscat_jax.utils import pixels

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # Each channel's mean and std.

PROBE_SIDE = 256  # The side of the plain images that a processor is measured on.
SIZE_KEYS = ("size", "crop_size", "crop_pct", "resample")
# These options change the pixels too, but only the processors of other models than ViTs have them.
FOREIGN_OPTIONS = ("do_flip_channel_order", "rescale_offset", "include_top")


class Preprocessing(NamedTuple):
    """The work of an image processor, split so that an attack can change the resized pixels.

    Attributes:
        resizing: gives the uint8 image that the processor would go on to normalise, in RGB.
        normalisation: the mean and std for pixels in [0, 1], in the order of RGB.
        is_bgr: whether the processor also reverses the channels.
    """

    resizing: Resizing
    normalisation: Normalisation
    is_bgr: bool


def measure(processor: Any, channels: int) -> Preprocessing:
    """Returns what an image processor does to an image, found by running it on plain colours."""
    black = np.zeros((PROBE_SIDE, PROBE_SIDE, channels), np.uint8)
    white = np.full_like(black, 255)
    red = black.copy()
    red[..., 0] = 255
    response_to_red = (_process(processor, red) - _process(processor, black)).sum(axis=(0, 1))
    is_bgr = bool(response_to_red.argmax() != 0)

    def process_in_rgb(image: np.ndarray) -> np.ndarray:
        processed = _process(processor, image)
        return processed[..., ::-1] if is_bgr else processed

    processed_black = process_in_rgb(black)
    height, width, _ = processed_black.shape
    centre = height // 2, width // 2  # A border may be padding.
    black_level = processed_black[centre].astype(float)
    span = process_in_rgb(white)[centre].astype(float) - black_level

    def resize(image: np.ndarray) -> np.ndarray:
        levels = 255 * (process_in_rgb(image) - black_level) / span
        return np.rint(levels).clip(0, 255).astype(np.uint8)

    options = json.loads(processor.to_json_string())
    sizes = ", ".join(f"{key} {options[key]}" for key in SIZE_KEYS if options.get(key))
    description = (
        f"brings the images to {height} x {width} with its {type(processor).__name__} ({sizes})"
    )
    mean = tuple((-black_level / span).tolist())
    std = tuple((1 / span).tolist())
    return Preprocessing(Resizing(resize, channels, description), (mean, std), is_bgr)


def _process(processor: Any, image: np.ndarray) -> np.ndarray:
    """Returns the processor's output for one uint8 image, as floats [H, W, C]."""
    batch = processor(pixels.to_pil(image), return_tensors="pt")["pixel_values"]
    return np.moveaxis(batch[0].numpy(), 0, -1)


def normalisation_of(options: Mapping[str, Any]) -> Normalisation:
    """Returns the mean and std of a ViT's image processor, from its options alone.

    The result is what `measure` would find. But a pretrained student or encoder must load where
    PyTorch and `transformers` are not installed.

    Raises:
        ValueError: if the options cannot be followed.
    """
    for name in FOREIGN_OPTIONS:
        if options.get(name):
            raise ValueError(f"its image processor has {name}, which no ViT's has")
    white = 255.0  # What the processor makes of a white pixel, before it normalises.
    if options.get("do_rescale", True):
        white *= options.get("rescale_factor", 1 / 255)
    mean = np.zeros(3)
    std = np.ones(3)
    if options.get("do_normalize", True):
        mean[:] = options["image_mean"]  # Each option is one number, or one for each channel.
        std[:] = options["image_std"]
    if not np.isfinite([*mean, *std, white]).all() or min(*std, white) <= 0:
        raise ValueError(
            f"the mean {mean.tolist()} and the std {std.tolist()} of its image processor cannot be "
            "used"
        )
    return tuple((mean / white).tolist()), tuple((std / white).tolist())
