"""Calls a NumPy function from a JAX program, in a way that cannot deadlock.

`jax.pure_callback` turns its arguments into JAX arrays, and XLA's thread pool copies the large
ones. The callback waits for that copy while it holds a thread of the same pool. With one core, or
with as many callbacks as cores, no thread is left to make it. This primitive hands over XLA's own
buffers, as NumPy arrays that are valid only during the call.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

Function = Callable[..., np.ndarray]

numpy_callback_p = Primitive("numpy_callback")


def numpy_callback(function: Function, shape: tuple[int, ...], *arrays: Array) -> Array:
    """Returns `function(*arrays)`, which is computed by NumPy even inside a compiled program.

    The function must be pure, and must return a float32 array of the given `shape`.
    """
    bind = functools.partial(numpy_callback_p.bind, function=function, shape=shape)
    return jax.custom_batching.sequential_vmap(bind)(*arrays)


@numpy_callback_p.def_impl
def _impl(*arrays: Array, function: Function, shape: tuple[int, ...]) -> Array:
    """Calls the function directly, which is how the primitive runs outside `jit`."""
    return jnp.asarray(function(*map(np.asarray, arrays)))


@numpy_callback_p.def_abstract_eval
def _abstract_eval(*_: Any, function: Function, shape: tuple[int, ...]) -> Any:
    """Returns the shape and type of the primitive's result, for tracing."""
    return jax.core.ShapedArray(shape, np.float32)


def _lowering(context: Any, *operands: Any, function: Function, shape: tuple[int, ...]) -> Any:
    """Emits the call of the Python function into a program that is being compiled."""
    results, _, _ = mlir.emit_python_callback(
        context,
        lambda *arrays: (function(*arrays),),
        None,
        operands,
        context.avals_in,
        context.avals_out,
        has_side_effect=False,
        returns_token=False,
    )
    return results


mlir.register_lowering(numpy_callback_p, _lowering, cacheable=False)
