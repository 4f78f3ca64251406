"""The Flax module of the built-in architectures."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from wscat_jax.models import conv, cpu_conv
from wscat_jax.models.architectures import find_activation, find_trunk
from wscat_jax.models.layers import Layers

Variables = dict[str, Any]


class Network(nn.Module):
    """Maps images in [0, 1] to `(logits, features)`, both float32.

    With `train=True` it normalises by the batch's statistics and leaves exactly those in the
    mutable `batch_stats` collection. Keeping a running average of them is up to the caller.

    Attributes:
        architecture: such as "wrn-28-10", "wrn-28-10-silu" or "resnet-50".
        num_classes: the number of logits.
        mean: each channel's mean. The network normalises its input, so that ε is in pixels.
        std: each channel's standard deviation.
        dtype: the type that convolutions run in. Weights and statistics stay float32.
        axis_name: the device axis to synchronise batch norm over.
        portable: whether to use only stock convolutions, which converters understand.
    """

    architecture: str
    num_classes: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    dtype: DTypeLike = jnp.float32
    axis_name: str | None = None
    portable: bool = False

    @property
    def image_shape(self) -> tuple[int, ...]:
        """An image shape to initialise with. The weights do not depend on its height and width."""
        return 8, 8, len(self.mean)

    def setup(self) -> None:
        """Makes the last, linear layer, whose kernel is initialised as in PyTorch."""
        uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        self.fc = nn.Dense(self.num_classes, kernel_init=uniform, precision=lax.Precision.HIGHEST)

    def __call__(self, images: Array, train: bool = False) -> tuple[Array, Array]:
        """Returns the logits [B, K] and the pooled features [B, D] of images in [0, 1]."""
        return self.head(self.feature_map(images, train))

    @nn.compact
    def feature_map(self, images: Array, train: bool = False) -> Array:
        """Returns the last feature map of images in [0, 1], before its activation."""
        normalised = (images - jnp.array(self.mean)) / jnp.array(self.std)
        uses_cpu_conv = jax.default_backend() == "cpu" and not self.portable
        convolve = cpu_conv.conv if uses_cpu_conv else conv.conv
        layers = Layers(train, self.axis_name, find_activation(self.architecture), convolve)
        return find_trunk(self.architecture)(layers, normalised.astype(self.dtype))

    def head(self, feature_map: Array) -> tuple[Array, Array]:
        """Activates and pools a feature map, and returns the logits and the pooled features."""
        activated = find_activation(self.architecture)(feature_map)
        features = jnp.mean(activated, axis=(1, 2), dtype=jnp.float32)
        return self.fc(features), features

    @nn.nowrap
    def cast(self, params: Any, dtype: DTypeLike) -> Any:
        """Returns `params` with the convolutions' kernels in `dtype`, so no pass casts them."""
        return jax.tree.map(lambda p: p.astype(dtype) if p.ndim == 4 else p, params)
