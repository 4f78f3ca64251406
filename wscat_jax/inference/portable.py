"""A classifier in the few operations that converters understand, for any size of batch."""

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

POOLS = {  # Each primitive's neutral value, and how it combines two values.
    "reduce_window_sum": (0.0, lax.add),
    "reduce_window_max": (-jnp.inf, lax.max),
    "reduce_window_min": (jnp.inf, lax.min),
}


def portable(classifier: Classifier) -> Callable[[Array], Array]:
    if not isinstance(classifier.network, CustomNetwork):
        stock = dataclasses.replace(classifier, network=classifier.network.clone(portable=True))
        return lambda images: stock(images)
    # The converter swaps Flax's functions for its own, which take fewer arguments, and gives the
    # batch a size that `len` cannot return. So a user's code is traced first, on a single image.
    image = jax.ShapeDtypeStruct(classifier.image_shape, jnp.float32)
    traced = _without_pools(jax.make_jaxpr(lambda image: classifier(image[None])[0])(image))
    return lambda images: lax.map(jaxpr_as_fun(traced), images)[0]


def _without_pools(part: Any) -> Any:
    """A program or any part of it, with slices for its pools, whose axes the converter mistakes."""
    match part:
        case ClosedJaxpr():
            return part.replace(jaxpr=_without_pools(part.jaxpr))
        case Jaxpr():
            return part.replace(eqns=list(map(_without_pools, part.eqns)))
        case JaxprEqn() if part.primitive.name in POOLS:
            pool = jax.jit(functools.partial(_pool, *POOLS[part.primitive.name], part.params))
            (call,) = jax.make_jaxpr(pool)(part.invars[0].aval).eqns
            return part.replace(primitive=call.primitive, params=call.params)
        case JaxprEqn():
            return part.replace(params={k: _without_pools(v) for k, v in part.params.items()})
        case (ClosedJaxpr(), *_):  # The branches of a condition.
            return tuple(map(_without_pools, part))
    return part


def _pool(
    neutral: float, combine: Callable[[Array, Array], Array], params: dict[str, Any], inputs: Array
) -> Array:
    window, strides = params["window_dimensions"], params["window_strides"]
    padding = [(before, after, 0) for before, after in params["padding"]]
    padded = lax.pad(inputs, jnp.array(neutral, inputs.dtype), padding)
    spans = [size - side + 1 for size, side in zip(padded.shape, window, strict=True)]
    taps = (
        lax.slice(padded, start, [a + b for a, b in zip(start, spans, strict=True)], strides)
        for start in itertools.product(*map(range, window))
    )
    return functools.reduce(combine, taps)
