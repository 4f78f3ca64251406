"""A bias-free NHWC convolution, padded by half its kernel on both sides, as PyTorch pads."""

from collections.abc import Callable

from jax import Array, lax

Convolve = Callable[[Array, Array, int], Array]  # Of inputs, a kernel and a stride.


def conv(inputs: Array, kernel: Array, stride: int) -> Array:
    """Convolves [B, H, W, C] with a kernel [k, k, C, D] of odd k."""
    return padded_conv(inputs, kernel, (stride, stride), (len(kernel) // 2,) * 2)


def conv_padded_after(inputs: Array, kernel: Array, stride: int) -> Array:
    """As TensorFlow pads: a 3×3 kernel at stride 2 has no zeros before an even side."""
    return lax.conv_general_dilated(
        inputs, kernel, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def padded_conv(
    inputs: Array, kernel: Array, strides: tuple[int, int], padding: tuple[int, ...]
) -> Array:
    """With `padding` zeros before and after, along both axes."""
    before, after = padding
    return lax.conv_general_dilated(
        inputs, kernel, strides, [(before, after)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
