"""Training methods. Each is a small value made of pure functions, and you can write your own.

`--config.method=package.module:name` trains with the `Method` of that name.

Examples:
    >>> from wscat_jax import losses, methods
    >>> def loss(settings, context, params, batch):
    ...     def cost(output):
    ...         return losses.cross_entropy(output.logits, batch.labels).mean()
    ...     images = methods.attack(settings, context, params, batch, cost)
    ...     attacked = context.forward(params["model"], images)
    ...     return methods.Outcome(cost(attacked), {}, (attacked,))
    >>> madry = methods.Method(loss, adversarial=True)
"""

from wscat_jax.methods.interface import Batch, Context, Method, Outcome, Params, Pass, Settings
from wscat_jax.methods.registry import METHODS
from wscat_jax.methods.robust import ATTACK_READS, apply_objective, attack, wscat
from wscat_jax.utils.keys import setting

__all__ = [
    "ATTACK_READS",
    "METHODS",
    "Batch",
    "Context",
    "Method",
    "Outcome",
    "Params",
    "Pass",
    "Settings",
    "apply_objective",
    "attack",
    "setting",
    "wscat",
]
