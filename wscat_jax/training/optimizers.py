"""The optimisers that `train.optimizer` can name."""

import functools
from typing import Any

import jax
import optax
from optax import contrib

from wscat_jax.models.vit import PATCH_PROJECTION, Vit

MAX_GRAD_NORM = 1.0  # For AdamW.
LAYER_DECAY = 0.9  # A pretrained block's learning rate, relative to that of the next.
HEAD_RATE = 10.0  # The learning rate of the new layers of a pretrained model, relative to the peak.
PATCH_RATE = 0.3  # A further factor for the patch projection, whose weights are small.

Path = tuple[Any, ...]


def make_optimizer(
    name: str, learning_rate: optax.Schedule, weight_decay: float, num_classes: int
) -> optax.GradientTransformation:
    if name == "sgd":  # The paper's: Nesterov momentum, and weight decay on every parameter.
        return optax.chain(
            optax.add_decayed_weights(weight_decay),
            optax.sgd(learning_rate, momentum=0.9, nesterov=True),
        )
    if name == "adamw":
        decayed = functools.partial(jax.tree.map_with_path, _is_matrix)
        return optax.chain(
            optax.clip_by_global_norm(MAX_GRAD_NORM),
            optax.adamw(learning_rate, weight_decay=weight_decay, mask=decayed),
        )

    def muon_axes(path: Path, weights: Any) -> contrib.MuonDimensionNumbers | None:
        """Convolutions get Muon. So does every other matrix, but for the heads."""
        is_head = path[0].key != "model" or weights.shape[1:] == (num_classes,)
        if weights.ndim == 4 or (name == "muon" and _is_matrix(path, weights) and not is_head):
            return contrib.MuonDimensionNumbers(tuple(range(weights.ndim - 1)), weights.ndim - 1)
        return None

    # Muon (Jordan et al. 2024) decays its matrices. The other parameters get Adam, with no decay.
    return contrib.muon(
        learning_rate,
        weight_decay=weight_decay,
        adam_b2=0.99,
        consistent_rms=0.2,  # Its steps have the size of Adam's, so one learning rate serves both.
        muon_weight_dimension_numbers=functools.partial(jax.tree.map_with_path, muon_axes),
    )


def layerwise_rates(network: Vit) -> optax.GradientTransformation:
    """Slows a pretrained model's updates towards its first block, and speeds up the new layers'."""

    def scale(path: Path, update: Any) -> Any:
        if path[0].key != "model" or path[1].key == "fc":
            return HEAD_RATE * update
        rate = LAYER_DECAY ** network.blocks_above(path[1].key)
        return rate * (PATCH_RATE if path[1].key == PATCH_PROJECTION else 1) * update

    return optax.stateless(lambda updates, params: jax.tree.map_with_path(scale, updates))


def _is_matrix(path: Path, weights: Any) -> bool:
    """A ViT's tokens have several axes, as the biases of Flax's attention do, but are vectors."""
    return weights.ndim > 1 and not any(word in str(path[-1]) for word in ("bias", "embeddings."))
