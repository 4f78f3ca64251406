"""Decides whether a model's robustness can be measured, and warns of doubtful figures.

It refuses a model on which the attacks' assumptions fail. A model that is merely bad, or that masks
its gradients as AutoAttack is built to find, is measured, and gets a warning.
"""

from typing import NamedTuple

import jax
import numpy as np

from wscat_jax.attacks import diagnostics, registry
from wscat_jax.attacks.criteria import margin
from wscat_jax.attacks.threat import UNIT, Bounds
from wscat_jax.attacks.transfer import TransferAttack
from wscat_jax.evaluation import chance, logit_conversion, scores
from wscat_jax.evaluation.evaluator import Evaluator, measure_gradients
from wscat_jax.runtime.batching import Batcher, num_pixels
from wscat_jax.runtime.tracing import LogitsFn
from wscat_jax.utils.errors import UserError

# Gradients are checked on images with this many pixels in total, within the limits below.
GRADIENT_CHECK_PIXELS = 2**20
MIN_GRADIENT_IMAGES = 32
MAX_GRADIENT_IMAGES = 128

# A weak attack shows masked gradients if it beats a strong one by over this share of the images.
MIN_LEAD_SHARE = 0.002

ONE_CLASS = (
    "The model predicts one class for every image. Its robust accuracy is only that class's share "
    "of the images."
)
CHANCE = (
    "The model is not clearly better than a random guess. Check its training, its normalisation "
    "and the order of its classes."
)
RANDOM_CONTRACT = (
    "With eval.eot_samples, a JAX model is called as model(images, key), and must take all its "
    "randomness from that key."
)
HOW_TO_MEASURE_RANDOM = (
    "If it is meant to be random, set eval.eot_samples, such as to 20. In Python, that is "
    "evaluate(..., eot_samples=20)."
)
HOW_TO_MEASURE_WITHOUT_GRADIENT = (
    "To measure such a model as it is, give it a straight-through gradient (BPDA), as "
    "docs/evaluation.md shows. Or set eval.attacks to square, or to attacks of your own, for an "
    "upper bound."
)
NO_GRADIENT = (
    "The model has no useful gradient, so no attack could follow one. Its robust accuracy is only "
    "an upper bound, and may be far too high."
)


class CheckResult(NamedTuple):
    """What the check of a model has found.

    Attributes:
        warnings: reasons to distrust its figures.
        has_gradient: whether the attacks that follow a gradient can be trusted on it.
    """

    warnings: list[str]
    has_gradient: bool


class _NoGradient(Exception):
    """The attacks that follow a gradient would mislead on this model. The message says why."""


def check_model(model: LogitsFn, evaluator: Evaluator, *, needs_gradient: bool) -> CheckResult:
    """Tries the model on the clean images, and refuses it or returns what is doubtful about it.

    Args:
        model: the function that the evaluator's batcher runs or, if it is random, averages.
        evaluator: has the images.
        needs_gradient: whether to refuse a model that has no useful gradient.
    """
    logits = evaluator.logits
    shape = evaluator.examples.images.shape
    warnings = diagnostics.logit_warnings(logits) + diagnostics.layout_warnings(shape)
    try:
        warnings += _check_gradients(model, evaluator)
        has_gradient = True
    except _NoGradient as failure:
        if needs_gradient:
            raise UserError(f"{failure} {HOW_TO_MEASURE_WITHOUT_GRADIENT}") from failure.__cause__
        has_gradient = False
    return CheckResult(warnings + _accuracy_warnings(evaluator), has_gradient)


