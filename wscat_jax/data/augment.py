"""Augmentation on the device. Each function takes one image and its own key."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def crop_and_flip(key: Array, image: Array, *, padding: int, flip: bool) -> Array:
    """A random crop of the zero-padded uint8 image [H, W, C], mirrored half of the time if `flip`.

    Rows and columns are picked by products with one-hot matrices, because a TPU would slice one
    image after another. That is exact at any precision: even bfloat16 holds 0..255.
    """
    if not (padding or flip):
        return image
    crop_key, flip_key = jax.random.split(key)
    top, left = jax.random.randint(crop_key, (2,), 0, 2 * padding + 1) - padding
    height, width, _ = image.shape
    rows, columns = top + jnp.arange(height), left + jnp.arange(width)
    if flip:
        columns = jnp.where(jax.random.bernoulli(flip_key), columns[::-1], columns)
    picks = jax.nn.one_hot(rows, height), jax.nn.one_hot(columns, width)
    return jnp.einsum("ri,cj,ijd->rcd", *picks, image.astype(jnp.float32)).astype(image.dtype)


def zoom(key: Array, image: Array, *, max_change: float) -> Array:
    """Scales the height and the width of floats, each by up to `max_change`. Edges are repeated."""

    def axis(size: int, factor: Array) -> Array:
        pixels, centre = jnp.arange(size), (size - 1) / 2
        sources = jnp.clip(centre + (pixels - centre) * factor, 0, size - 1)
        return jnp.maximum(1 - jnp.abs(sources[:, None] - pixels), 0)

    factors = jax.random.uniform(key, (2,), minval=1 - max_change, maxval=1 + max_change)
    rows, columns = map(axis, image.shape[:2], factors)
    zoomed = jnp.einsum("ri,cj,ijd->rcd", rows, columns, image, precision=lax.Precision.HIGHEST)
    return jnp.clip(zoomed, 0, 1)


def jitter(key: Array, image: Array, *, max_change: float) -> Array:
    """Scales the saturation, contrast and brightness of floats, each by up to `max_change`."""
    saturation, contrast, brightness = jax.random.uniform(
        key, (3,), minval=1 - max_change, maxval=1 + max_change
    )
    grey = image.mean(axis=-1, keepdims=True)
    image = grey + saturation * (image - grey)
    image = grey.mean() + contrast * (image - grey.mean())
    return jnp.clip(brightness * image, 0, 1)


def random_box(key: Array, shape: tuple[int, ...], *, max_area: float) -> Array:
    """Booleans [H, W, 1]: a box with up to `max_area` of the image, which its edges may cut off."""
    row, column, area = jax.random.uniform(key, (3,))
    reach = jnp.sqrt(max_area * area) / 2
    rows, columns = ((jnp.arange(size) + 0.5) / size for size in shape[:2])
    return jnp.outer(jnp.abs(rows - row) < reach, jnp.abs(columns - column) < reach)[..., None]
