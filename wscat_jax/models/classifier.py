"""A classifier is a network with its weights. The network is built in, pretrained or a user's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from wscat_jax.models import custom_model, source
from wscat_jax.models.custom_model import CustomNetwork
from wscat_jax.models.network import Network, Variables
from wscat_jax.models.vit import Vit
from wscat_jax.utils import plugins
from wscat_jax.utils.pixels import check_input, to_float

AnyNetwork = Network | Vit | CustomNetwork


@struct.dataclass(eq=False)  # Hashed by identity, so that `jax.jit(classifier)` works.
class Classifier:
    """A trained network in inference mode: a `logits_fn` whose weights are its pytree leaves.

    Attributes:
        network: the Flax module.
        variables: its `params` and `batch_stats`.
        class_names: the name of each class, in the order of the logits.
        image_shape: the (H, W, C) that it was trained on, or () where that is not known.
    """

    network: AnyNetwork = struct.field(pytree_node=False)
    variables: Variables
    class_names: tuple[str, ...] = struct.field(pytree_node=False)
    image_shape: tuple[int, ...] = struct.field(pytree_node=False, default=())
    callback_backend = None  # JAX runs all of it. Saying so spares the attacks a trace.

    def __call__(self, images: ArrayLike) -> Array:
        """Returns the logits [B, K] of images [B, H, W, C], which are floats in [0, 1] or uint8."""
        checked = check_input(images, len(self.network.mean), self.image_shape[:2])
        logits, _ = self.logits_and_features(checked)
        return logits

    def logits_and_features(self, images: ArrayLike) -> tuple[Array, Array]:
        """Returns the logits [B, K] and the pooled features [B, D] of float images in [0, 1]."""
        return self._apply("__call__", images)

    def feature_map(self, images: ArrayLike) -> Array:
        """Returns the last feature map, before its activation. Only a `Network` has one."""
        return self._apply("feature_map", images)

    def head(self, feature_map: Array) -> tuple[Array, Array]:
        """Returns the logits and the pooled features for a result of `feature_map`."""
        return self._apply("head", feature_map)

    def _apply(self, method: str, inputs: ArrayLike) -> Any:
        """Calls the network's method of this name, with the classifier's variables."""
        return self.network.apply(self.variables, inputs, method=method)


def probabilities(logits_fn: Callable[[Array], Array], pixels: Array) -> Array:
    """Returns the class probabilities of uint8 `pixels`, at the precision of an evaluation.

    By default, a TPU would round the model's products to bfloat16, and a GPU to TF32.
    """
    with jax.default_matmul_precision("float32"):
        logits = logits_fn(to_float(pixels))
    return jax.nn.softmax(logits.astype(jnp.float32))


def build_network(
    name: str,
    num_classes: int,
    normalisation: tuple[Sequence[float], Sequence[float]],
    image_shape: tuple[int, ...],
) -> AnyNetwork:
    """Returns the built-in network of this name, or a user's network that has been checked.

    Args:
        name: an architecture such as "wrn-28-10", or package.module:factory.
        num_classes: the number of logits.
        normalisation: each channel's mean and std, which the network applies itself.
        image_shape: the (H, W, C) on which a user's network is checked and initialised.
    """
    mean, std = (tuple(values) for values in normalisation)
    if source.parse(name).kind is not source.Kind.FACTORY:
        return Network(name, num_classes, mean, std)
    factory = plugins.load("model", name)
    network = CustomNetwork(name, num_classes, mean, std, factory, image_shape)
    custom_model.check(network)
    return network


@functools.partial(jax.jit, static_argnums=0)
def init_variables(network: AnyNetwork, key: Array) -> Variables:
    """Returns the network's initial `params` and `batch_stats`.

    Both are always there. `batch_stats` is empty for a network without batch norm.
    """
    images = jnp.zeros((1, *network.image_shape))
    # A user's network may have weights that only training uses.
    variables = network.init(key, images, train=isinstance(network, CustomNetwork))
    return {"batch_stats": {}, **nn.unbox(variables)}


def variable_shapes(network: AnyNetwork) -> Variables:
    """Returns the shape and type of each of the network's variables, without computing any."""
    return init_variables.eval_shape(network, jax.random.key(0))