def check_repeatable(
    model: LogitsFn,
    batcher: Batcher,
    images: np.ndarray,
    bounds: Bounds = UNIT,
    *,
    has_default_key: bool = False,
) -> None:
    """Refuses a model that gives other logits each time, or whose logits depend on their batch.

    Args:
        model: the function that the `batcher` runs.
        batcher: runs the model.
        images: a few float images to try it on.
        bounds: the lowest and the highest value of a pixel, which must be finite.
        has_default_key: whether it is a random model, which is called with the same key each time.
            An image's logits may then depend on its place in the batch.
    """
    batch = images[np.arange(logit_conversion.NUM_IMAGES) % len(images)]
    logits = logit_conversion.compute_logits(batcher, batch)
    repeats = diagnostics.logits_agree(logits, logit_conversion.compute_logits(batcher, batch))
    # The batcher has traced a function, which freezes its randomness, so it is also called as it
    # is. A pytree of arrays needs no such call, since its randomness would be in its leaves.
    is_function = any(callable(leaf) for leaf in jax.tree.leaves(model))
    if not repeats or (is_function and diagnostics.randomness_warnings(model, images)):
        if has_default_key:
            raise UserError(f"The model gave other logits for the same key. {RANDOM_CONTRACT}")
        raise UserError(f"{diagnostics.RANDOM} {HOW_TO_MEASURE_RANDOM}")

    # Every other image is put into a batch that is otherwise noise, and moves if it may.
    places = slice(0 if has_default_key else 1, None, 2)
    mixed = _noise(images, bounds)
    mixed[places] = batch[::2]
    mixed_logits = logit_conversion.compute_logits(batcher, mixed)
    if not diagnostics.logits_agree(logits[::2], mixed_logits[places]):
        advice = "" if has_default_key else f" {HOW_TO_MEASURE_RANDOM}"
        raise UserError(diagnostics.MIXED_BATCH + advice)


def are_few(count: int, total: int) -> bool:
    """Returns whether zero gradients at `count` of `total` images are few enough to tolerate.

    Two images or a quarter of them are tolerated, but never all.
    """
    return count < total and count <= max(2, total / 4)


def masking_warnings(evaluator: Evaluator, outcomes: scores.Outcomes) -> list[str]:
    """Returns a warning for each weak attack that beat stronger ones, as masked gradients cause."""
    warnings = []
    if "fgsm" in outcomes and "pgd" in outcomes:
        fgsm_lead = _lead(outcomes["fgsm"], [outcomes["pgd"]])
        if fgsm_lead:
            warnings.append(
                f"Masked gradients: the one step of FGSM beat PGD by {fgsm_lead} images, so PGD "
                "overstates the robustness."
            )
    square_lead = _lead_of_square(evaluator, outcomes)
    if square_lead:
        warnings.append(
            "Masked gradients: Square, which uses no gradient, beat the gradient attacks by "
            f"{square_lead} images. The true robustness may be far lower."
        )
    for name, attack in evaluator.attacks.items():
        if isinstance(attack.run, TransferAttack):
            lead = _lead(outcomes[name], _gradient_outcomes(evaluator, outcomes))
            if lead:
                warnings.append(
                    f"Masked gradients: the images of {name}, which were made elsewhere, beat the "
                    f"gradient attacks by {lead} images. The true robustness may be far lower."
                )
    return warnings


def _num_gradient_images(shape: tuple[int, ...]) -> int:
    """Returns on how many images of a set [N, H, W, C] the gradients are checked."""
    num_images = GRADIENT_CHECK_PIXELS // num_pixels(shape[1:])
    return int(np.clip(num_images, MIN_GRADIENT_IMAGES, MAX_GRADIENT_IMAGES))


def _check_gradients(model: LogitsFn, evaluator: Evaluator) -> list[str]:
    """Returns warnings about the model's gradient, or raises `_NoGradient` if it is of no use."""
    batcher, logits = evaluator.batcher, evaluator.logits
    error = batcher.gradient_error
    if isinstance(error, UserError):
        raise _NoGradient(error) from error
    if error:
        first_line, _, _ = str(error).partition("\n")
        raise _NoGradient(f"The model's gradient fails: {first_line.rstrip('.')}.") from error

    # A model that ignores its input has no gradient, and yet its figure is true.
    batch = evaluator.batch(slice(_num_gradient_images(evaluator.examples.images.shape)))
    noise = _noise(batch.images, evaluator.threat.finite_bounds(batch.images))
    noise_logits = logit_conversion.compute_logits(batcher, noise)
    if np.all(np.concatenate([logits, noise_logits]) == logits[0]):
        return []

    _check_not_saturated(model, logits)
    is_finite = np.isfinite(logits[: len(batch.labels)]).all(axis=-1)
    if not is_finite.any():
        return []
    return _check_gradient_norms(batcher, batch.images[is_finite], batch.labels[is_finite])


