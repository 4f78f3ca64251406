"""Wraps a user's own Flax network, so that it behaves as the built-in ones do."""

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
TRACE_BATCH_SIZE = 3  # The number of images on which `check` traces a network.


class CustomNetwork(nn.Module):
    """A user's network, which gets normalised images and must return `(logits, features)`.

    The wrapper adds no level to the names of the variables. Its attributes are those of `Network`,
    but for these three.

    Attributes:
        architecture: the factory's name, as package.module:factory.
        factory: returns the user's module, given the number of classes.
        image_shape: the (H, W, C) to initialise with, on which the weights may depend.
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
        """Builds the user's module, and refuses one that is no `flax.linen` module."""
        self.module = self.factory(self.num_classes)
        if not isinstance(self.module, nn.Module):
            raise TypeError(f"the factory gave a {type(self.module).__name__}")
        nn.share_scope(self, self.module)

    def __call__(self, images: Array, train: bool = False) -> tuple[Array, Array]:
        """Returns float32 logits [B, K] and features [B, D] of images in [0, 1].

        Raises:
            TypeError: if the user's module returns anything else.
        """
        normalised = (images - jnp.array(self.mean)) / jnp.array(self.std)
        with nn.intercept_methods(functools.partial(_adapt_layer, self.dtype, self.axis_name)):
            outputs = self.module(normalised, train=train)
        shapes = jax.tree.map(lambda output: list(jnp.shape(output)), outputs)
        match shapes:
            case [[num_logit_rows, self.num_classes], [num_feature_rows, int()]]:
                if num_logit_rows == num_feature_rows == len(images):
                    logits, features = outputs
                    return logits.astype(jnp.float32), features.astype(jnp.float32)
        raise TypeError(
            f"for {len(images)} images of {self.num_classes} classes, its output is shaped {shapes}"
        )

    @nn.nowrap
    def cast(self, params: Any, dtype: DTypeLike) -> Any:
        """Returns `params` unchanged, since it is not known which of them may be rounded."""
        return params


def _adapt_layer(
    dtype: DTypeLike, axis_name: str | None, call: Any, args: Any, kwargs: Any, context: Any
) -> Any:
    """Calls a layer's method, after setting the attributes that the training step must choose.

    This is an interceptor for `nn.intercept_methods`, which passes the last four arguments. Batch
    norm is made to span the devices and, with no momentum, to store the batch's own statistics. A
    convolution that states no type gets `dtype`. The layer is a clone that is made for this one
    pass, so the user's objects stay as they are.
    """
    layer = context.module
    if isinstance(layer, nn.BatchNorm):
        object.__setattr__(layer, "momentum", 0.0)
        object.__setattr__(layer, "axis_name", axis_name)
    elif isinstance(layer, nn.Conv) and layer.dtype is None and dtype != jnp.float32:
        object.__setattr__(layer, "dtype", dtype)
    return call(*args, **kwargs)


def check(network: CustomNetwork) -> None:
    """Refuses a user's network that could not be trained, with a message of one line.

    It traces the network in training and in inference. The only state that the network may keep,
    beside its parameters, is that of `nn.BatchNorm`.
    """
    batch_norm_paths = set()

    def record_batch_norms(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, nn.BatchNorm):
            batch_norm_paths.add(("batch_stats", *context.module.path))
        return call(*args, **kwargs)

    def init_and_apply(key: Array, images: Array) -> None:
        with nn.intercept_methods(record_batch_norms):
            variables = nn.unbox(network.init(key, images, train=True))
        for path in traverse_util.flatten_dict(variables):
            collection = path[0]
            if collection != "params" and path[:-1] not in batch_norm_paths:
                raise TypeError(
                    f"it keeps {'/'.join(path)}, but its only state may be that of nn.BatchNorm"
                )
        network.apply(variables, images, train=True, rngs=key, mutable="batch_stats")
        network.apply(variables, images, train=False)

    images = jax.ShapeDtypeStruct((TRACE_BATCH_SIZE, *network.image_shape), jnp.float32)
    with reported_as_user_error(f"The model {network.architecture} cannot be used", CONTRACT):
        jax.eval_shape(init_and_apply, jax.random.key(0), images)
