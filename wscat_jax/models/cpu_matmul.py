"""Computes matrix products in bfloat16, in the one form that XLA's CPU backend speeds up.

That form has a result in float32 and a left factor that is not transposed. Any other is converted
to float32 first, and gains nothing.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array, lax

CPU_INFO = Path("/proc/cpuinfo")


@functools.cache
def has_bfloat16() -> bool:
    """Returns whether the CPU has bfloat16 instructions. It detects them only on x86 Linux."""
    return CPU_INFO.exists() and "avx512_bf16" in CPU_INFO.read_text()


@jax.custom_vjp
def matmul(inputs: Array, kernel: Array) -> Array:
    """Returns float32 `inputs` [N, C] times a bfloat16 `kernel` [C, D], as float32 [N, D].

    The factors are rounded to bfloat16, here and in both gradients.
    """
    return _product("nc,cd->nd", inputs, kernel)


def _product(subscripts: str, left: Array, right: Array) -> Array:
    """Returns the einsum of two arrays that are rounded to bfloat16, summed in float32."""
    left = left.astype(jnp.bfloat16)
    right = right.astype(jnp.bfloat16)
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)


def _transposed(matrix: Array) -> Array:
    """Returns the transpose as a real copy, which the compiler cannot fold into a product.

    The compiler sees only a flat array behind a barrier.
    """
    return lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])


def _forward(inputs: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    """Returns the product, and the rounded inputs and the kernel that `_backward` needs."""
    inputs = inputs.astype(jnp.bfloat16)
    return _product("nc,cd->nd", inputs, kernel), (inputs, kernel)


def _backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    """Returns the product's gradients with respect to its inputs and its kernel."""
    inputs, kernel = saved
    kernel_grad = _product("cn,nd->cd", _transposed(inputs), cotangent)
    return _product("nd,cd->nc", cotangent, kernel), kernel_grad.astype(kernel.dtype)


matmul.defvjp(_forward, _backward)
