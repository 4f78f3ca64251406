"""Strong random changes to one image, computed on the host, from which `views` are made.

These may change an image's class, so they suit only images that a teacher labels afterwards. Each
function draws the same random numbers whatever the image's size, and so makes the same change to a
small and to a large copy of one image.
"""

import math

import numpy as np
from PIL import Image

MAX_DEGREES = 25
MIN_CROP = 0.6  # A crop's side, as a fraction of the image's.
MAX_CROP = 1.2
ASPECT_RANGE = (0.9, 1.1)  # The width and the height each get a further factor from this range.
MIN_SHIFT = 0.05  # Even a crop of the whole image may move by this fraction of the side.
MAX_COLOR_CHANGE = 0.4  # Of brightness, contrast and saturation.
RECOLORED_FRACTION = 0.5  # The others keep their hues, since classes may differ by colour.
INVERTED_FRACTION = 0.25  # Of the recoloured images.
RGB_CHANNELS = 3


def rotated_crop(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """Returns a random, rotated part of a uint8 image [H, W, C], stretched to the same shape.

    Where the part reaches past the image's edges, the image is reflected.
    """
    angle = math.radians(rng.uniform(-MAX_DEGREES, MAX_DEGREES))
    crop_sides = rng.uniform(MIN_CROP, MAX_CROP) * rng.uniform(*ASPECT_RANGE, 2)
    max_shift = np.abs(1 - crop_sides) / 2 + MIN_SHIFT
    shift = rng.uniform(-max_shift, max_shift)

    # Pillow takes the map from each (x, y) of the result to the point of the source that it shows.
    height, width, _ = image.shape
    size = np.array([width, height])
    cos, sin = math.cos(angle), math.sin(angle)
    matrix = np.array([[cos, -sin], [sin, cos]]) * crop_sides * size[:, None] / size
    pad_x, pad_y = padding = (size + 1) // 2
    offset = padding + size * (0.5 + shift) - matrix @ size / 2
    coefficients = np.column_stack([matrix, offset]).ravel().tolist()

    channels = []
    for channel in np.moveaxis(image, -1, 0):
        padded = Image.fromarray(np.pad(channel, ((pad_y, pad_y), (pad_x, pad_x)), "symmetric"))
        cropped = padded.transform(
            (width, height), Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR
        )
        channels.append(np.asarray(cropped))
    return np.dstack(channels)


def change_colors(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """Returns a uint8 image [H, W, C] with a random brightness, contrast and saturation.

    Some images also get a random hue, and some of those are inverted. Only an RGB image has a
    saturation and a hue.
    """
    from scipy.spatial.transform import Rotation  # Slow to import, and only views need it.

    brightness, contrast, saturation = 1 + rng.uniform(-MAX_COLOR_CHANGE, MAX_COLOR_CHANGE, 3)
    is_recolored = rng.random() < RECOLORED_FRACTION
    hue_angle = rng.uniform(0, 2 * math.pi) if is_recolored else 0
    is_inverted = is_recolored and rng.random() < INVERTED_FRACTION

    pixels = image.astype(np.float32)
    if image.shape[-1] == RGB_CHANNELS:
        grey_axis = np.ones(RGB_CHANNELS) / math.sqrt(RGB_CHANNELS)
        to_grey = np.outer(grey_axis, grey_axis)
        hue_rotation = Rotation.from_rotvec(hue_angle * grey_axis).as_matrix()
        pixels = pixels @ (to_grey + saturation * (hue_rotation - to_grey)).astype(np.float32)
    if is_inverted:
        pixels = 255 - pixels
    mean = pixels.mean()
    pixels = float(brightness) * (mean + float(contrast) * (pixels - mean))
    return np.clip(pixels, 0, 255).round().astype(np.uint8)
