"""Augmentation on the device. Each function takes one image and its own key."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def crop_and_flip(key: Array, image: Array, *, padding: int, flip: bool) -> Array:
    """A random crop of the zero-padded image [H, W, C], mirrored half of the time if `flip`."""
    crop_key, flip_key = jax.random.split(key)
    top, left = jax.random.randint(crop_key, (2,), 0, 2 * padding + 1)
    padded = jnp.pad(image, ((padding, padding), (padding, padding), (0, 0)))
    image = lax.dynamic_slice(padded, (top, left, 0), image.shape)
    return jnp.where(jax.random.bernoulli(flip_key), image[:, ::-1], image) if flip else image
