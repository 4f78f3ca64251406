"""The optimisers that `train.optimizer` can name."""

import functools
from typing import Any

import jax
import optax
from optax import contrib


def make_optimizer(
    name: str, learning_rate: optax.Schedule, weight_decay: float, num_classes: int
) -> optax.GradientTransformation:
    if name == "sgd":  # The paper's: Nesterov momentum, and weight decay on every parameter.
        return optax.chain(
            optax.add_decayed_weights(weight_decay),
            optax.sgd(learning_rate, momentum=0.9, nesterov=True),
        )

    def muon_axes(path: tuple[Any, ...], weights: Any) -> contrib.MuonDimensionNumbers | None:
        """Convolutions get Muon. So does every other matrix, but for the heads and the biases."""
        is_head = path[0].key == "heads" or weights.shape[1:] == (num_classes,)
        is_matrix = weights.ndim > 1 and not is_head and "bias" not in str(path[-1])
        if weights.ndim == 4 or (is_matrix and name == "muon"):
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
