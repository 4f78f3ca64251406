"""Describes the colours of images, which a pretrained encoder's features largely leave out."""

import math

import numpy as np
from PIL import Image

from wscat_jax.utils.pixels import to_pil

BINS = (18, 3, 3)  # Of hue, saturation and value.
SIDE = 32  # Images are shrunk to this many pixels a side first.
CENTER = slice(SIDE // 4, -SIDE // 4)


def histograms(pixels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns two colour histograms of each of these `rows` of uint8 images, as one float32 row.

    One is of the whole image, and one of its centre, where the background counts for less. They
    hold the square roots of the bins' shares, so that one large area does not outweigh all else.
    """
    num_bins = math.prod(BINS)
    shares = np.empty((len(rows), 2, num_bins), np.float32)
    for index, row in enumerate(rows):
        bins = _bin_of_each_pixel(pixels[row])
        for part, area in enumerate((bins, bins[CENTER, CENTER])):
            shares[index, part] = np.bincount(area.ravel(), minlength=num_bins) / area.size
    return np.sqrt(shares).reshape(len(rows), 2 * num_bins)


def _bin_of_each_pixel(image: np.ndarray) -> np.ndarray:
    """Shrinks a uint8 image [H, W, C], and returns the number of each pixel's bin, [SIDE, SIDE]."""
    hsv = to_pil(image).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BOX).convert("HSV")
    hue, saturation, value = np.moveaxis(np.asarray(hsv, int) * BINS // 256, -1, 0)
    return np.ravel_multi_index((hue, saturation, value), BINS)
