"""Runs the attacks of one evaluation, the quick ones first, and collects their outcomes."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from wscat_jax.attacks.user_attack import ExternalAttack
from wscat_jax.evaluation import attack_choice, headline, nrf, robustness, scores
from wscat_jax.evaluation.attack_choice import ImageLimits
from wscat_jax.evaluation.evaluator import Evaluator
from wscat_jax.results import Scores
from wscat_jax.runtime import hosts
from wscat_jax.runtime.tracing import LogitsFn

log = logging.getLogger(__name__)


class AttackResults(NamedTuple):
    """What the attacks have measured.

    Attributes:
        outcomes: under "natural" and each attack's name, whether each image stayed correct.
        autoattack_stages: the accuracy after each member of AutoAttack, if it ran.
        nrf_distance: the mean L2 distance by which NRF moved an image, if it ran.
    """

    outcomes: dict[str, np.ndarray]
    autoattack_stages: dict[str, float] | None
    nrf_distance: float | None


def run_all(
    evaluator: Evaluator,
    logits_fn: LogitsFn,
    limits: ImageLimits,
    on_partial: Callable[[Scores], object],
) -> AttackResults:
    """Runs each attack on as many images as its limit allows, and returns what they measure.

    The quick attacks that take all the images run first, and their figure is logged at once.
    `on_partial` is called with AutoAttack's scores each time that it has finished more images.
    """

    def on_finished(survivors: np.ndarray) -> None:
        unbroken = headline.unbroken(survivors, evaluator.columns().values())
        on_partial(scores.score({"autoattack": unbroken}))

    first = attack_choice.quick_on_all_images(evaluator.attacks, limits, len(evaluator.natural))
    for name in first:
        evaluator.robust(name)
    if first and len(first) < len(limits) and hosts.is_leader():
        _log_first_figure(evaluator)

    outcomes = {"natural": evaluator.natural}
    autoattack_stages = None
    nrf_distance = None
    for name, limit in limits.items():
        if name == "nrf":
            if nrf.applies(evaluator):
                outcomes[name], nrf_distance = nrf.evaluate(evaluator, logits_fn, limit)
            continue
        if name == "autoattack":
            stages = evaluator.stages(name, limit, on_finished=on_finished)
            autoattack_stages = {member: scores.percent(alive) for member, alive in stages.items()}
        outcomes[name] = evaluator.robust(name, limit)
    return AttackResults(outcomes, autoattack_stages, nrf_distance)


def restart_external(evaluator: Evaluator, *, keep_points: bool) -> None:
    """Makes the user's own attacks run anew, and remember their points if `keep_points`."""
    for attack in _external_attacks(evaluator):
        evaluator.restart(attack.name)
        if keep_points:
            attack.keep_points()


def external_warnings(evaluator: Evaluator) -> list[str]:
    """Returns a warning for each of the user's attacks that went beyond the threat, on any host."""
    warnings = []
    for attack in _external_attacks(evaluator):
        # Each host has counted only among the images that it attacked.
        attack.num_outside = int(hosts.gather([attack.num_outside]).sum())
        warnings += attack.warnings()
    return warnings


def _external_attacks(evaluator: Evaluator) -> list[ExternalAttack]:
    """Returns those of the requested attacks that are the user's own functions or images."""
    runs = [attack.run for attack in evaluator.attacks.values()]
    return [run for run in runs if isinstance(run, ExternalAttack)]


def _log_first_figure(evaluator: Evaluator) -> None:
    """Logs the accuracy on all the images under the attacks that have run so far."""
    robust = robustness.combine(evaluator, sample_size=0, has_gradient=True)["unbroken"]
    low, high = scores.wilson_interval(robust)
    log.info(
        "So far, %.2f%% of all %d images withstand the attacks (95%% interval %.1f to %.1f), and "
        "%.2f%% are right without an attack. The remaining attacks now check that figure.",
        scores.percent(robust),
        len(robust),
        low,
        high,
        scores.percent(evaluator.natural),
    )
