"""The optimisers that `train.optimizer` can name."""

import functools
from typing import Any

import jax
import optax
from optax import contrib

from wscat_jax.models.vit import PATCH_PROJECTION, Vit

SGD_MOMENTUM = 0.9
MAX_GRAD_NORM = 1.0  # AdamW's gradients are clipped to this global norm.
LAYER_DECAY = 0.9  # A pretrained block's learning rate, relative to that of the next block.
HEAD_RATE = 10.0  # The learning rate of the new layers of a pretrained model, relative to the peak.
PATCH_RATE = 0.3  # A further factor for the patch projection, whose weights are small.

KeyPath = tuple[Any, ...]  # The place of an array in the parameters, as `map_with_path` gives it.


def make_optimizer(
    name: str, learning_rate: optax.Schedule, weight_decay: float, num_classes: int
) -> optax.GradientTransformation:
    """Returns the optimiser of this `name`.

    Args:
        name: "sgd", "adamw", "muon" or "muon_conv". SGD is the paper's, with Nesterov momentum.
        learning_rate: a function of the step.
        weight_decay: SGD applies it to every parameter, AdamW to the matrices and kernels, and
            Muon to the parameters that get Muon's update.
        num_classes: lets Muon recognise the output layer, which has a column for each class.
    """
    if name == "sgd":
        return optax.chain(
            optax.add_decayed_weights(weight_decay),
            optax.sgd(learning_rate, momentum=SGD_MOMENTUM, nesterov=True),
        )
    if name == "adamw":
        is_decayed = functools.partial(jax.tree.map_with_path, _is_matrix)
        return optax.chain(
            optax.clip_by_global_norm(MAX_GRAD_NORM),
            optax.adamw(learning_rate, weight_decay=weight_decay, mask=is_decayed),
        )
    return _muon(learning_rate, weight_decay, num_classes, only_convolutions=name != "muon")


def _muon(
    learning_rate: optax.Schedule, weight_decay: float, num_classes: int, *, only_convolutions: bool
) -> optax.GradientTransformation:
    """Returns Muon (Jordan et al. 2024) for the hidden layers' kernels, with Adam for the rest.

    Convolutions always get Muon. Unless `only_convolutions` is set, so does every other matrix but
    the output layer and the method's heads. The parameters that get Adam have no weight decay.
    """

    def muon_axes(path: KeyPath, weights: Any) -> contrib.MuonDimensionNumbers | None:
        """Returns the input and output axes of an array that gets Muon, or None for Adam."""
        is_convolution = weights.ndim == 4
        is_head = path[0].key != "model" or weights.shape[1:] == (num_classes,)
        is_hidden_matrix = _is_matrix(path, weights) and not is_head
        if is_convolution or (is_hidden_matrix and not only_convolutions):
            output_axis = weights.ndim - 1
            return contrib.MuonDimensionNumbers(tuple(range(output_axis)), output_axis)
        return None

    return contrib.muon(
        learning_rate,
        weight_decay=weight_decay,
        adam_b2=0.99,
        consistent_rms=0.2,  # Its steps have the size of Adam's, so one learning rate serves both.
        muon_weight_dimension_numbers=functools.partial(jax.tree.map_with_path, muon_axes),
    )


def layerwise_rates(network: Vit) -> optax.GradientTransformation:
    """Returns a transformation that scales the updates of a pretrained ViT, layer by layer.

    The updates shrink towards the first block, and those of the new layers are enlarged.
    """

    def scale(path: KeyPath, update: Any) -> Any:
        if path[0].key != "model" or path[1].key == "fc":
            return HEAD_RATE * update
        layer_name = path[1].key
        rate = LAYER_DECAY ** network.blocks_above(layer_name)
        if layer_name == PATCH_PROJECTION:
            rate *= PATCH_RATE
        return rate * update

    return optax.stateless(lambda updates, params: jax.tree.map_with_path(scale, updates))


def _is_matrix(path: KeyPath, weights: Any) -> bool:
    """Returns whether the array is a layer's matrix or kernel, and not a bias, a scale or a token.

    A ViT's tokens and the biases of Flax's attention have several axes, so their names decide.
    """
    name = str(path[-1])
    return weights.ndim > 1 and "bias" not in name and "embeddings." not in name
