"""The one check of a model, which decides whether a figure can be given.

It refuses a model on which the attacks' assumptions fail. A model that is merely bad, or that masks
its gradients as AutoAttack is built to find, is measured, and gets a warning.
"""

import jax
import numpy as np

from wscat_jax.attacks import diagnostics, registry
from wscat_jax.attacks.criteria import margin
from wscat_jax.attacks.threat import UNIT, Bounds
from wscat_jax.evaluation import logit_conversion, scores
from wscat_jax.evaluation.evaluator import Evaluator, measure_gradients
from wscat_jax.runtime.batching import Batcher
from wscat_jax.runtime.tracing import LogitsFn
from wscat_jax.utils.errors import UserError

MAX_GRADIENT_IMAGES, MIN_GRADIENT_IMAGES, MAX_GRADIENT_PIXELS = 128, 32, 2**20

ONE_CLASS = (
    "The model predicts one class for every image. Its robust accuracy is only that class's share "
    "of the images."
)
CHANCE = (
    "The model is not clearly better than a random guess. Check its training, its normalisation "
    "and the order of its classes."
)


def check_model(model: LogitsFn, evaluator: Evaluator, *, needs_gradients: bool) -> list[str]:
    """Refuses the model, or gives warnings, by its behaviour on the clean images."""
    logits, shape = evaluator.logits, evaluator.examples.images.shape
    size = MAX_GRADIENT_PIXELS // (shape[1] * shape[2])
    rows = slice(int(np.clip(size, MIN_GRADIENT_IMAGES, MAX_GRADIENT_IMAGES)))
    images, labels, *_ = evaluator.batch(rows)
    check_fixed(model, evaluator.batcher, images, evaluator.threat.bounds)
    found = [*diagnostics.in_logits(logits), *diagnostics.in_layout(shape)]
    on_noise = logit_conversion.outputs(evaluator.batcher, _noise(images, evaluator.threat.bounds))
    if needs_gradients and not np.all(np.concatenate([logits, on_noise]) == logits[0]):
        if (saturated := logit_conversion.is_saturated(model, logits)).any():
            raise UserError(
                "The model gives probabilities that round to 0 or 1 at "
                f"{diagnostics.count(saturated)}, so no attack can follow them. Return the logits "
                "from before the softmax or the sigmoid."
            )
        is_finite = np.isfinite(logits[rows]).all(axis=-1)
        if is_finite.any():
            found += _check_gradients(evaluator.batcher, images[is_finite], labels[is_finite])
    if len(set(logits.argmax(axis=-1))) == 1 < len(set(evaluator.labels)):
        found.append(ONE_CLASS)
    elif scores.wilson_interval(evaluator.natural)[0] <= 100 / logits.shape[-1]:
        found.append(CHANCE)
    return found


def check_fixed(
    model: LogitsFn, batcher: Batcher, images: np.ndarray, bounds: Bounds = UNIT
) -> None:
    """Refuses a model whose logits for an image depend on anything but that image."""
    batch, noise = (
        images[np.arange(logit_conversion.NUM_IMAGES) % len(images)],
        _noise(images, bounds),
    )
    first = logit_conversion.outputs(batcher, batch)
    # Tracing would freeze a function's randomness. A pytree's would be in its leaves.
    is_function = any(map(callable, jax.tree.leaves(model)))
    if not diagnostics.agree(first, logit_conversion.outputs(batcher, batch)) or (
        is_function and diagnostics.in_two_calls(model, images)
    ):
        raise UserError(diagnostics.RANDOM)
    noise[1::2] = batch[::2]  # Other places, among other images.
    if not diagnostics.agree(first[::2], logit_conversion.outputs(batcher, noise)[1::2]):
        raise UserError(diagnostics.MIXED_BATCH)


def are_few(count: int, total: int) -> bool:
    """Whether a gradient of zero at so many images leaves the attacks enough to go by."""
    return count < total and count <= max(2, total / 4)


def check_outcomes(evaluator: Evaluator, outcomes: scores.Outcomes) -> list[str]:
    """What shows only once the attacks have run."""
    found = []
    if {"fgsm", "pgd"} <= set(outcomes) and (count := _lead(outcomes["fgsm"], [outcomes["pgd"]])):
        found.append(
            f"Masked gradients: the one step of FGSM beat PGD by {count} images, so PGD overstates "
            "the robustness."
        )
    if count := _lead_of_square(evaluator, outcomes):
        found.append(
            f"Masked gradients: Square, which uses no gradient, beat the gradient attacks by "
            f"{count} images. The true robustness may be far lower."
        )
    return found


def _check_gradients(batcher: Batcher, images: np.ndarray, labels: np.ndarray) -> list[str]:
    """Large logits flatten the cross-entropy, but not the margin that the strong attacks follow."""
    _, norms = measure_gradients(batcher)((images, labels))
    if not np.isfinite(norms).all():
        raise UserError(diagnostics.in_gradients(norms)[0])
    if not are_few(np.sum(norms == 0), len(norms)):
        _, of_margin = batcher.map(diagnostics.logits_and_grad_norms(margin), (images, labels))
        if not are_few(np.sum(of_margin == 0), len(norms)):
            raise UserError(
                f"The model has no gradient at {diagnostics.count(of_margin == 0)}, so the attacks "
                "would overstate its robustness. Take any no_grad, detach, rounding or saturating "
                "last step out of its forward pass."
            )
    return diagnostics.in_gradients(norms)


def _noise(images: np.ndarray, bounds: Bounds) -> np.ndarray:
    shape = logit_conversion.NUM_IMAGES, *images.shape[1:]
    return np.random.default_rng(0).uniform(*bounds, shape).astype(np.float32)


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
