"""A bias-free NHWC convolution, padded by half its kernel on both sides, as PyTorch pads.

Accelerators get XLA's own. On the CPU, XLA is quick only for plain forward convolutions of
feature maps that are not tiny or thin, so there the same sums are arranged to avoid its slow cases.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Convolve = Callable[[Array, Array, int], Array]

NARROW = 16  # Up to so many output channels, XLA has only a slow convolution on the CPU.


def conv(inputs: Array, kernel: Array, stride: int) -> Array:
    """Convolves [B, H, W, C] with a 1×1 or 3×3 kernel [k, k, C, D], at stride 1 or 2."""
    if jax.default_backend() != "cpu":
        return plain_conv(inputs, kernel, stride)
    if len(kernel) == 1:
        return inputs[:, ::stride, ::stride] @ kernel[0, 0]
    if max(inputs.shape[1:3]) <= 2 * stride:
        return _conv_as_matrix(inputs, kernel, stride)
    return _conv_with_forward_gradient(inputs, kernel, stride)


def plain_conv(inputs: Array, kernel: Array, stride: int) -> Array:
    return _convolve(inputs, kernel, (stride, stride), (len(kernel) // 2,) * 2)


def _convolve(inputs: Array, kernel: Array, strides: tuple[int, int], padding: Any) -> Array:
    layouts = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        inputs, kernel, strides, (padding,) * 2, dimension_numbers=layouts
    )


def _widened_conv(inputs: Array, kernel: Array, stride: int) -> Array:
    """With few output channels, neighbouring pixels are computed together as more channels."""
    *_, channels, width = kernel.shape
    if stride > 1 or width > NARROW:
        return plain_conv(inputs, kernel, stride)
    together = math.gcd(inputs.shape[2], 8 if width < NARROW else 4 if channels < NARROW else 2)
    shifts = [((0, 0), (n, together - 1 - n), (0, 0), (0, 0)) for n in range(together)]
    banded = jnp.concatenate([jnp.pad(kernel, shift) for shift in shifts], axis=-1)
    return _convolve(inputs, banded, (1, together), (1, 1)).reshape(*inputs.shape[:3], width)


def _conv_as_matrix(inputs: Array, kernel: Array, stride: int) -> Array:
    """One matrix product. For an output of at most 2×2, it skips the taps that meet padding."""
    size, height, width, _ = inputs.shape
    rows, columns = range(0, height, stride), range(0, width, stride)
    padded = jnp.pad(kernel, ((2, 2), (2, 2), (0, 0), (0, 0)))
    windows = [padded[3 - i :, 3 - j :][:height, :width] for i in rows for j in columns]
    matrix = jnp.concatenate(windows, axis=-1).reshape(np.prod(inputs.shape[1:]), -1)
    return (inputs.reshape(size, -1) @ matrix).reshape(size, len(rows), len(columns), -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _conv_with_forward_gradient(inputs: Array, kernel: Array, stride: int) -> Array:
    """Its input gradient is a plain forward convolution, which stays quick inside loops."""
    return _widened_conv(inputs, kernel, stride)


def _forward(inputs: Array, kernel: Array, stride: int) -> tuple[Array, tuple[Array, Array]]:
    return _widened_conv(inputs, kernel, stride), (inputs, kernel)


def _backward(stride: int, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    inputs, kernel = saved
    (by_kernel,) = jax.linear_transpose(lambda k: plain_conv(inputs, k, stride), kernel)(cotangent)
    if stride == 1:
        return _widened_conv(cotangent, kernel[::-1, ::-1].swapaxes(2, 3), 1), by_kernel
    # Each of the four phases of a stride of 2 is a 2×2 convolution of the cotangent. They are
    # computed as channels and interleaved, which saves convolving over inserted zeros.
    size, height, width, channels = cotangent.shape
    taps = jnp.pad(kernel, ((1, 0), (1, 0), (0, 0), (0, 0))).reshape(2, 2, 2, 2, -1, channels)
    taps = taps[::-1, :, ::-1].transpose(0, 2, 5, 1, 3, 4).reshape(2, 2, channels, -1)
    phases = _convolve(cotangent, taps, (1, 1), (0, 1)).reshape(size, height, width, 2, -1)
    by_inputs = phases.swapaxes(2, 3).reshape(size, 2 * height, 2 * width, -1)
    return by_inputs[:, : inputs.shape[1], : inputs.shape[2]], by_kernel


_conv_with_forward_gradient.defvjp(_forward, _backward)
