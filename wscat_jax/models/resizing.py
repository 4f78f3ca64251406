"""The ways in which images are brought to the size that a model from elsewhere takes."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wscat_jax.utils import pixels
from wscat_jax.utils.errors import UserError

OWN = "own"  # As `data.resize`, it states that the model's own resizing is right, or its lack.
MAX_SIDE = 4096
FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")
STEP = re.compile(rf"(?P<action>crop|{'|'.join(FILTERS)})-(?P<height>\d+)(x(?P<width>\d+))?")

Step = Callable[[Image.Image], Image.Image]


class Resizing(NamedTuple):
    """How a model brings a uint8 image [H, W, C] of any size to the size that it takes."""

    apply: Callable[[np.ndarray], np.ndarray]
    channels: int
    description: str


def stretching(height: int, width: int, channels: int) -> Resizing:
    """Returns the resizing that our own training uses, which cuts nothing off."""
    resize = functools.partial(pixels.resize, size=(height, width))
    return Resizing(resize, channels, f"stretches the images to {height} x {width}")


def parse(text: str, channels: int) -> Resizing:
    """Returns the resizing that `data.resize` states. It gives torchvision's pixels.

    The text lists steps, joined by commas. `bilinear-256` resizes the shorter side, and
    `bilinear-224x224` both sides. `crop-224` cuts out the centre.
    """
    steps: list[Step] = []
    descriptions = []
    for part in text.split(","):
        found = STEP.fullmatch(part.strip().lower())
        sides = [int(side) for side in found.group("height", "width") if side] if found else []
        if not found or not all(0 < side <= MAX_SIDE for side in sides):
            raise UserError(
                f"data.resize is {text!r}, but must be {OWN} or steps such as "
                f"bilinear-256,crop-224 or bicubic-224x224, with sides of 1 to {MAX_SIDE}. The "
                f"filters are {', '.join(FILTERS)}."
            )
        action, height, width = found["action"], sides[0], sides[-1]
        if action == "crop":
            steps.append(functools.partial(_centre, height, width))
            descriptions.append(f"cuts out the central {height} x {width}")
        elif len(sides) == 1:
            steps.append(functools.partial(_covering, height, width, action))
            descriptions.append(f"resizes the shorter side to {height} ({action})")
        else:
            steps.append(functools.partial(_stretched, height, width, action))
            descriptions.append(f"stretches the images to {height} x {width} ({action})")
    return Resizing(functools.partial(_in_turn, steps), channels, ", and ".join(descriptions))


def of_timm(config: Mapping[str, Any]) -> Resizing:
    """Returns the resizing of timm's evaluation, for a model's `pretrained_cfg`."""
    channels, height, width = config["input_size"]
    fraction, method = config.get("crop_pct") or 0.875, config.get("interpolation") or "bicubic"
    outer_height, outer_width = math.floor(height / fraction), math.floor(width / fraction)
    resize = _stretched if config.get("crop_mode") == "squash" else _covering
    steps: list[Step] = [
        functools.partial(resize, outer_height, outer_width, method),
        functools.partial(_centre, height, width),
    ]
    description = (
        f"resizes the images to {outer_height} pixels ({method}), and cuts out {height} x {width}"
    )
    return Resizing(functools.partial(_in_turn, steps), channels, description)


def _in_turn(steps: list[Step], image: np.ndarray) -> np.ndarray:
    """Applies the steps to uint8 [H, W, C]."""
    picture = pixels.to_pil(image)
    for step in steps:
        picture = step(picture)
    return np.atleast_3d(np.asarray(picture))


def _stretched(height: int, width: int, method: str, picture: Image.Image) -> Image.Image:
    return picture.resize((width, height), Image.Resampling[method.upper()])


def _covering(height: int, width: int, method: str, picture: Image.Image) -> Image.Image:
    """Resizes a picture to the smallest size that covers this one, and keeps its proportions."""
    scale = max(height / picture.height, width / picture.width)
    new_height, new_width = (int(side * scale + 1e-9) for side in (picture.height, picture.width))
    return _stretched(new_height, new_width, method, picture)


def _centre(height: int, width: int, picture: Image.Image) -> Image.Image:
    """Cuts out the centre of a picture. A picture that is too small gets a black border."""

    def start(spare: int) -> int:
        return round(spare / 2) if spare >= 0 else -(-spare // 2)

    left, top = start(picture.width - width), start(picture.height - height)
    return picture.crop((left, top, left + width, top + height))
