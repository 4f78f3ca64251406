"""The layers that the architectures are written in."""

import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from wscat_jax.models.conv import Convolve


class Conv(nn.Module):
    """A convolution with float32 weights, which runs in the type of its input."""

    width: int
    size: int
    stride: int
    convolve: Convolve

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        shape = (self.size, self.size, inputs.shape[-1], self.width)
        kernel = self.param("kernel", _he_normal, shape)
        return self.convolve(inputs, kernel.astype(inputs.dtype), self.stride)


class BatchNorm(nn.Module):
    """Batch norm in float32, folded into one multiply-add per value.

    Folded, it needs two sums over the batch on the way forward and two on the way back. With
    `train`, it stores the batch's own statistics; the training step keeps their running average.
    """

    train: bool
    axis_name: str | None

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        x, shape = inputs.astype(jnp.float32), inputs.shape[-1:]
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        if self.train:
            moments = x.mean(axis=(0, 1, 2)), jnp.square(x).mean(axis=(0, 1, 2))
            if self.axis_name is not None:
                moments = lax.pmean(moments, self.axis_name)
            mean.value, var.value = moments[0], jnp.maximum(moments[1] - moments[0] ** 2, 0)
        gain = self.param("scale", nn.initializers.ones, shape) * lax.rsqrt(var.value + 1e-5)
        offset = self.param("bias", nn.initializers.zeros, shape) - mean.value * gain
        return (x * gain + offset).astype(inputs.dtype)


class Layers(NamedTuple):
    """Makes and applies layers inside a compact module, under their PyTorch names."""

    train: bool
    axis_name: str | None
    activate: Callable[[Array], Array]
    convolve: Convolve

    def conv(self, name: str, inputs: Array, width: int, size: int = 3, stride: int = 1) -> Array:
        return Conv(width, size, stride, self.convolve, name=name)(inputs)

    def norm(self, name: str, inputs: Array) -> Array:
        return BatchNorm(self.train, self.axis_name, name=name)(inputs)


def max_pool(inputs: Array) -> Array:
    """Over 2×2 pixels, and fewer at the end of an odd side. A reshape is quickest on a CPU."""
    size, height, width, channels = inputs.shape
    x = jnp.pad(inputs, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), constant_values=-jnp.inf)
    return x.reshape(size, x.shape[1] // 2, 2, x.shape[2] // 2, 2, channels).max(axis=(2, 4))


def _he_normal(key: Array, shape: tuple[int, ...]) -> Array:
    fan_out = shape[0] * shape[1] * shape[3]
    # A flat draw compiles several times faster than one of four axes.
    return math.sqrt(2 / fan_out) * jax.random.normal(key, (math.prod(shape),)).reshape(shape)
