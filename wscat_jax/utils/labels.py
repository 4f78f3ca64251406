"""Prepares labels for the losses, objectives and attacks: class numbers, or probabilities."""

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def widened(labels: ArrayLike) -> Array:
    """Returns the labels in JAX's default int or float type, which holds -1 and every class.

    JAX compares and one-hot encodes in the labels' own type, where uint8 takes class 256 for 0.
    """
    labels = jnp.asarray(labels)
    return labels.astype(float if jnp.issubdtype(labels.dtype, jnp.floating) else int)


def check_probabilities(labels: ArrayLike) -> None:
    """Raises an `AssertionError` unless the labels' last axis has at least two classes.

    This catches a column of class numbers [B, 1], which has as many axes as probabilities have.
    """
    advice = (
        f"Labels of shape {jnp.shape(labels)} are neither class numbers [..., B] nor probabilities "
        "[..., B, K] of at least two classes. For a column of class numbers, give labels[..., 0]."
    )
    chex.assert_axis_dimension_gt(labels, -1, 1, custom_message=advice)
