"""The one check of a model, which says whether its figures can be trusted."""

from collections.abc import Mapping

import jax
import numpy as np

from wscat_jax.attacks import findings, registry
from wscat_jax.attacks.batching import Batcher
from wscat_jax.attacks.findings import Finding
from wscat_jax.attacks.threat import Threat
from wscat_jax.attacks.tracing import LogitsFn
from wscat_jax.data import ordering
from wscat_jax.data.dataset import Examples
from wscat_jax.evaluation import scores
from wscat_jax.evaluation.evaluator import Evaluator, measure_gradients

NUM_GRADIENT_IMAGES = 128
MAX_COMPARED_IMAGES = 1000
MAX_COMPARED_PIXELS = 2**22
MIN_LEAD = 3  # Standard errors by which an alternative must be more accurate.

ONE_CLASS = Finding(
    "one_class",
    "The model predicts one class for every image. Its robust accuracy is only that class's share "
    "of the images.",
)
CHANCE = Finding(
    "chance",
    "The model is not clearly better than a random guess. Check its training, its normalisation "
    "and the order of its classes.",
)


def check_model(model: LogitsFn, evaluator: Evaluator) -> list[Finding]:
    """All that the model's behaviour on the clean images shows. It runs before any attack."""
    logits, (all_images, all_labels) = evaluator.logits, evaluator.examples
    images, labels, *_ = evaluator.batch(slice(NUM_GRADIENT_IMAGES))
    found = findings.probe(measure_gradients(evaluator.batcher), images, labels, all_logits=logits)
    if jax.tree_util.all_leaves([model]):  # A pytree's randomness would be in its leaves.
        found += findings.in_two_calls(model, images)
    found += findings.in_layout(all_images.shape)
    if len(set(logits.argmax(axis=-1))) == 1 < len(set(all_labels)):
        found.append(ONE_CLASS)
    elif scores.wilson_interval(evaluator.natural)[0] <= 100 / logits.shape[-1]:
        found.append(CHANCE)
    return found


def check_alternatives(
    model: LogitsFn,
    description: str,
    alternatives: Mapping[str, LogitsFn],
    train: Examples,
    rows: np.ndarray,
) -> list[Finding]:
    """Finds a clearly more accurate way to read a model's weights. It is for whoever loads them.

    Args:
        model: as it was read.
        description: says how it was read.
        alternatives: the model as it is read with other flags, by those flags.
        train: the training images.
        rows: those of them that have labels.
    """
    if not alternatives:
        return []
    height, width = train.images.shape[1:3]
    size = min(MAX_COMPARED_IMAGES, MAX_COMPARED_PIXELS // height // width)
    sample = train.take(rows[ordering.shuffled(len(rows))[:size]])

    def outcomes(logits_fn: LogitsFn) -> np.ndarray:
        return Evaluator(Batcher(logits_fn, sample.images.shape[1:]), sample, Threat(0.0)).natural

    as_read, others = outcomes(model), {flags: outcomes(fn) for flags, fn in alternatives.items()}
    flags, best = max(others.items(), key=lambda other: other[1].sum())
    if best.sum() - as_read.sum() <= MIN_LEAD * np.sqrt(np.sum(best != as_read)):
        return []
    message = (
        f"The weights may be misread. As {description}, they get {as_read.mean():.1%} of "
        f"{len(best)} training images right, but {best.mean():.1%} with {flags}. Check how it was "
        "trained, and audit it in a new --workdir."
    )
    return [Finding("misread", message)]


def check_outcomes(
    evaluator: Evaluator, outcomes: scores.Outcomes, all_labels: np.ndarray
) -> list[Finding]:
    """What shows only once the attacks have run. `all_labels` include those beyond the sample."""
    found = []
    if {"fgsm", "pgd"} <= set(outcomes) and (count := _lead(outcomes["fgsm"], [outcomes["pgd"]])):
        message = (
            f"Masked gradients: the one step of FGSM beat PGD by {count} images, so PGD overstates "
            "the robustness."
        )
        found.append(Finding("masked_gradient", message))
    if count := _lead_of_square(evaluator, outcomes):
        message = (
            f"Masked gradients: Square, which uses no gradient, beat the gradient attacks by "
            f"{count} images. The true robustness may be far lower."
        )
        found.append(Finding("masked_gradient", message))
    size = min(map(len, outcomes.values()))
    if size < len(all_labels) and ordering.is_grouped(all_labels):
        message = (
            f"The test images come nearly class by class, so the first {size} are no fair sample. "
            "Evaluate the model on all of them."
        )
        found.append(Finding("unfair_sample", message))
    return found


def _lead_of_square(evaluator: Evaluator, outcomes: scores.Outcomes) -> int:
    if "autoattack" in outcomes:
        stages = evaluator.stages("autoattack", len(outcomes["autoattack"]))
        return _lead(stages["square"], [stages["fab_targeted"]])
    rivals = [
        outcomes[name] for name in registry.bounded(outcomes) if name not in ("fgsm", "square")
    ]
    return _lead(outcomes["square"], rivals) if "square" in outcomes else 0


def _lead(weak: np.ndarray, rivals: list[np.ndarray]) -> int:
    """By how many images the `weak` attack beats all `rivals`, if by over one and 0.2%, or 0."""
    lead = int(min((rival[: len(weak)].sum() for rival in rivals), default=0) - weak.sum())
    return lead if lead > max(1, 0.002 * len(weak)) else 0
