"""A network (the architecture) and a classifier (a network with its weights)."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from wscat_jax.models.conv import conv, plain_conv
from wscat_jax.models.layers import Layers
from wscat_jax.models.trunks import find_activation, find_trunk

Variables = dict[str, Any]


class Network(nn.Module):
    """Maps images in [0, 1] to `(logits, features)`, both float32.

    With `train=True` it normalises by the batch's statistics and leaves exactly those in the
    mutable `batch_stats` collection. Keeping a running average of them is up to the caller.

    Attributes:
        architecture: such as "wrn-28-10", "wrn-28-10-silu" or "resnet-50".
        num_classes: the number of logits.
        mean: per channel. Normalisation is inside the network, so that ε is in pixels.
        std: per channel.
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

    def setup(self) -> None:
        uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        self.fc = nn.Dense(self.num_classes, kernel_init=uniform, precision=lax.Precision.HIGHEST)

    def __call__(self, images: Array, train: bool = False) -> tuple[Array, Array]:
        return self.head(self.feature_map(images, train))

    @nn.compact
    def feature_map(self, images: Array, train: bool = False) -> Array:
        """The last feature map, before its activation."""
        normalised = (images - jnp.array(self.mean)) / jnp.array(self.std)
        convolve = plain_conv if self.portable else conv
        layers = Layers(train, self.axis_name, find_activation(self.architecture), convolve)
        return find_trunk(self.architecture)(layers, normalised.astype(self.dtype))

    def head(self, feature_map: Array) -> tuple[Array, Array]:
        activated = find_activation(self.architecture)(feature_map)
        features = jnp.mean(activated, axis=(1, 2), dtype=jnp.float32)
        return self.fc(features), features


@struct.dataclass(eq=False)  # Hashed by identity, so that `jax.jit(classifier)` works.
class Classifier:
    """A trained network in inference mode: a `logits_fn` whose weights are its pytree leaves.

    Attributes:
        network: the Flax module.
        variables: its `params` and `batch_stats`.
        class_names: in the order of the logits.
        image_shape: the (H, W, C) that it was trained on, or () where that is not known.
    """

    network: Network = struct.field(pytree_node=False)
    variables: Variables
    class_names: tuple[str, ...] = struct.field(pytree_node=False)
    image_shape: tuple[int, ...] = struct.field(pytree_node=False, default=())

    def __call__(self, images: ArrayLike) -> Array:
        """Logits [B, K] of float images [B, H, W, C] in [0, 1]."""
        return self.head(self.feature_map(images))[0]

    def feature_map(self, images: ArrayLike) -> Array:
        """The last feature map, before its activation."""
        return self._apply("feature_map", images)

    def head(self, feature_map: Array) -> tuple[Array, Array]:
        """The logits and the pooled features of a feature map."""
        return self._apply("head", feature_map)

    def _apply(self, method: str, inputs: ArrayLike) -> Any:
        return self.network.apply(self.variables, inputs, method=method)
