"""FixMatch's strong augmentation, on the device: two random operations, then Cutout.

The fourteen operations and their ranges are those of RandAugment as FixMatch uses it. Under `vmap`
every branch runs for every image, so the five geometric ones are composed and sample only once.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.ndimage import map_coordinates

NUM_OPERATIONS = 2
GREY = 0.5  # Fills what a warp uncovers, and the square of Cutout.


def strong_augment(key: Array, image: Array) -> Array:
    """Distorts one float image [H, W, C] in [0, 1]."""
    draws = jax.random.uniform(key, (2 * NUM_OPERATIONS + 3,))
    matrix = jnp.eye(3)
    for choice, level in draws[:-3].reshape(NUM_OPERATIONS, 2):
        # The first numbers are the recolourings. Each list begins with the identity.
        number = (choice * (len(RECOLOURINGS) + 5)).astype(jnp.int32)
        recolours = number < len(RECOLOURINGS)
        image = lax.switch(jnp.where(recolours, number, 0), RECOLOURINGS, image, level)
        warp = warps(level, *image.shape[:2])[jnp.maximum(number - len(RECOLOURINGS) + 1, 0)]
        matrix = jnp.matmul(matrix, warp, precision=lax.Precision.HIGHEST)
    return cut_out(resample(image, matrix), *draws[-3:])


def warps(level: Array, height: int, width: int) -> Array:
    """[6, 3, 3]: the identity, a turn of up to 30°, and two shears and two shifts of up to 0.3."""
    angle, amount = (2 * level - 1) * jnp.pi / 6, (2 * level - 1) * 0.3
    cos, sin, identity = jnp.cos(angle), jnp.sin(angle), jnp.eye(3)
    turn = jnp.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    shears = identity.at[0, 1].set(amount), identity.at[1, 0].set(amount)
    shifts = identity.at[0, 2].set(amount * height), identity.at[1, 2].set(amount * width)
    return jnp.stack([identity, turn, *shears, *shifts])


def resample(image: Array, matrix: Array) -> Array:
    """Takes each pixel from the nearest to where `matrix` maps it, measured from the centre."""
    centre = [(size - 1) / 2 for size in image.shape[:2]]
    y, x = (
        axis - middle for axis, middle in zip(jnp.indices(image.shape[:2]), centre, strict=True)
    )
    coordinates = [row[0] * y + row[1] * x + row[2] + centre[n] for n, row in enumerate(matrix[:2])]
    return jax.vmap(lambda plane: map_coordinates(plane, coordinates, 0, cval=GREY), -1, -1)(image)


def cut_out(image: Array, top: Array, left: Array, size: Array) -> Array:
    """Greys a square of up to half the image's side. The arguments are fractions in [0, 1]."""
    height, width, _ = image.shape
    reach = size * min(height, width) / 4
    rows = jnp.abs(jnp.arange(height) + 0.5 - top * height) < reach
    columns = jnp.abs(jnp.arange(width) + 0.5 - left * width) < reach
    return jnp.where(rows[:, None, None] & columns[:, None], GREY, image)


def autocontrast(image: Array, level: Array) -> Array:
    low, high = image.min(axis=(0, 1)), image.max(axis=(0, 1))
    return jnp.where(high > low, (image - low) / jnp.maximum(high - low, 1e-6), image)


def equalize(image: Array, level: Array) -> Array:
    """The histogram is a 16×16 table, so that counting and looking up are matrix products."""

    def flatten_histogram(levels: Array) -> Array:
        high, low = jax.nn.one_hot(levels // 16, 16), jax.nn.one_hot(levels % 16, 16)
        counts = jnp.einsum("yxh,yxl->hl", high, low)
        below = jnp.cumsum(counts).reshape(16, 16) - counts
        darker = jnp.sum(jnp.matmul(high, below, precision=lax.Precision.HIGHEST) * low, axis=-1)
        return jnp.where(darker.max() > 0, darker / jnp.maximum(darker.max(), 1), levels / 255)

    return jax.vmap(flatten_histogram, -1, -1)(_levels(image))


def posterize(image: Array, level: Array) -> Array:
    """Keeps 4 to 8 bits."""
    dropped = (5 * level).astype(jnp.int32)
    return (_levels(image) >> dropped << dropped) / 255


def solarize(image: Array, level: Array) -> Array:
    return jnp.where(image >= level, 1 - image, image)


def brightness(image: Array, level: Array) -> Array:
    return _fade(image, jnp.zeros_like(image), level)


def colour(image: Array, level: Array) -> Array:
    return _fade(image, _luma(image), level)


def contrast(image: Array, level: Array) -> Array:
    return _fade(image, _luma(image).mean(), level)


def sharpness(image: Array, level: Array) -> Array:
    height, width, _ = image.shape
    padded = jnp.pad(image, ((1, 1), (1, 1), (0, 0)), mode="edge")
    around = sum(padded[i : i + height, j : j + width] for i in range(3) for j in range(3))
    return _fade(image, (around + 4 * image) / 13, level)


def _fade(image: Array, towards: Array, level: Array) -> Array:
    return towards + (0.05 + 0.9 * level) * (image - towards)


def _levels(image: Array) -> Array:
    return jnp.rint(255 * image).astype(jnp.int32)


def _luma(image: Array) -> Array:
    weights = jnp.array([0.299, 0.587, 0.114]) if image.shape[-1] == 3 else 1 / image.shape[-1]
    return jnp.sum(image * weights, axis=-1, keepdims=True)


RECOLOURINGS: tuple[Callable[[Array, Array], Array], ...] = (
    lambda image, level: image,
    *(autocontrast, equalize, posterize, solarize),
    *(brightness, colour, contrast, sharpness),
)
