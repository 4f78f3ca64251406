"""Convolutions of NHWC images without a bias, padded as PyTorch or as TensorFlow pads them."""

from collections.abc import Callable

from jax import Array, lax

Convolve = Callable[[Array, Array, int], Array]  # Takes the inputs, a kernel and a stride.

LAYOUTS = ("NHWC", "HWIO", "NHWC")  # Of the inputs, the kernel and the outputs.


def conv(inputs: Array, kernel: Array, stride: int) -> Array:
    """Convolves [B, H, W, C] with a kernel [k, k, C, D] of odd k, with k // 2 zeros on all sides.

    That is how PyTorch's networks pad.
    """
    margin = len(kernel) // 2
    return padded_conv(inputs, kernel, (stride, stride), (margin, margin))


def conv_padded_after(inputs: Array, kernel: Array, stride: int) -> Array:
    """Convolves with TensorFlow's "SAME" padding, which puts an odd zero after the last pixel.

    So a 3×3 kernel at stride 2 has no zeros before a side of even length.
    """
    return lax.conv_general_dilated(
        inputs, kernel, (stride, stride), "SAME", dimension_numbers=LAYOUTS
    )


def padded_conv(
    inputs: Array, kernel: Array, strides: tuple[int, int], padding: tuple[int, int]
) -> Array:
    """Convolves with `padding` = (before, after) zeros along both the height and the width."""
    return lax.conv_general_dilated(
        inputs, kernel, strides, [padding, padding], dimension_numbers=LAYOUTS
    )
