"""`conv.conv`, with its sums rearranged for XLA's CPU backend. Only the speed differs.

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

NARROW = 16  # Up to so many output channels, the backend has only a slow convolution.
THIN = 64  # Up to so many input channels, its gradient of the kernel is slow.
CACHED_PIXELS = 1024  # So many pixels of such a layer fit into a core's cache.


def conv(inputs: Array, kernel: Array, stride: int) -> Array:
    """`conv.conv`. A 3×3 kernel has a gradient of its own here, which `jax.jvp` cannot use."""
    if len(kernel) == 1:
        return inputs[:, ::stride, ::stride] @ kernel[0, 0]
    if len(kernel) != 3 or stride > 2:
        return plain.conv(inputs, kernel, stride)
    if max(inputs.shape[1:3]) <= 2 * stride:
        return _as_matrix(inputs, kernel, stride)
    return _with_forward_gradient(inputs, kernel, stride)


def _as_matrix(inputs: Array, kernel: Array, stride: int) -> Array:
    """For an output of at most 2×2, where most taps would meet only padding.

    An output pixel is the whole input times the kernel, shifted to that pixel and cut to the
    input's size. Those windows side by side are one matrix.
    """
    size, height, width, _ = inputs.shape
    rows, columns = range(0, height, stride), range(0, width, stride)
    padded = jnp.pad(kernel, ((2, 2), (2, 2), (0, 0), (0, 0)))
    windows = [padded[3 - i :, 3 - j :][:height, :width] for i in rows for j in columns]
    matrix = jnp.concatenate(windows, axis=-1).reshape(math.prod(inputs.shape[1:]), -1)
    return (inputs.reshape(size, -1) @ matrix).reshape(size, len(rows), len(columns), -1)


def _widened(inputs: Array, kernel: Array, stride: int) -> Array:
    """For few output channels: computes n neighbouring pixels of a row as n times the channels.

    The kernel becomes n copies of itself, each shifted one pixel further, and moves n pixels at a
    time. In NHWC, the result then needs only a reshape.
    """
    *_, channels, width = kernel.shape
    if stride > 1 or width > NARROW:
        return plain.conv(inputs, kernel, stride)
    group_size = math.gcd(inputs.shape[2], 8 if width < NARROW else 4 if channels < NARROW else 2)
    shifts = [((0, 0), (n, group_size - 1 - n), (0, 0), (0, 0)) for n in range(group_size)]
    copies = jnp.concatenate([jnp.pad(kernel, shift) for shift in shifts], axis=-1)
    wide = plain.padded_conv(inputs, copies, (1, group_size), (1, 1))
    return wide.reshape(*inputs.shape[:3], width)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _with_forward_gradient(inputs: Array, kernel: Array, stride: int) -> Array:
    """For the attack's loop, inside which XLA's own input gradient is three times slower.

    That gradient is itself a forward convolution: of the cotangent, by the kernel turned half
    round and with its two channel axes swapped.
    """
    return _widened(inputs, kernel, stride)


def _forward(inputs: Array, kernel: Array, stride: int) -> tuple[Array, tuple[Array, Array]]:
    return _widened(inputs, kernel, stride), (inputs, kernel)


def _backward(stride: int, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    inputs, kernel = saved
    if stride == 1 and inputs.shape[-1] <= THIN:
        kernel_grad = _kernel_gradient(inputs, cotangent)
    else:
        transposed = jax.linear_transpose(lambda k: plain.conv(inputs, k, stride), kernel)
        (kernel_grad,) = transposed(cotangent)
    if stride == 1:
        return _widened(cotangent, kernel[::-1, ::-1].swapaxes(2, 3), 1), kernel_grad
    return _undo_stride(cotangent, kernel)[:, : inputs.shape[1], : inputs.shape[2]], kernel_grad


def _kernel_gradient(inputs: Array, cotangent: Array) -> Array:
    """The gradient of a 3×3 kernel at stride 1, as one matrix product for every few images.

    The inputs shifted by each of three columns, times the cotangent shifted by each of three rows,
    give all nine taps at once.
    """
    size, height, width, channels = inputs.shape
    limit = max(1, CACHED_PIXELS // (height * width))
    group_size = max(n for n in range(1, limit + 1) if size % n == 0)

    def add(total: Array, chunk: list[Array]) -> tuple[Array, None]:
        wider = jnp.pad(chunk[0], ((0, 0), (0, 0), (1, 1), (0, 0)))
        taller = jnp.pad(chunk[1], ((0, 0), (1, 1), (0, 0), (0, 0)))
        columns = jnp.stack([wider[:, :, j : j + width] for j in (0, 1, 2)], axis=3)
        rows = jnp.stack([taller[:, i : i + height] for i in (2, 1, 0)], axis=3)
        flat = (array.reshape(group_size * height * width, -1) for array in (columns, rows))
        return total + jnp.einsum("pi,po->io", *flat, preferred_element_type=jnp.float32), None

    chunks = [array.reshape(-1, group_size, *array.shape[1:]) for array in (inputs, cotangent)]
    total, _ = lax.scan(add, jnp.zeros((3 * channels, 3 * cotangent.shape[-1])), chunks)
    return total.reshape(3, channels, 3, -1).transpose(2, 0, 1, 3).astype(inputs.dtype)


def _undo_stride(cotangent: Array, kernel: Array) -> Array:
    """The input gradient at stride 2, without convolving over inserted zeros.

    An input pixel meets at most 2×2 of the taps, and which ones depends only on whether its row
    and its column are even. So the four cases are one 2×2 convolution with four times the
    channels, whose results are then interleaved.
    """
    size, height, width, channels = cotangent.shape
    # Axes: the tap's row and that row's parity, the same for columns, inputs, outputs.
    taps = jnp.pad(kernel, ((1, 0), (1, 0), (0, 0), (0, 0))).reshape(2, 2, 2, 2, -1, channels)
    taps = taps[::-1, :, ::-1].transpose(0, 2, 5, 1, 3, 4).reshape(2, 2, channels, -1)
    cases = plain.padded_conv(cotangent, taps, (1, 1), (0, 1)).reshape(size, height, width, 2, -1)
    return cases.swapaxes(2, 3).reshape(size, 2 * height, 2 * width, -1)


_with_forward_gradient.defvjp(_forward, _backward)
