"""Traces a model for the attacks: at a fixed precision, and with its weights as arguments.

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

FLOAT32_BYTES = 4
MAX_PROGRAMS = 32  # `jit_once` keeps this many programs.
PRODUCTS = ("conv_general_dilated", "dot_general")
CALLBACKS = ("pure_callback", "numpy_callback")

# The programs of `jit_once` by the digest of their text. The one that was used last comes last.
_programs: collections.OrderedDict[bytes, Any] = collections.OrderedDict()


def is_traced(*values: object) -> bool:
    """Returns whether any of the values is a tracer, as inside `jit` or `grad`."""
    return any(isinstance(value, jax.core.Tracer) for value in values)


def attack_precision() -> AbstractContextManager[Any]:
    """Returns a context that sets the precision of matrix products for an attack.

    It keeps a TPU from rounding products to bfloat16, which weakens attacks. A GPU keeps TF32,
    which the convolutions of the reference implementation use there too.
    """
    on_gpu = jax.default_backend() == "gpu"
    return jax.default_matmul_precision("tensorfloat32" if on_gpu else "float32")


def as_pytree(logits_fn: Callable[..., Array], *inputs: Any) -> Callable[..., Array]:
    """Returns the model as a callable pytree whose leaves are its weights.

    A model that is such a pytree already is returned as it is. Any other is traced, and the result
    then takes only arguments of the shapes of the `inputs`: images and, if it is random, a key.
    """
    if all(isinstance(leaf, Array | np.ndarray) for leaf in jax.tree.leaves(logits_fn)):
        return logits_fn
    # Tracing fixes the precision for good, so it uses that of `search.is_adversarial`.
    with jax.default_matmul_precision("float32"):
        if isinstance(logits_fn, jax.stages.Wrapped):
            traced = logits_fn.trace(*inputs).jaxpr
        else:  # A new function, so that JAX does not reuse a trace with older weights.
            traced = jax.make_jaxpr(lambda *inputs: logits_fn(*inputs))(*inputs)
    single_array = jax.tree.structure(0)
    apply = functools.partial(_apply, traced.jaxpr, single_array)
    return Partial(apply, list(traced.consts))


def callback_backend(logits_fn: LogitsFn, images: Any) -> str | None:
    """Returns the device, "cpu" or "cuda", that runs the model outside JAX, or None if JAX does."""
    if hasattr(logits_fn, "callback_backend"):
        return logits_fn.callback_backend
    primitives = {eqn.primitive.name for eqn in equations(_trace(logits_fn, images))}
    return "cpu" if primitives.intersection(CALLBACKS) else None


def product_bytes(logits_fn: LogitsFn, images: Any) -> int:
    """Returns the bytes of the results of all convolutions and matrix products, in float32."""
    program = _trace(logits_fn, images)
    products = (eqn for eqn in equations(program) if eqn.primitive.name in PRODUCTS)
    results: list[Any] = [eqn.outvars[0].aval for eqn in products]
    return FLOAT32_BYTES * sum(result.size for result in results)


def jit_once(function: Callable[[Array], Any], example: Array) -> Callable[[Array], Any]:
    """Returns `function` under `jit`, and reuses the compilation of an earlier, equal function.

    It is meant for a closure that is made anew for each use, which `jax.jit` would compile each
    time. The closure is traced every time, so that any change is seen.

    Args:
        function: takes one array.
        example: an array like those that the function will be called with.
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
    jitted = _programs.setdefault(digest, jitted)
    _programs.move_to_end(digest)
    if len(_programs) > MAX_PROGRAMS:
        _programs.popitem(last=False)
    return functools.partial(jitted, weights)


def _trace(logits_fn: LogitsFn, images: Any) -> Jaxpr:
    """Returns the model's program for such images. A new lambda keeps JAX from reusing a trace."""
    with jax.default_matmul_precision("float32"):
        return jax.make_jaxpr(lambda images: logits_fn(images))(images).jaxpr


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields every equation of a program, and of the programs that are nested in it.

    The equations in the body of a scan are yielded once for each of its iterations.
    """
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            inner_equations = list(equations(inner))
            for _ in range(eqn.params.get("length", 1)):
                yield from inner_equations


def _apply(jaxpr: Jaxpr, structure: Any, weights: list[Array], *inputs: Array) -> Any:
    """Runs a traced program with these weights, and returns its results in the `structure`."""
    return jax.tree.unflatten(structure, jaxpr_as_fun(ClosedJaxpr(jaxpr, weights))(*inputs))
