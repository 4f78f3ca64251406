"""A classifier in the few operations that converters understand, for any size of batch."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from wscat_jax.models import Classifier
from wscat_jax.models.custom_model import CustomNetwork


def portable(classifier: Classifier) -> Callable[[Array], Array]:
    if not isinstance(classifier.network, CustomNetwork):
        stock = dataclasses.replace(classifier, network=classifier.network.clone(portable=True))
        return lambda images: stock(images)
    # The converter swaps Flax's functions for its own, which take fewer arguments, and gives the
    # batch a size that `len` cannot return. So a user's code is traced first, on a single image.
    image = jax.ShapeDtypeStruct(classifier.image_shape, jnp.float32)
    with mock.patch.object(lax, "reduce_window", _pool_by_slices):
        traced = jax.make_jaxpr(lambda image: classifier(image[None])[0])(image)
    return lambda images: lax.map(jaxpr_as_fun(traced), images)[0]


def _pool_by_slices(
    inputs: Array,
    neutral: float,
    combine: Callable[[Array, Array], Array],
    window: Sequence[int],
    strides: Sequence[int],
    padding: Any,
) -> Array:
    """`lax.reduce_window` as Flax's pools call it. Converted as it is, it pools the wrong axes."""
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(inputs.shape, window, strides, padding)
    padded = lax.pad(inputs, jnp.array(neutral, inputs.dtype), [(a, b, 0) for a, b in padding])
    spans = [size - side + 1 for size, side in zip(padded.shape, window, strict=True)]
    taps = (
        lax.slice(padded, start, [a + b for a, b in zip(start, spans, strict=True)], strides)
        for start in itertools.product(*map(range, window))
    )
    return functools.reduce(combine, taps)
