"""The ways in which images are brought to the size that a pretrained or external model takes."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wscat_jax.utils import pixels
from wscat_jax.utils.errors import UserError

# As the value of `data.resize`, this states that the model's own resizing, or lack of it, is right.
OWN = "own"
MAX_STEP_SIDE = 4096
FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")
STEP = re.compile(rf"(?P<action>crop|{'|'.join(FILTERS)})-(?P<height>\d+)(x(?P<width>\d+))?")
TIMM_CROP_FRACTION = 0.875  # What timm assumes if a model's config has no `crop_pct`.

Step = Callable[[Image.Image], Image.Image]


class Resizing(NamedTuple):
    """How a model brings an image of any size to the size that it takes.

    Attributes:
        apply: maps a uint8 image [H, W, C] to the resized one.
        channels: the number of channels that `apply` must be given.
        description: says what it does, in words that follow the model's name in a sentence.
    """

    apply: Callable[[np.ndarray], np.ndarray]
    channels: int
    description: str


def stretching(height: int, width: int, channels: int) -> Resizing:
    """Returns the resizing that stretches an image to this size, as our own training does."""
    resize = functools.partial(pixels.resize, size=(height, width))
    return Resizing(resize, channels, f"stretches the images to {height} x {width}")


def parse(text: str, channels: int) -> Resizing:
    """Returns the resizing that a value of `data.resize` states. It gives torchvision's pixels.

    The text lists steps, joined by commas. `bilinear-256` resizes the shorter side, and
    `bilinear-224x224` both sides. `crop-224` cuts out the centre.
    """
    steps = []
    descriptions = []
    for step_text in text.split(","):
        parsed = _parse_step(step_text)
        if parsed is None:
            raise UserError(
                f"data.resize is {text!r}, but must be {OWN} or steps such as "
                f"bilinear-256,crop-224 or bicubic-224x224, with sides of 1 to {MAX_STEP_SIDE}. "
                f"The filters are {', '.join(FILTERS)}."
            )
        step, description = parsed
        steps.append(step)
        descriptions.append(description)
    return Resizing(functools.partial(_apply_steps, steps), channels, ", and ".join(descriptions))


def of_timm(config: Mapping[str, Any]) -> Resizing:
    """Returns the resizing and central crop of timm's evaluation, for a `pretrained_cfg`."""
    channels, height, width = config["input_size"]
    crop_fraction = config.get("crop_pct") or TIMM_CROP_FRACTION
    method = config.get("interpolation") or "bicubic"
    outer_height = math.floor(height / crop_fraction)
    outer_width = math.floor(width / crop_fraction)
    resize = _stretch if config.get("crop_mode") == "squash" else _resize_to_cover
    steps: list[Step] = [
        functools.partial(resize, outer_height, outer_width, method),
        functools.partial(_crop_centre, height, width),
    ]
    description = (
        f"resizes the images to {outer_height} pixels ({method}), and cuts out {height} x {width}"
    )
    return Resizing(functools.partial(_apply_steps, steps), channels, description)


def _parse_step(text: str) -> tuple[Step, str] | None:
    """Returns the step that a text such as `crop-224` states and its description, or None."""
    match = STEP.fullmatch(text.strip().lower())
    if not match:
        return None
    action = match["action"]
    height = int(match["height"])
    width = int(match["width"] or height)
    if not (0 < height <= MAX_STEP_SIDE and 0 < width <= MAX_STEP_SIDE):
        return None
    if action == "crop":
        description = f"cuts out the central {height} x {width}"
        return functools.partial(_crop_centre, height, width), description
    if not match["width"]:
        description = f"resizes the shorter side to {height} ({action})"
        return functools.partial(_resize_to_cover, height, width, action), description
    description = f"stretches the images to {height} x {width} ({action})"
    return functools.partial(_stretch, height, width, action), description


def _apply_steps(steps: Sequence[Step], image: np.ndarray) -> np.ndarray:
    """Returns a uint8 image [H, W, C] after each of the steps in turn."""
    picture = pixels.to_pil(image)
    for step in steps:
        picture = step(picture)
    return np.atleast_3d(np.asarray(picture))


def _stretch(height: int, width: int, method: str, picture: Image.Image) -> Image.Image:
    """Resizes a picture to exactly this size, with the filter that `method` names."""
    return picture.resize((width, height), Image.Resampling[method.upper()])


def _resize_to_cover(height: int, width: int, method: str, picture: Image.Image) -> Image.Image:
    """Resizes a picture to the smallest size that covers this one, and keeps its proportions."""
    scale = max(height / picture.height, width / picture.width)
    slack = 1e-9  # Keeps a side that should be a whole number from being rounded down.
    new_height = int(picture.height * scale + slack)
    new_width = int(picture.width * scale + slack)
    return _stretch(new_height, new_width, method, picture)


def _crop_centre(height: int, width: int, picture: Image.Image) -> Image.Image:
    """Cuts out the centre of a picture. A picture that is too small gets a black border."""

    def offset(spare_pixels: int) -> int:
        if spare_pixels >= 0:
            return round(spare_pixels / 2)
        border = -spare_pixels // 2
        return -border

    left = offset(picture.width - width)
    top = offset(picture.height - height)
    return picture.crop((left, top, left + width, top + height))
