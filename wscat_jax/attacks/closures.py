"""Finds the weights that a plain function closes over.

`jax.jit` bakes such arrays into the compiled program, which makes it large and slow to compile.
Tracing the function gives a jaxpr and, beside it, those arrays as its constants. Here the two are
joined again as a pytree, whose leaves reach a compiled program as arguments.
"""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.tree_util import Partial

from wscat_jax.attacks.threat import LogitsFn


def as_pytree(logits_fn: LogitsFn, shape: tuple[int, ...]) -> LogitsFn:
    """The model with its weights as leaves. If it had to be traced, it takes only `shape`."""
    if all(isinstance(leaf, Array | np.ndarray) for leaf in jax.tree.leaves(logits_fn)):
        return logits_fn
    is_jitted = isinstance(logits_fn, jax.stages.Wrapped)
    jitted: Any = logits_fn if is_jitted else jax.jit(lambda images: logits_fn(images))
    traced = jitted.trace(jax.ShapeDtypeStruct(shape, np.float32)).jaxpr

    def apply(weights: list[Array], images: Array) -> Array:
        return jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, weights))(images)[0]

    return Partial(apply, list(traced.consts))
