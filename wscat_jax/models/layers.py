"""The layers that the architectures are written in."""

import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from wscat_jax.models.conv import Convolve

BATCH_NORM_EPSILON = 1e-5  # As in PyTorch.


class Conv(nn.Module):
    """A convolution with float32 weights and no bias, which runs in the type of its input.

    Attributes:
        width: the number of output channels.
        size: the side of the kernel.
        stride: the stride along both sides.
        convolve: the function that computes it, which also decides the padding.
    """

    width: int
    size: int
    stride: int
    convolve: Convolve

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        """Returns the convolution of `inputs` [B, H, W, C]."""
        shape = (self.size, self.size, inputs.shape[-1], self.width)
        kernel = self.param("kernel", _he_normal, shape)
        return self.convolve(inputs, kernel.astype(inputs.dtype), self.stride)


class BatchNorm(nn.Module):
    """Batch norm in float32, folded into one multiply-add per value.

    Folded, it needs two sums over the batch on the way forward and two on the way back. With
    `train`, it stores the batch's own statistics; the training step keeps their running average.
    With an `axis_name`, the batch spans all devices along that axis.
    """

    train: bool
    axis_name: str | None

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        """Returns the normalised `inputs` [B, H, W, C], in their own type."""
        x = inputs.astype(jnp.float32)
        shape = inputs.shape[-1:]
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        if self.train:
            moments = x.mean(axis=(0, 1, 2)), jnp.square(x).mean(axis=(0, 1, 2))
            if self.axis_name is not None:
                moments = lax.pmean(moments, self.axis_name)
            batch_mean, mean_of_squares = moments
            mean.value = batch_mean
            var.value = jnp.maximum(mean_of_squares - batch_mean**2, 0)
        scale = self.param("scale", nn.initializers.ones, shape)
        gain = scale * lax.rsqrt(var.value + BATCH_NORM_EPSILON)
        offset = self.param("bias", nn.initializers.zeros, shape) - mean.value * gain
        return (x * gain + offset).astype(inputs.dtype)


class Layers(NamedTuple):
    """Makes and applies layers inside a compact module, under their PyTorch names.

    Attributes:
        train: whether batch norm uses the batch's statistics.
        axis_name: the device axis to synchronise batch norm over.
        activate: the activation function.
        convolve: the function that computes a convolution.
    """

    train: bool
    axis_name: str | None
    activate: Callable[[Array], Array]
    convolve: Convolve

    def conv(self, name: str, inputs: Array, width: int, size: int = 3, stride: int = 1) -> Array:
        """Applies a new convolution with `width` output channels and a kernel of side `size`."""
        return Conv(width, size, stride, self.convolve, name=name)(inputs)

    def norm(self, name: str, inputs: Array) -> Array:
        """Applies a new batch norm."""
        return BatchNorm(self.train, self.axis_name, name=name)(inputs)


def max_pool(inputs: Array) -> Array:
    """Returns the maximum over each 2×2 pixels, and over fewer at the end of an odd side.

    It reshapes the images, which is quickest on a CPU.
    """
    batch_size, height, width, channels = inputs.shape
    x = jnp.pad(inputs, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), constant_values=-jnp.inf)
    rows, columns = x.shape[1] // 2, x.shape[2] // 2
    return x.reshape(batch_size, rows, 2, columns, 2, channels).max(axis=(2, 4))


def _he_normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Returns a random HWIO kernel with a variance of 2 / fan-out (He et al. 2015)."""
    height, width, _, output_channels = shape
    fan_out = height * width * output_channels
    # A flat draw compiles several times faster than one of four axes.
    return math.sqrt(2 / fan_out) * jax.random.normal(key, (math.prod(shape),)).reshape(shape)
