"""Says whether a model's answer is correct, and by what margin."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from wscat_jax.utils.labels import widened

MASK_GAP = 100  # A masked logit is put so far below the lowest real one.

Loss = Callable[[Array, Array], Array]  # From logits and labels to one value per image.


def logit_of(logits: Array, classes: Array) -> Array:
    """Returns each image's logit for the class that `classes` [B] names."""
    is_class = jax.nn.one_hot(widened(classes), logits.shape[-1], dtype=bool)
    return jnp.sum(logits, axis=-1, where=is_class)


def unmasked(logits: Array) -> Array:
    """Returns the logits in float32, with each -inf replaced by a value far below the others."""
    is_masked = jnp.isneginf(logits)
    logits = logits.astype(jnp.float32)
    lowest = jnp.min(logits, axis=-1, keepdims=True, where=~is_masked, initial=jnp.inf)
    return jnp.where(is_masked, jax.lax.stop_gradient(lowest) - MASK_GAP, logits)


def margin(logits: Array, labels: Array) -> Array:
    """Returns the largest wrong logit minus the true one. It is positive where the model errs."""
    logits = logits.astype(jnp.float32)
    is_true = jax.nn.one_hot(widened(labels), logits.shape[-1], dtype=bool)
    return jnp.max(jnp.where(is_true, -jnp.inf, logits), axis=-1) - logit_of(logits, labels)


def is_correct(logits: Any, labels: Any) -> Any:
    """Returns whether each image's label has the largest logit. Any NaN makes the answer wrong."""
    has_no_nan = (logits == logits).all(axis=-1)  # This works for NumPy and JAX arrays alike.
    return (logits.argmax(axis=-1) == labels) & has_no_nan
