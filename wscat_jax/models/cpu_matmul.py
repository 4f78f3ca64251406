"""Matrix products in bfloat16, in the one form that XLA's CPU backend computes faster for it.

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
    """Whether the processor has instructions for it. Only Linux on x86 is asked."""
    return CPU_INFO.exists() and "avx512_bf16" in CPU_INFO.read_text()


@jax.custom_vjp
def matmul(inputs: Array, kernel: Array) -> Array:
    """float32 `inputs` [N, C] times a bfloat16 `kernel` [C, D], as float32."""
    return _product("nc,cd->nd", inputs, kernel)


def _product(subscripts: str, left: Array, right: Array) -> Array:
    left, right = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)


def _transposed(matrix: Array) -> Array:
    """A copy, which the compiler cannot fold into a product, since it sees only a flat array."""
    return lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])


def _forward(inputs: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    inputs = inputs.astype(jnp.bfloat16)
    return _product("nc,cd->nd", inputs, kernel), (inputs, kernel)


def _backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    inputs, kernel = saved
    kernel_grad = _product("cn,nd->cd", _transposed(inputs), cotangent)
    return _product("nd,cd->nc", cotangent, kernel), kernel_grad.astype(kernel.dtype)


matmul.defvjp(_forward, _backward)
