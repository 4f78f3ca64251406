"""Reads how a Hugging Face image processor prepares an image for its model.

Whatever its options, a processor maps each channel's pixels by a straight line. So its outputs for
black and for white give the mean and the std that do the same to pixels in [0, 1].
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from wscat_jax.models.resizing import Resizing
from wscat_jax.utils import pixels

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # Each channel's mean and std.

SIZE_KEYS = ("size", "crop_size", "crop_pct", "resample")
# They change the pixels too, and only the processors of other families of models have them.
FOREIGN_OPTIONS = ("do_flip_channel_order", "rescale_offset", "include_top")


def split(processor: Any, channels: int) -> tuple[Normalisation, Resizing, bool]:
    """Returns a processor's normalisation, its resizing, and whether it turns RGB into BGR."""

    def as_processed(image: np.ndarray) -> np.ndarray:
        batch = processor(pixels.to_pil(image), return_tensors="pt")["pixel_values"]
        return np.moveaxis(batch[0].numpy(), 0, -1)

    def process(image: np.ndarray) -> np.ndarray:
        return as_processed(image)[..., :: -1 if is_bgr else 1]

    dark = np.zeros((256, 256, channels), np.uint8)
    red = dark + (255 * (np.arange(channels) == 0)).astype(np.uint8)
    is_bgr = bool((as_processed(red) - as_processed(dark)).sum(axis=(0, 1)).argmax())
    black, white = process(dark), process(dark + 255)
    height, width, _ = black.shape
    low, high = (image[height // 2, width // 2].astype(float) for image in (black, white))

    def resize(image: np.ndarray) -> np.ndarray:
        return np.rint(255 * (process(image) - low) / (high - low)).clip(0, 255).astype(np.uint8)

    options = json.loads(processor.to_json_string())
    stated = ", ".join(f"{key} {options[key]}" for key in SIZE_KEYS if options.get(key))
    description = (
        f"brings the images to {height} x {width} with its {type(processor).__name__} ({stated})"
    )
    normalisation = tuple((-low / (high - low)).tolist()), tuple((1 / (high - low)).tolist())
    return normalisation, Resizing(resize, channels, description), is_bgr


def normalisation_of(options: Mapping[str, Any]) -> Normalisation:
    """Returns what `split` finds for the processor of a ViT, from its options alone.

    A pretrained student or encoder must load where PyTorch and `transformers` are not installed.

    Raises:
        ValueError: if the options cannot be followed.
    """
    for name in FOREIGN_OPTIONS:
        if options.get(name):
            raise ValueError(f"its image processor has {name}, which no ViT's has")
    white = 255.0  # What the processor makes of a white pixel, before it normalises.
    if options.get("do_rescale", True):
        white *= options.get("rescale_factor", 1 / 255)
    mean, std = np.zeros(3), np.ones(3)
    if options.get("do_normalize", True):
        mean[:], std[:] = options["image_mean"], options["image_std"]
    if not np.isfinite([*mean, *std, white]).all() or min(*std, white) <= 0:
        raise ValueError(
            f"the mean {mean.tolist()} and the std {std.tolist()} of its image processor cannot be "
            "used"
        )
    return tuple((mean / white).tolist()), tuple((std / white).tolist())
