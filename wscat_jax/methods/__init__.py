"""The training methods, each a small value made of pure functions."""

import functools

from wscat_jax import optim
from wscat_jax.methods import natural, robust
from wscat_jax.methods.interface import Batch, Context, Method, Outcome, Params, Pass, Settings

__all__ = [
    "METHODS",
    "TEACHERS",
    "Batch",
    "Context",
    "Method",
    "Outcome",
    "Params",
    "Pass",
    "Settings",
]


def _robust(positives: robust.Positives | None, teacher: str | None = None) -> Method:
    return Method(
        functools.partial(robust.robust_loss, positives=positives),
        adversarial=True,
        has_heads=positives is not None,
        uses_unlabeled=teacher is not None,
        teacher=teacher,
    )


METHODS = {
    "standard": Method(natural.standard_loss),
    "trades": _robust(None),
    "wscat_sup": _robust(robust.predicted_class),
    "mean_teacher": Method(
        natural.mean_teacher_loss, optim.mean_teacher_cosine, uses_unlabeled=True
    ),
    "fixmatch": Method(natural.fixmatch_loss, uses_unlabeled=True),
    "rst": _robust(None, teacher="standard"),
    "wscat": _robust(robust.predicted_class, teacher="mean_teacher"),
    "wscat_fixed": _robust(robust.stored_label, teacher="mean_teacher"),
    "wscat_self": _robust(robust.other_view, teacher="mean_teacher"),
    "wscat_std": _robust(robust.predicted_class, teacher="standard"),
}
TEACHERS = [name for name, method in METHODS.items() if not method.adversarial]
