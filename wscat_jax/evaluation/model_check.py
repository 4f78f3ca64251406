"""Decides whether a model's robustness can be measured, and warns of doubtful figures.

It refuses a model on which the attacks' assumptions fail. A model that is merely bad, or that masks
its gradients as AutoAttack is built to find, is measured, and gets a warning.
"""

import jax
import numpy as np

from wscat_jax.attacks import diagnostics, registry
from wscat_jax.attacks.criteria import margin
from wscat_jax.attacks.threat import UNIT, Bounds
from wscat_jax.evaluation import chance, logit_conversion, scores
from wscat_jax.evaluation.evaluator import Evaluator, measure_gradients
from wscat_jax.runtime.batching import Batcher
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


def check_model(model: LogitsFn, evaluator: Evaluator, *, needs_gradients: bool) -> list[str]:
    """Tries the model on the clean images, and refuses it or returns warnings about it.

    Args:
        model: the function that the evaluator's batcher runs.
        evaluator: has the images.
        needs_gradients: whether any attack will run. If none will, gradients are not checked.
    """
    logits = evaluator.logits
    bounds = evaluator.threat.bounds
    shape = evaluator.examples.images.shape
    batch = evaluator.batch(slice(_num_gradient_images(shape)))
    check_deterministic(model, evaluator.batcher, batch.images, bounds)
    warnings = diagnostics.logit_warnings(logits) + diagnostics.layout_warnings(shape)

    # A model that ignores its input has no gradient, and yet its figure is true.
    noise_logits = logit_conversion.compute_logits(evaluator.batcher, _noise(batch.images, bounds))
    ignores_input = np.all(np.concatenate([logits, noise_logits]) == logits[0])
    if needs_gradients and not ignores_input:
        _check_not_saturated(model, logits)
        is_finite = np.isfinite(logits[: len(batch.labels)]).all(axis=-1)
        if is_finite.any():
            images, labels = batch.images[is_finite], batch.labels[is_finite]
            warnings += _check_gradients(evaluator.batcher, images, labels)
    return warnings + _accuracy_warnings(evaluator)


def check_deterministic(
    model: LogitsFn, batcher: Batcher, images: np.ndarray, bounds: Bounds = UNIT
) -> None:
    """Refuses a model that is random, or whose logits for an image depend on the rest of its batch.

    Args:
        model: the function that the `batcher` runs.
        batcher: runs the model.
        images: a few float images to try it on.
        bounds: the lowest and the highest value of a pixel.
    """
    batch = images[np.arange(logit_conversion.NUM_IMAGES) % len(images)]
    logits = logit_conversion.compute_logits(batcher, batch)
    if not diagnostics.logits_agree(logits, logit_conversion.compute_logits(batcher, batch)):
        raise UserError(diagnostics.RANDOM)
    # The batcher has traced a function, which freezes its randomness, so it is also called as it
    # is. A pytree of arrays needs no such call, since its randomness would be in its leaves.
    is_function = any(callable(leaf) for leaf in jax.tree.leaves(model))
    if is_function and diagnostics.randomness_warnings(model, images):
        raise UserError(diagnostics.RANDOM)

    # Every other image moves to another place, in a batch that is otherwise noise.
    mixed = _noise(images, bounds)
    mixed[1::2] = batch[::2]
    mixed_logits = logit_conversion.compute_logits(batcher, mixed)
    if not diagnostics.logits_agree(logits[::2], mixed_logits[1::2]):
        raise UserError(diagnostics.MIXED_BATCH)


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
    return warnings


def _num_gradient_images(shape: tuple[int, ...]) -> int:
    """Returns on how many images of a set [N, H, W, C] the gradients are checked."""
    _, height, width, _ = shape
    num_images = GRADIENT_CHECK_PIXELS // (height * width)
    return int(np.clip(num_images, MIN_GRADIENT_IMAGES, MAX_GRADIENT_IMAGES))


def _check_not_saturated(model: LogitsFn, logits: np.ndarray) -> None:
    """Refuses a model that returns probabilities, if any that the attacks need rounds to 0 or 1."""
    is_saturated = logit_conversion.is_saturated(model, logits)
    if is_saturated.any():
        raise UserError(
            "The model gives probabilities that round to 0 or 1 at "
            f"{diagnostics.describe_count(is_saturated)}, so no attack can follow them. Return the "
            "logits from before the softmax or the sigmoid."
        )


def _check_gradients(batcher: Batcher, images: np.ndarray, labels: np.ndarray) -> list[str]:
    """Refuses a model whose gradient is not finite, or is zero at many images. Returns warnings.

    Large logits flatten the cross-entropy, but not the margin that the strong attacks follow. So a
    model is refused for zero gradients only if those of the margin are zero too.
    """
    _, norms = measure_gradients(batcher)((images, labels))
    warnings = diagnostics.gradient_warnings(norms)
    if not np.isfinite(norms).all():
        raise UserError(warnings[0])
    if not are_few(np.sum(norms == 0), len(norms)):
        _, margin_norms = batcher.map(diagnostics.logits_and_grad_norms(margin), (images, labels))
        is_flat = margin_norms == 0
        if not are_few(np.sum(is_flat), len(is_flat)):
            raise UserError(
                f"The model has no gradient at {diagnostics.describe_count(is_flat)}, so the "
                "attacks would overstate its robustness. Take any no_grad, detach, rounding or "
                "saturating last step out of its forward pass."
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
    names = [name for name in registry.bounded_names(outcomes) if name not in ("fgsm", "square")]
    return _lead(outcomes["square"], [outcomes[name] for name in names])


def _lead(weak: np.ndarray, rivals: list[np.ndarray]) -> int:
    """Returns how many more images a weak attack broke than the best of its rivals.

    Each array says whether each image survived. A lead of one image, or of no more than
    `MIN_LEAD_SHARE` of the images, is returned as 0.
    """
    if not rivals:
        return 0
    fewest_survivors = min(rival[: len(weak)].sum() for rival in rivals)
    lead = int(fewest_survivors - weak.sum())
    return lead if lead > max(1, MIN_LEAD_SHARE * len(weak)) else 0
