"""Signs that a model's figures are not to be trusted."""

import jax
import numpy as np

from wscat_jax import losses
from wscat_jax.attacks import checks
from wscat_jax.attacks.tracing import LogitsFn
from wscat_jax.data import ordering
from wscat_jax.evaluation import scores
from wscat_jax.evaluation.evaluator import Evaluator

NUM_CHECKED_IMAGES = 128  # For the gradients.


def diagnose(
    evaluator: Evaluator, model: LogitsFn, outcomes: scores.Outcomes, all_labels: np.ndarray
) -> list[str]:
    """The warnings of an evaluation. `all_labels` include those beyond its sample."""
    warnings, logits = _model_warnings(evaluator, model), evaluator.logits
    if len(set(logits.argmax(axis=-1))) == 1 < len(set(evaluator.examples.labels)):
        warnings.append(
            "The model predicts one class for every image. Its robust accuracy is only that "
            "class's share of the images."
        )
    elif scores.wilson_interval(outcomes["natural"])[0] <= 100 / logits.shape[-1]:
        warnings.append(
            "The model is not clearly better than a random guess. Check its training, its "
            "normalisation and the order of its classes."
        )
    if {"fgsm", "pgd"} <= set(outcomes) and (count := _lead(outcomes["fgsm"], [outcomes["pgd"]])):
        warnings.append(
            f"Masked gradients: the one step of FGSM beat PGD by {count} images, so PGD overstates "
            "the robustness."
        )
    if count := _lead_of_square(evaluator, outcomes):
        warnings.append(
            f"Masked gradients: Square, which uses no gradient, beat the gradient attacks by "
            f"{count} images. The true robustness may be far lower."
        )
    size = min(map(len, outcomes.values()))
    if size < len(all_labels) and ordering.is_grouped(all_labels):
        warnings.append(
            f"The test images come nearly class by class, so the first {size} are no fair sample. "
            "Evaluate the model on all of them."
        )
    return warnings


def _model_warnings(evaluator: Evaluator, model: LogitsFn) -> list[str]:
    sample, first = evaluator.batch(slice(NUM_CHECKED_IMAGES)), evaluator.batch(slice(1))
    measure = checks.logits_and_grad_norms(losses.cross_entropy)
    logits, grad_norms = evaluator.batcher.map(measure, (sample.images, sample.labels))
    alone, _ = evaluator.batcher.map(measure, (first.images, first.labels))
    is_closure = jax.tree_util.all_leaves([model])  # A pytree's randomness would be in its leaves.
    return [
        *checks.output_warnings(evaluator.logits, grad_norms),
        *checks.batch_warnings(logits[:1], alone),
        *(checks.randomness_warnings(model, sample.images) if is_closure else []),
        *checks.layout_warnings(evaluator.examples.images.shape),
    ]


def _lead_of_square(evaluator: Evaluator, outcomes: scores.Outcomes) -> int:
    if "autoattack" in outcomes:
        stages = evaluator.stages("autoattack", len(outcomes["autoattack"]))
        return _lead(stages["square"], [stages["fab_targeted"]])
    rivals = [outcomes[name] for name in scores.bounded(outcomes) if name not in ("fgsm", "square")]
    return _lead(outcomes["square"], rivals) if "square" in outcomes else 0


def _lead(weak: np.ndarray, rivals: list[np.ndarray]) -> int:
    """By how many images the `weak` attack beats all `rivals`, if by over one and 0.2%, or 0."""
    lead = int(min((rival[: len(weak)].sum() for rival in rivals), default=0) - weak.sum())
    return lead if lead > max(1, 0.002 * len(weak)) else 0
