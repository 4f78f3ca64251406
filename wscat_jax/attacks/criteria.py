"""When a model counts as right, and by how much."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from wscat_jax.utils.labels import widened

MASK_GAP = 100

Loss = Callable[[Array, Array], Array]  # From logits and labels to one value per image.


def logit_of(logits: Array, classes: Array) -> Array:
    """Returns each image's logit of its class."""
    is_class = jax.nn.one_hot(widened(classes), logits.shape[-1], dtype=bool)
    return jnp.sum(logits, axis=-1, where=is_class)


def unmasked(logits: Array) -> Array:
    """In float32, with a finite logit far below the others for each that -inf has masked."""
    is_masked, logits = jnp.isneginf(logits), logits.astype(jnp.float32)
    lowest = jnp.min(logits, axis=-1, keepdims=True, where=~is_masked, initial=jnp.inf)
    return jnp.where(is_masked, jax.lax.stop_gradient(lowest) - MASK_GAP, logits)


def margin(logits: Array, labels: Array) -> Array:
    """The largest wrong logit minus the true one: positive where the model errs."""
    logits = logits.astype(jnp.float32)
    is_true = jax.nn.one_hot(widened(labels), logits.shape[-1], dtype=bool)
    return jnp.max(jnp.where(is_true, -jnp.inf, logits), axis=-1) - logit_of(logits, labels)


def is_correct(logits: Any, labels: Any) -> Any:
    """Whether the label has the largest logit. NaN is never correct."""
    return (logits.argmax(axis=-1) == labels) & (logits == logits).all(axis=-1)
