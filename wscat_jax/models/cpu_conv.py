"""Computes `conv.conv` with its sums rearranged for XLA's CPU backend. Only the speed differs.

That backend is quick at matrix products, and at forward convolutions with many output channels.
Each function here turns one slow case into one of those two. `conv` is the only way in, and a test
holds its values and gradients to the plain convolution's.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from wscat_jax.models import conv as plain

FEW_OUTPUT_CHANNELS = 16  # Up to this many, the backend has only a slow convolution.
FEW_INPUT_CHANNELS = 64  # Up to this many, the backend's gradient of the kernel is slow.
CACHED_PIXELS = 1024  # This many pixels of a layer with few input channels fit into a core's cache.


def conv(inputs: Array, kernel: Array, stride: int) -> Array:
    """Returns the same convolution as `conv.conv`, computed in the way that is fastest on a CPU.

    A 3×3 kernel has a custom reverse-mode gradient here, so `jax.jvp` cannot differentiate it.
    """
    kernel_size = len(kernel)
    if kernel_size == 1:
        return inputs[:, ::stride, ::stride] @ kernel[0, 0]
    if kernel_size != 3 or stride > 2:
        return plain.conv(inputs, kernel, stride)
    if max(inputs.shape[1:3]) <= 2 * stride:
        return _conv_as_matmul(inputs, kernel, stride)
    return _conv_with_fast_gradient(inputs, kernel, stride)


def _conv_as_matmul(inputs: Array, kernel: Array, stride: int) -> Array:
    """Computes a 3×3 convolution with an output of at most 2×2 pixels as one matrix product.

    At that size, most taps would meet only padding. An output pixel is the whole input times the
    kernel, shifted to that pixel and cut to the input's size. Those windows side by side are one
    matrix.
    """
    batch_size, height, width, _ = inputs.shape
    rows = range(0, height, stride)
    columns = range(0, width, stride)
    padded = jnp.pad(kernel, ((2, 2), (2, 2), (0, 0), (0, 0)))
    centre = 3  # The index of the middle tap in `padded`.
    windows = []
    for row in rows:
        for column in columns:
            windows.append(padded[centre - row :, centre - column :][:height, :width])
    matrix = jnp.concatenate(windows, axis=-1).reshape(math.prod(inputs.shape[1:]), -1)
    outputs = inputs.reshape(batch_size, -1) @ matrix
    return outputs.reshape(batch_size, len(rows), len(columns), -1)


def _widened_conv(inputs: Array, kernel: Array, stride: int) -> Array:
    """Computes a 3×3 convolution, and speeds up one of few output channels by widening it.

    Then n neighbouring pixels of a row are computed as one pixel with n times the channels. The
    kernel becomes n copies of itself, each shifted one pixel further, and moves n pixels at a time.
    In NHWC, the result needs only a reshape.
    """
    *_, input_channels, output_channels = kernel.shape
    if stride > 1 or output_channels > FEW_OUTPUT_CHANNELS:
        return plain.conv(inputs, kernel, stride)
    if output_channels < FEW_OUTPUT_CHANNELS:
        max_copies = 8
    elif input_channels < FEW_OUTPUT_CHANNELS:
        max_copies = 4
    else:
        max_copies = 2
    num_copies = math.gcd(inputs.shape[2], max_copies)  # The copies must divide a row.
    copies = [
        jnp.pad(kernel, ((0, 0), (shift, num_copies - 1 - shift), (0, 0), (0, 0)))
        for shift in range(num_copies)
    ]
    wide_kernel = jnp.concatenate(copies, axis=-1)
    outputs = plain.padded_conv(inputs, wide_kernel, strides=(1, num_copies), padding=(1, 1))
    return outputs.reshape(*inputs.shape[:3], output_channels)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _conv_with_fast_gradient(inputs: Array, kernel: Array, stride: int) -> Array:
    """Computes a 3×3 convolution whose input gradient is itself a forward convolution.

    Inside the attack's loop, XLA's own input gradient is three times slower. The one here convolves
    the cotangent with the kernel, turned half round and with its two channel axes swapped.
    """
    return _widened_conv(inputs, kernel, stride)


def _forward(inputs: Array, kernel: Array, stride: int) -> tuple[Array, tuple[Array, Array]]:
    """Returns the convolution, and the inputs and kernel that `_backward` needs."""
    return _widened_conv(inputs, kernel, stride), (inputs, kernel)


def _backward(stride: int, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    """Returns the convolution's gradients with respect to its inputs and its kernel."""
    inputs, kernel = saved
    _, height, width, input_channels = inputs.shape
    if stride == 1 and input_channels <= FEW_INPUT_CHANNELS:
        kernel_grad = _kernel_gradient(inputs, cotangent)
    else:
        transposed = jax.linear_transpose(lambda k: plain.conv(inputs, k, stride), kernel)
        (kernel_grad,) = transposed(cotangent)
    if stride == 1:
        input_grad = _widened_conv(cotangent, kernel[::-1, ::-1].swapaxes(2, 3), stride=1)
    else:
        input_grad = _input_gradient_at_stride_2(cotangent, kernel)[:, :height, :width]
    return input_grad, kernel_grad


