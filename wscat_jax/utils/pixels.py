"""Images are stored as uint8, and models take floats in [0, 1]."""

from typing import TypeVar

import numpy as np
from jax import Array

Pixels = TypeVar("Pixels", Array, np.ndarray)


def to_float(images: Pixels) -> Pixels:
    return images.astype(np.float32) / 255
