"""Rewrites a classifier in the few operations that the converter to ONNX understands."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

from wscat_jax.models import Classifier
from wscat_jax.models.custom_model import CustomNetwork

# For each pooling primitive, its neutral value and the function that combines two values.
POOLS = {
    "reduce_window_sum": (0.0, lax.add),
    "reduce_window_max": (-jnp.inf, lax.max),
    "reduce_window_min": (jnp.inf, lax.min),
}


def portable(classifier: Classifier) -> Callable[[Array], Array]:
    """Returns the classifier as a function from images to logits that jax2onnx can convert.

    The function takes a batch of any size.
    """
    if not isinstance(classifier.network, CustomNetwork):
        plain = dataclasses.replace(classifier, network=classifier.network.clone(portable=True))
        return lambda images: plain(images)

    # The converter swaps Flax's functions for its own, which take fewer arguments, and gives the
    # batch a size that `len` cannot return. So a user's code is traced first, on a single image.
    def image_logits(image: Array) -> Array:
        return classifier(image[None])[0]

    one_image = jax.ShapeDtypeStruct(classifier.image_shape, jnp.float32)
    program = _without_pools(jax.make_jaxpr(image_logits)(one_image))

    def batch_logits(images: Array) -> Array:
        (logits,) = lax.map(jaxpr_as_fun(program), images)
        return logits

    return batch_logits


def _without_pools(part: Any) -> Any:
    """Returns a jaxpr, or any part of one, with each pooling replaced by `_pool_by_slices`.

    The converter mistakes the axes of JAX's own pooling primitives.
    """
    match part:
        case ClosedJaxpr():
            return part.replace(jaxpr=_without_pools(part.jaxpr))
        case Jaxpr():
            return part.replace(eqns=[_without_pools(equation) for equation in part.eqns])
        case JaxprEqn() if part.primitive.name in POOLS:
            neutral, combine = POOLS[part.primitive.name]
            # Under `jit`, the replacement is a single equation too.
            pool = jax.jit(functools.partial(_pool_by_slices, neutral, combine, part.params))
            (call,) = jax.make_jaxpr(pool)(part.invars[0].aval).eqns
            return part.replace(primitive=call.primitive, params=call.params)
        case JaxprEqn():  # Its parameters may hold further jaxprs.
            params = {name: _without_pools(value) for name, value in part.params.items()}
            return part.replace(params=params)
        case (ClosedJaxpr(), *_):  # The branches of a condition.
            return tuple(_without_pools(branch) for branch in part)
    return part


def _pool_by_slices(
    neutral: float, combine: Callable[[Array, Array], Array], params: dict[str, Any], inputs: Array
) -> Array:
    """Pools the `inputs` by combining one strided slice for each position in the window.

    Args:
        neutral: the value to pad with.
        combine: combines two arrays elementwise, as `lax.max` does.
        params: the parameters of the `reduce_window` equation that this replaces.
        inputs: the array to pool.
    """
    window = params["window_dimensions"]
    padding = [(before, after, 0) for before, after in params["padding"]]
    padded = lax.pad(inputs, jnp.array(neutral, inputs.dtype), padding)
    spans = [size - side + 1 for size, side in zip(padded.shape, window, strict=True)]

    slices = []
    for offsets in itertools.product(*(range(side) for side in window)):
        limits = [offset + span for offset, span in zip(offsets, spans, strict=True)]
        slices.append(lax.slice(padded, offsets, limits, params["window_strides"]))
    return functools.reduce(combine, slices)