def _kernel_gradient(inputs: Array, cotangent: Array) -> Array:
    """Returns the gradient of a 3×3 kernel at stride 1, by one matrix product for every few images.

    The inputs shifted by each of three columns, times the cotangent shifted by each of three rows,
    give all nine taps at once.
    """
    batch_size, height, width, channels = inputs.shape
    max_chunk_size = max(1, CACHED_PIXELS // (height * width))
    chunk_size = max(size for size in range(1, max_chunk_size + 1) if batch_size % size == 0)
    chunk_pixels = chunk_size * height * width

    def add_chunk(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        chunk_inputs, chunk_cotangent = chunk
        wider = jnp.pad(chunk_inputs, ((0, 0), (0, 0), (1, 1), (0, 0)))
        taller = jnp.pad(chunk_cotangent, ((0, 0), (1, 1), (0, 0), (0, 0)))
        by_column = jnp.stack([wider[:, :, j : j + width] for j in (0, 1, 2)], axis=3)
        by_row = jnp.stack([taller[:, i : i + height] for i in (2, 1, 0)], axis=3)
        product = jnp.einsum(
            "pi,po->io",
            by_column.reshape(chunk_pixels, -1),
            by_row.reshape(chunk_pixels, -1),
            preferred_element_type=jnp.float32,
        )
        return total + product, None

    chunks = (
        inputs.reshape(-1, chunk_size, *inputs.shape[1:]),
        cotangent.reshape(-1, chunk_size, *cotangent.shape[1:]),
    )
    total, _ = lax.scan(add_chunk, jnp.zeros((3 * channels, 3 * cotangent.shape[-1])), chunks)
    # From the axes (column, input channel, row, output channel) to the kernel's HWIO.
    return total.reshape(3, channels, 3, -1).transpose(2, 0, 1, 3).astype(inputs.dtype)


def _input_gradient_at_stride_2(cotangent: Array, kernel: Array) -> Array:
    """Returns the input gradient of a 3×3 convolution at stride 2, at twice the cotangent's size.

    It does not convolve over inserted zeros. An input pixel meets at most 2×2 of the taps, and
    which ones depends only on whether its row and its column are even. So the four cases are one
    2×2 convolution with four times the channels, whose results are then interleaved.
    """
    batch_size, height, width, channels = cotangent.shape
    # Axes: the tap's row and that row's parity, the same for columns, inputs, outputs.
    taps = jnp.pad(kernel, ((1, 0), (1, 0), (0, 0), (0, 0))).reshape(2, 2, 2, 2, -1, channels)
    taps = taps[::-1, :, ::-1].transpose(0, 2, 5, 1, 3, 4).reshape(2, 2, channels, -1)
    cases = plain.padded_conv(cotangent, taps, strides=(1, 1), padding=(0, 1))
    cases = cases.reshape(batch_size, height, width, 2, -1)
    return cases.swapaxes(2, 3).reshape(batch_size, 2 * height, 2 * width, -1)


_conv_with_fast_gradient.defvjp(_forward, _backward)
