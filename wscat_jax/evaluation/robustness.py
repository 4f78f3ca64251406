"""Combines the outcomes of all attacks into the robust accuracy, and decides the gate.

`headline.py` and `gate.py` have the statistics for a fixed model with a gradient. A random model
has rules of its own, and a model that AutoAttack cannot test gets only an upper bound.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from wscat_jax.evaluation import gate, headline, scores
from wscat_jax.evaluation.attack_choice import ImageLimits
from wscat_jax.evaluation.columns import by_attack
from wscat_jax.evaluation.evaluator import Evaluator
from wscat_jax.evaluation.random_evaluator import RandomEvaluator
from wscat_jax.results import Gate

SAMPLE_SIZE_ENTRY = "sample size"  # The cache keeps the size of AutoAttack's sample here.


def record_sample_size(evaluator: Evaluator, limits: ImageLimits) -> int:
    """Returns the size of AutoAttack's sample, and records it in the cache. Call it beforehand.

    The size is the most images that any evaluation with this cache has asked AutoAttack to take.
    A gate may have taken it further, but those images are no part of the sample.
    """
    num_requested = 0
    if "autoattack" in limits:
        num_requested = len(evaluator.natural[: limits["autoattack"]])
    num_finished = evaluator.num_finished("autoattack")
    return evaluator.cache.record_maximum(SAMPLE_SIZE_ENTRY, num_requested, initial=num_finished)


def combine(evaluator: Evaluator, sample_size: int, *, has_gradient: bool) -> headline.Robustness:
    """Returns the robust accuracy that follows from every column in the cache."""
    if isinstance(evaluator, RandomEvaluator):
        return evaluator.robustness()
    natural, columns = evaluator.natural, evaluator.columns()
    further_columns = [column for key, column in columns.items() if not key.is_whole_attack]
    robustness = headline.estimate(natural, by_attack(columns), sample_size, further_columns)
    summary = robustness["headline"]
    if not has_gradient:
        summary["kind"] = "upper bound"
    if summary["kind"] == "estimate":
        summary["broken_in_sample"] = headline.broken_in_sample(natural, columns, sample_size)
    return robustness


def decide_gate(
    evaluator: Evaluator,
    order: np.ndarray,
    threshold: float,
    class_names: Sequence[str],
    *,
    has_gradient: bool,
) -> Gate:
    """Decides whether the robust accuracy reaches the `threshold`, in percent.

    The gate judges all the images in the `order`, even if the `evaluator` has only a sample.
    """
    baseline = scores.baseline(evaluator.labels, class_names)
    lowest_accuracy, _ = scores.wilson_interval(evaluator.natural)
    on_all_images = dataclasses.replace(evaluator, order=order)
    if lowest_accuracy <= baseline["accuracy"]:
        reason = "the model is not clearly better than always answering the commonest class"
    elif not has_gradient:
        reason = "the model has no useful gradient, so its figure is only an upper bound"
    elif isinstance(on_all_images, RandomEvaluator):
        return on_all_images.decide_gate(threshold)
    elif evaluator.examples.images.ndim != 4:
        reason = "AutoAttack needs images [B, H, W, C], so the figure is only an upper bound"
    else:
        return gate.decide(on_all_images, threshold)
    return Gate(threshold=threshold, passed=False, reason=reason)


def with_strict_autoattack(
    outcomes: dict[str, np.ndarray], evaluator: Evaluator
) -> dict[str, np.ndarray]:
    """Returns the outcomes, with an image that any attack broke counted as broken by AutoAttack."""
    if "autoattack" not in outcomes:
        return outcomes
    unbroken = headline.unbroken(evaluator.natural, evaluator.columns().values())
    return {**outcomes, "autoattack": unbroken[: len(outcomes["autoattack"])]}
