"""A user's own network, made to behave as the built-in ones do."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array
from jax.typing import DTypeLike

from wscat_jax.utils.plugins import reported_as_user_error

Factory = Callable[[int], nn.Module]

CONTRACT = (
    "factory(num_classes) must give a flax.linen module, and module(images, train=...) must return "
    "(logits [B, num_classes], features [B, D])."
)
TRACE_BATCH_SIZE = 3


class CustomNetwork(nn.Module):
    """Normalises images in [0, 1] for `factory(num_classes)`, whose variables are its own.

    The attributes are those of `Network`. Its `architecture` is the factory's name.
    """

    architecture: str
    num_classes: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    factory: Factory
    image_shape: tuple[int, ...]
    dtype: DTypeLike = jnp.float32
    axis_name: str | None = None
    portable: bool = False

    def setup(self) -> None:
        self.module = self.factory(self.num_classes)
        if not isinstance(self.module, nn.Module):
            raise TypeError(f"the factory gave a {type(self.module).__name__}")
        nn.share_scope(self, self.module)

    def __call__(self, images: Array, train: bool = False) -> tuple[Array, Array]:
        normalised = (images - jnp.array(self.mean)) / jnp.array(self.std)
        with nn.intercept_methods(functools.partial(_adapt, self.dtype, self.axis_name)):
            outputs = self.module(normalised, train=train)
        shapes = jax.tree.map(lambda output: list(jnp.shape(output)), outputs)
        match shapes:
            case [[size, self.num_classes], [rows, int()]] if size == rows == len(images):
                return outputs[0].astype(jnp.float32), outputs[1].astype(jnp.float32)
        raise TypeError(
            f"for {len(images)} images of {self.num_classes} classes, its output is shaped {shapes}"
        )

    @nn.nowrap
    def cast(self, params: Any, dtype: DTypeLike) -> Any:
        """Which of a user's weights may be rounded is not known, so none is."""
        return params


def _adapt(
    dtype: DTypeLike, axis_name: str | None, call: Any, args: Any, kwargs: Any, context: Any
) -> Any:
    """Sets the attributes of Flax's layers that are the training step's to choose.

    Batch norm spans the devices and, with no momentum, stores the batch's own statistics. The
    layer is a clone that is made for this one pass, so the user's objects stay as they are.
    """
    layer = context.module
    if isinstance(layer, nn.BatchNorm):
        object.__setattr__(layer, "momentum", 0.0)
        object.__setattr__(layer, "axis_name", axis_name)
    elif isinstance(layer, nn.Conv) and layer.dtype is None and dtype != jnp.float32:
        object.__setattr__(layer, "dtype", dtype)
    return call(*args, **kwargs)


def check(network: CustomNetwork) -> None:
    """Traces the network in both modes, and refuses in one line what could not be trained."""
    norms = set()

    def record_batch_norms(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, nn.BatchNorm):
            norms.add(("batch_stats", *context.module.path))
        return call(*args, **kwargs)

    def trial(key: Array, images: Array) -> None:
        with nn.intercept_methods(record_batch_norms):
            variables = nn.unbox(network.init(key, images, train=True))
        for path in traverse_util.flatten_dict(variables):
            if path[0] != "params" and path[:-1] not in norms:
                raise TypeError(
                    f"it keeps {'/'.join(path)}, but its only state may be that of nn.BatchNorm"
                )
        network.apply(variables, images, train=True, rngs=key, mutable="batch_stats")
        network.apply(variables, images, train=False)

    images = jax.ShapeDtypeStruct((TRACE_BATCH_SIZE, *network.image_shape), jnp.float32)
    with reported_as_user_error(f"The model {network.architecture} cannot be used", CONTRACT):
        jax.eval_shape(trial, jax.random.key(0), images)
