"""The optimisers that `train.optimizer` can name."""

from typing import Any

import jax
import optax
from optax import contrib


def sgd(learning_rate: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
    """The paper's: Nesterov momentum, and weight decay on every parameter."""
    return optax.chain(
        optax.add_decayed_weights(weight_decay),
        optax.sgd(learning_rate, momentum=0.9, nesterov=True),
    )


def muon(learning_rate: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
    """Muon (Jordan et al. 2024) on the convolutions' kernels, which alone decay; Adam on the rest.

    Its steps are scaled to the size of Adam's, so that one learning rate serves both.
    """
    as_matrix = contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)

    def kernels(params: Any) -> Any:
        return jax.tree.map(lambda weights: as_matrix if weights.ndim == 4 else None, params)

    return contrib.muon(
        learning_rate,
        weight_decay=weight_decay,
        adam_b2=0.99,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=kernels,
    )


OPTIMIZERS = {"sgd": sgd, "muon": muon}
