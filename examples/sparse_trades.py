"""A method that builds on an objective: TRADES, with an L1 penalty on the features.

wscat train --config=digits --config.method=examples.sparse_trades:sparse_trades \
    --config.norm=l2 --config.epsilon=0.5 --workdir=runs/sparse
"""

import dataclasses

import jax.numpy as jnp

from wscat_jax import methods, objectives


@dataclasses.dataclass(frozen=True)
class SparseSettings:
    """The keys under `method_settings`."""

    weight: float = methods.setting(0.1, "Weight of the L1 penalty.", at_least=0)


def loss(
    settings: methods.Settings,
    context: methods.Context,
    params: methods.Params,
    batch: methods.Batch,
) -> methods.Outcome:
    """Returns the loss of TRADES under the run's attack, plus the penalty."""
    trades = methods.apply_objective(
        objectives.trades, settings, context, params, batch, robust_weight=settings.robust_weight
    )
    _, attacked = trades.passes
    penalty = jnp.abs(attacked.features).mean()
    total = trades.loss + settings.own.weight * penalty
    return methods.Outcome(total, {**trades.metrics, "l1": penalty}, trades.passes)


sparse_trades = methods.Method(
    loss,
    adversarial=True,
    settings=SparseSettings,
    reads=methods.METHODS["trades"].reads,  # The penalty reads only the method's own setting.
)
