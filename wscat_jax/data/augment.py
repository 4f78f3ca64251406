"""Random changes to training images, computed on the device.

Each function handles one image with its own random key. Use `jax.vmap` for a batch.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax


def crop_and_flip(key: Array, image: Array, *, padding: int, flip: bool) -> Array:
    """Returns a random crop of the zero-padded image, which may also be mirrored.

    Rows and columns are picked by products with one-hot matrices, because a TPU would slice one
    image after another. That is exact at any precision: even bfloat16 holds 0..255.

    Args:
        key: the random key.
        image: uint8 [H, W, C]. The crop has the same shape and type.
        padding: the number of black pixels that are added on each side before cropping.
        flip: whether to mirror the crop from left to right half of the time.
    """
    if not (padding or flip):
        return image
    crop_key, flip_key = jax.random.split(key)
    top, left = jax.random.randint(crop_key, (2,), 0, 2 * padding + 1) - padding
    height, width, _ = image.shape
    rows = top + jnp.arange(height)
    columns = left + jnp.arange(width)
    if flip:
        columns = jnp.where(jax.random.bernoulli(flip_key), columns[::-1], columns)
    # An index outside the image has a one-hot vector of zeros, which gives the padding.
    row_picker = jax.nn.one_hot(rows, height)
    column_picker = jax.nn.one_hot(columns, width)
    cropped = jnp.einsum("ri,cj,ijd->rcd", row_picker, column_picker, image.astype(jnp.float32))
    return cropped.astype(image.dtype)


def zoom(key: Array, image: Array, *, max_change: float) -> Array:
    """Returns the image stretched about its centre, by a random factor along each axis.

    Args:
        key: the random key.
        image: floats [H, W, C] in [0, 1]. The result has the same shape. Where the content
            shrinks, the pixels at its edges are repeated.
        max_change: each factor is uniform between 1 - `max_change` and 1 + `max_change`.
    """
    height, width, _ = image.shape
    row_factor, column_factor = _random_factors(key, 2, max_change)
    row_weights = _interpolation_weights(height, row_factor)
    column_weights = _interpolation_weights(width, column_factor)
    zoomed = jnp.einsum(
        "ri,cj,ijd->rcd", row_weights, column_weights, image, precision=lax.Precision.HIGHEST
    )
    return jnp.clip(zoomed, 0, 1)


def jitter(key: Array, image: Array, *, max_change: float) -> Array:
    """Returns the image with its saturation, contrast and brightness scaled by random factors.

    Args:
        key: the random key.
        image: floats [H, W, C] in [0, 1].
        max_change: each factor is uniform between 1 - `max_change` and 1 + `max_change`.
    """
    saturation, contrast, brightness = _random_factors(key, 3, max_change)
    grey = image.mean(axis=-1, keepdims=True)
    image = grey + saturation * (image - grey)
    image = grey.mean() + contrast * (image - grey.mean())
    return jnp.clip(brightness * image, 0, 1)


def random_box(key: Array, shape: tuple[int, ...], *, max_area: float) -> Array:
    """Returns a boolean mask [H, W, 1] that is true inside a random rectangle.

    Args:
        key: the random key.
        shape: the image's shape, which begins with H and W.
        max_area: the largest fraction of the image that the rectangle may cover. Its centre may
            lie anywhere, so the edges of the image may cut it off.
    """
    centre_row, centre_column, relative_area = jax.random.uniform(key, (3,))
    half_side = jnp.sqrt(max_area * relative_area) / 2
    height, width = shape[:2]
    rows = (jnp.arange(height) + 0.5) / height
    columns = (jnp.arange(width) + 0.5) / width
    is_row_inside = jnp.abs(rows - centre_row) < half_side
    is_column_inside = jnp.abs(columns - centre_column) < half_side
    return jnp.outer(is_row_inside, is_column_inside)[..., None]


def _random_factors(key: Array, count: int, max_change: float) -> Array:
    """Returns `count` numbers that are uniform between 1 - `max_change` and 1 + `max_change`."""
    return jax.random.uniform(key, (count,), minval=1 - max_change, maxval=1 + max_change)


def _interpolation_weights(size: int, factor: Array) -> Array:
    """Returns the matrix [size, size] that rescales one axis of an image about its centre.

    Each output pixel is interpolated linearly from `factor` times as far from the centre.
    """
    pixels = jnp.arange(size)
    centre = (size - 1) / 2
    sources = jnp.clip(centre + (pixels - centre) * factor, 0, size - 1)
    return jnp.maximum(1 - jnp.abs(sources[:, None] - pixels), 0)
