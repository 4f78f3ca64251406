"""How the attacks trace a model: at which precision, and with its weights as arguments.

`jax.jit` bakes the arrays that a function closes over into the compiled program, which makes it
large and slow to compile. Tracing the function gives a jaxpr and, beside it, those arrays. Here the
two are joined again as a pytree, whose leaves reach a compiled program as arguments.
"""

import collections
import functools
import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params
from jax.tree_util import Partial

AnyArray = Array | np.ndarray
LogitsFn = Callable[[Array], Array]

MAX_PROGRAMS = 32
PRODUCTS = ("conv_general_dilated", "dot_general")

_programs: collections.OrderedDict[bytes, Any] = collections.OrderedDict()


def is_traced(*values: object) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def attack_precision() -> AbstractContextManager[Any]:
    """Keeps a TPU from rounding products to bfloat16, which weakens attacks.

    A GPU keeps TF32, on which the reference's convolutions run there too.
    """
    on_gpu = jax.default_backend() == "gpu"
    return jax.default_matmul_precision("tensorfloat32" if on_gpu else "float32")


def as_pytree(logits_fn: LogitsFn, images: Any) -> LogitsFn:
    """The model with its weights as leaves. If traced, it takes only the shape of `images`."""
    if all(isinstance(leaf, Array | np.ndarray) for leaf in jax.tree.leaves(logits_fn)):
        return logits_fn
    # Tracing fixes the precision for good, so it takes that of the final check.
    with jax.default_matmul_precision("float32"):
        if isinstance(logits_fn, jax.stages.Wrapped):
            traced = logits_fn.trace(images).jaxpr
        else:  # A new function, so that JAX does not reuse a trace with older weights.
            traced = jax.make_jaxpr(lambda images: logits_fn(images))(images)
    return Partial(
        functools.partial(_apply, traced.jaxpr, jax.tree.structure(0)), list(traced.consts)
    )


def callback_backend(logits_fn: LogitsFn, images: Any) -> str | None:
    """The kind of device that runs the model outside JAX, or None if JAX runs all of it."""
    if hasattr(logits_fn, "callback_backend"):
        return logits_fn.callback_backend
    primitives = {eqn.primitive.name for eqn in equations(_trace(logits_fn, images))}
    return "cpu" if primitives & {"pure_callback", "numpy_callback"} else None


def product_bytes(logits_fn: LogitsFn, images: Any) -> int:
    """The size of all results of the model's convolutions and matrix products, in float32."""
    program = _trace(logits_fn, images)
    products = (eqn for eqn in equations(program) if eqn.primitive.name in PRODUCTS)
    results: list[Any] = [eqn.outvars[0].aval for eqn in products]
    return 4 * sum(result.size for result in results)


def jit_once(function: Callable[[Array], Any], example: Array) -> Callable[[Array], Any]:
    """`jax.jit` for a closure that is made anew for each use, and that takes arrays like `example`.

    It is traced every time, so that it sees any change, but the same program is compiled only once.
    """
    if is_traced(example):
        return jax.jit(function)
    traced, result = jax.make_jaxpr(function, return_shape=True)(example)
    if traced.effects or is_traced(*traced.consts):
        return jax.jit(function)
    structure = jax.tree.structure(result)
    jitted = jax.jit(functools.partial(_apply, traced.jaxpr, structure), keep_unused=True)
    weights = list(traced.consts)
    text = jitted.lower(weights, example).as_text()
    if "callback" in text:  # The text does not say which Python function it calls.
        return functools.partial(jitted, weights)
    digest = hashlib.sha256(f"{structure}{text}".encode()).digest()
    _programs[digest] = jitted = _programs.pop(digest, jitted)
    if len(_programs) > MAX_PROGRAMS:
        _programs.popitem(last=False)
    return functools.partial(jitted, weights)


def _trace(logits_fn: LogitsFn, images: Any) -> Jaxpr:
    with jax.default_matmul_precision("float32"):
        return jax.make_jaxpr(lambda images: logits_fn(images))(images).jaxpr


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields a program's equations, those of nested ones, and a scan's as often as it runs."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from [*equations(inner)] * eqn.params.get("length", 1)


def _apply(jaxpr: Jaxpr, structure: Any, weights: list[Array], images: Array) -> Any:
    return jax.tree.unflatten(structure, jaxpr_as_fun(ClosedJaxpr(jaxpr, weights))(images))