def _check_not_saturated(model: LogitsFn, logits: np.ndarray) -> None:
    """Raises `_NoGradient` if the model gives probabilities, and one that matters rounds to 0."""
    is_saturated = logit_conversion.is_saturated(model, logits)
    if is_saturated.any():
        raise _NoGradient(
            "The model gives probabilities that round to 0 or 1 at "
            f"{diagnostics.describe_count(is_saturated)}, so no attack can follow them. Return the "
            "logits from before the softmax or the sigmoid."
        )


def _check_gradient_norms(batcher: Batcher, images: np.ndarray, labels: np.ndarray) -> list[str]:
    """Returns warnings, or raises `_NoGradient` if a gradient is not finite or if many are zero.

    Large logits flatten the cross-entropy, but not the margin that the strong attacks follow. So
    zero gradients count only if those of the margin are zero too.
    """
    _, norms = measure_gradients(batcher)((images, labels))
    warnings = diagnostics.gradient_warnings(norms)
    if not np.isfinite(norms).all():
        raise _NoGradient(warnings[0])
    if not are_few(np.sum(norms == 0), len(norms)):
        _, margin_norms = batcher.map(diagnostics.logits_and_grad_norms(margin), (images, labels))
        is_flat = margin_norms == 0
        if not are_few(np.sum(is_flat), len(is_flat)):
            raise _NoGradient(
                f"The model has no gradient at {diagnostics.describe_count(is_flat)}, so the "
                "attacks would overstate its robustness. Look for a no_grad, a detach, a "
                "rounding or a saturating last step in its forward pass."
            )
    return warnings


def _accuracy_warnings(evaluator: Evaluator) -> list[str]:
    """Returns a warning if the model answers only one class, or is not clearly above chance."""
    if chance.is_constant(evaluator.logits.argmax(axis=-1), evaluator.labels):
        return [ONE_CLASS]
    lowest_accuracy, _ = scores.wilson_interval(evaluator.natural)
    num_classes = evaluator.logits.shape[-1]
    return [CHANCE] if lowest_accuracy <= 100 / num_classes else []


def _noise(images: np.ndarray, bounds: Bounds) -> np.ndarray:
    """Returns a few images of uniform noise within the bounds, each of the size of the `images`."""
    low, high = bounds
    shape = (logit_conversion.NUM_IMAGES, *images.shape[1:])
    return np.random.default_rng(0).uniform(low, high, shape).astype(np.float32)


def _lead_of_square(evaluator: Evaluator, outcomes: scores.Outcomes) -> int:
    """Returns by how many images Square beat the gradient attacks, or 0 if not by enough.

    If AutoAttack ran, these are the images that Square broke after the other three members.
    """
    if "autoattack" in outcomes:
        stages = evaluator.stages("autoattack", len(outcomes["autoattack"]))
        return _lead(stages["square"], [stages["fab_targeted"]])
    if "square" not in outcomes:
        return 0
    return _lead(outcomes["square"], _gradient_outcomes(evaluator, outcomes))


def _gradient_outcomes(evaluator: Evaluator, outcomes: scores.Outcomes) -> list[np.ndarray]:
    """Returns the outcomes of the built-in attacks that take several steps along the gradient."""
    columns = []
    for name in registry.bounded_names(outcomes):
        if name != "fgsm" and evaluator.attack(name).needs_gradient:
            columns.append(outcomes[name])
    return columns


def _lead(weak: np.ndarray, rivals: list[np.ndarray]) -> int:
    """Returns how many more images a weak attack broke than the best of its rivals.

    Each array says whether each image survived. A lead of one image, or of no more than
    `MIN_LEAD_SHARE` of the images, is returned as 0.
    """
    if not rivals:
        return 0
    leads = []
    for rival in rivals:
        num_shared = min(len(weak), len(rival))
        leads.append(int(rival[:num_shared].sum() - weak[:num_shared].sum()))
    lead = min(leads)
    return lead if lead > max(1, MIN_LEAD_SHARE * len(weak)) else 0
