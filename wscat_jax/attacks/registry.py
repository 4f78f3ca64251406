"""The table of the built-in attacks that an evaluation can name."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from wscat_jax.attacks import adaptive, apgd, eot, gradient, search
from wscat_jax.attacks.ensemble import MEMBERS
from wscat_jax.attacks.random_model import RandomModel
from wscat_jax.attacks.search import AttackBatch
from wscat_jax.runtime.batching import Batcher
from wscat_jax.runtime.tracing import LogitsFn

# The columns of the results that do not belong to an attack within ε.
OTHER_COLUMNS = ("robust", "natural", "mean", "nrf")


class Attack(NamedTuple):
    """An attack as an evaluation runs it and a report describes it.

    A single attack has a `run`, and an ensemble has `members`. NRF has neither: it is not bounded
    by ε, and `evaluation/nrf.py` runs it.

    Attributes:
        title: the heading of its column.
        explanation: completes a sentence that begins with the title.
        run: `run(batcher, batch, on_progress)` returns the attacked images, and whether each is
            still classified correctly.
        members: the names of other attacks, each of which runs on the survivors of the one before.
        slow: whether `num_slow_images` limits the number of images that it takes.
        num_gradients: the work that `run` spends on an image that it cannot break, in gradients.
        needs_gradient: whether it would mislead on a model without a useful gradient.
    """

    title: str = ""
    explanation: str = ""
    run: Any = None
    members: tuple[str, ...] = ()
    slow: bool = False
    num_gradients: float = 0
    needs_gradient: bool = True


def apply(
    function: Callable[..., Array], logits_fn: LogitsFn, batch: AttackBatch, **options: Any
) -> Array:
    """Attacks a batch with a function that has the signature of `attacks.pgd`.

    The function gets a key, an ε and bounds for each image, and any further `options`. Its
    warnings are silenced, since an evaluation has checked the model already.
    """
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return function(
            batch.keys(),
            logits_fn,
            batch.images,
            batch.labels,
            epsilon=batch.threat.epsilon,
            bounds=batch.threat.bounds,
            norm=batch.threat.norm,
            **options,
        )


def from_function(
    title: str, explanation: str, function: Callable[..., Array], **options: Any
) -> Attack:
    """Returns the `Attack` that compiles and runs a function like `attacks.pgd` with `options`."""
    step = functools.partial(apply, function, **options)

    def run(
        batcher: Batcher, batch: AttackBatch, on_progress: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        points = batcher.map(step, batch)
        is_broken, _ = batcher.map(search.is_adversarial, (batch, points))
        return points, ~is_broken

    return Attack(title, explanation, run, num_gradients=options.get("num_steps", 1))


def from_search(
    title: str, explanation: str, member: search.Search, *, slow: bool = True
) -> Attack:
    """Returns the `Attack` that runs a search, such as a member of AutoAttack."""
    num_steps = len(member.schedule) * max(member.num_targets, 1)
    # A step without a gradient is a forward pass, which is about half the work.
    num_gradients = num_steps if member.loss else num_steps / 2

    def run(
        batcher: Batcher, batch: AttackBatch, on_progress: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(batcher.logits_fn, RandomModel):
            return eot.run([member], batcher, batch, on_progress)
        return search.run(member, batcher, batch, on_progress)

    return Attack(
        title,
        explanation,
        run,
        slow=slow,
        num_gradients=num_gradients,
        needs_gradient=member.loss is not None,
    )


ATTACKS = {
    "fgsm": from_function(
        "FGSM",
        "takes a single step along the model's gradient, and is the weakest attack.",
        gradient.fgsm,
    ),
    "pgd": from_function(
        "PGD",
        "takes 20 small steps that each make the right answer less likely.",
        gradient.pgd,
        num_steps=20,
        unroll=False,
    ),
    "cw": from_function(
        "CW",
        "takes 20 small steps that each bring the likeliest wrong answer nearer.",
        gradient.cw,
        num_steps=20,
        unroll=False,
    ),
    "apgd_short": from_search(
        "Short APGD-T",
        "aims 10 adaptive steps at each of the three likeliest wrong classes.",
        apgd.search(num_steps=10, num_targets=3),
        slow=False,
    ),
    "apgd_adaptive": Attack(
        "Adaptive PGD",
        "attacks every image briefly, and then spends its steps on those nearest to breaking.",
        adaptive.run,
        num_gradients=adaptive.USUAL_NUM_GRADIENTS,
    ),
    "apgd_ce": from_search(
        "APGD-CE", "is PGD with 100 steps, whose size adapts.", MEMBERS["apgd_ce"]
    ),
    "apgd_targeted": from_search(
        "APGD-T",
        "aims 100 adaptive steps at each of the nine likeliest wrong classes.",
        MEMBERS["apgd_targeted"],
    ),
    "fab_targeted": from_search(
        "FAB-T", "looks for the nearest image that is given another class.", MEMBERS["fab_targeted"]
    ),
    "square": from_search(
        "Square", "tries 5,000 random patches, and needs no gradient.", MEMBERS["square"]
    ),
    "autoattack": Attack(
        "AutoAttack",
        "is the standard test, in which an image must withstand four strong attacks.",
        members=tuple(MEMBERS),
        slow=True,
    ),
    "autoattack_rand": Attack(
        "AutoAttack (rand)",
        "is AutoAttack's version for random models, which averages each gradient over many draws.",
        functools.partial(eot.run, eot.RAND_MEMBERS),
        slow=True,
        num_gradients=sum(len(member.schedule) for member in eot.RAND_MEMBERS),
    ),
    "apgd_fab": Attack(
        "APGD and FAB",
        "are those three of AutoAttack's four attacks that follow gradients.",
        members=("apgd_ce", "apgd_targeted", "fab_targeted"),
        slow=True,
    ),
    "nrf": Attack(
        "NRF", "pushes on the model's most fragile features, and is not limited by ε.", slow=True
    ),
}


def bounded_names(columns: Iterable[str]) -> list[str]:
    """Returns the names, among those of the results' `columns`, of attacks that keep within ε."""
    return [name for name in columns if name not in OTHER_COLUMNS]
