"""The threat model that every attack shares: the ε-box within [0, 1], and what counts as wrong."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wscat_jax.utils.errors import UserError

AnyArray = Array | np.ndarray
LogitsFn = Callable[[Array], Array]
Scalar = float | Array

ROUNDING = 1e-6


def is_traced(*values: object) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def precisely() -> AbstractContextManager[Any]:
    """What is traced inside keeps a TPU from rounding products to bfloat16, which weakens attacks.

    A GPU keeps TF32, on which the reference's convolutions run there too.
    """
    on_gpu = jax.default_backend() == "gpu"
    return jax.default_matmul_precision("tensorfloat32" if on_gpu else "float32")


def check_epsilon(epsilon: Scalar) -> None:
    if not is_traced(epsilon) and not 0 <= epsilon <= 1:
        fix = f" For {epsilon:g} grey levels, write {epsilon:g}/255." if epsilon > 1 else ""
        raise UserError(f"epsilon is {epsilon:g}, but it must lie in [0, 1], as pixels do.{fix}")


def check_images(images: AnyArray) -> None:
    """Refuses images outside [0, 1], wherever their values can be seen."""
    chex.assert_rank(images, 4)
    advice = "Divide 0..255 pixels by 255, and move any normalisation inside the model."
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise UserError(f"Images must be floats in [0, 1], not {images.dtype}. {advice}")
    if not is_traced(images) and images.size:
        values = np.asarray(images)
        low, high = float(values.min()), float(values.max())
        if not -ROUNDING <= low <= high <= 1 + ROUNDING:
            raise UserError(f"Images must lie in [0, 1], but span [{low:g}, {high:g}]. {advice}")


def check_labels(labels: AnyArray, num_images: int, num_classes: int) -> None:
    chex.assert_shape(labels, (num_images,))
    if not is_traced(labels) and not np.isin(labels, np.arange(num_classes)).all():
        raise UserError(
            f"The model has {num_classes} classes: labels must be 0..{num_classes - 1}."
        )


def project(points: Array, images: Array, epsilon: Scalar) -> Array:
    """The nearest points that are within `epsilon` of `images` and inside [0, 1]."""
    return jnp.clip(jnp.clip(points, images - epsilon, images + epsilon), 0, 1)


def sign(gradient: Array) -> Array:
    """Like `jnp.sign`, but NaN gives 0, so that a broken gradient cannot leave the box."""
    return (gradient > 0).astype(gradient.dtype) - (gradient < 0).astype(gradient.dtype)


def uniform_noise(keys: Array, images: Array) -> Array:
    """Noise in [-1, 1]. Each image has its own key, so its neighbours in the batch don't matter."""
    size = math.prod(images.shape[1:])
    noise = jax.vmap(lambda key: jax.random.uniform(key, (size,), images.dtype, -1, 1))(keys)
    return noise.reshape(images.shape)


def logit_of(logits: Array, classes: Array) -> Array:
    return jnp.sum(logits, axis=-1, where=jax.nn.one_hot(classes, logits.shape[-1], dtype=bool))


def margin(logits: Array, labels: Array) -> Array:
    """The largest wrong logit minus the true one: positive where the model errs."""
    logits = logits.astype(jnp.float32)
    is_true = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
    return jnp.max(jnp.where(is_true, -jnp.inf, logits), axis=-1) - logit_of(logits, labels)


def is_correct(logits: AnyArray, labels: AnyArray) -> Any:
    """Whether the label has the largest logit. NaN is never correct."""
    return (logits.argmax(axis=-1) == labels) & (logits == logits).all(axis=-1)
