"""`evaluate`: attacks any classifier on a test set, and scores it."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from wscat_jax.attacks import checks
from wscat_jax.attacks.batching import Batcher
from wscat_jax.attacks.criteria import is_correct
from wscat_jax.attacks.registry import ATTACKS, attack_names, bounded
from wscat_jax.attacks.threat import UNIT, Bounds, Threat
from wscat_jax.attacks.tracing import LogitsFn
from wscat_jax.data.dataset import Examples
from wscat_jax.data.hashes import image_ids
from wscat_jax.evaluation import forecast, model_check, nrf, scores
from wscat_jax.evaluation.cache import EvalCache
from wscat_jax.evaluation.evaluator import Evaluator
from wscat_jax.evaluation.identity import identify
from wscat_jax.report import page
from wscat_jax.results import ImageSet, ReportImages, Results, Scores
from wscat_jax.utils import files, hosts
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.pixels import to_float

CURVE_SCALES = (0.25, 0.5, 0.75, 1.5, 2)
NUM_REPORT_IMAGES = 128


def evaluate(
    model: LogitsFn,
    images: ArrayLike,
    labels: ArrayLike,
    *,
    epsilon: float,
    norm: str = "linf",
    bounds: Bounds = UNIT,
    attacks: str | Sequence[str] = ("fgsm", "pgd", "cw", "autoattack"),
    seed: int = 0,
    class_names: Sequence[str] | None = None,
    num_images: int = 0,
    num_slow_images: int = 0,
    num_report_images: int = 0,
    curve_scales: Sequence[float] = CURVE_SCALES,
    batch_size: int | None = None,
    cache: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    keep_adversarial: bool = False,
    on_partial: Callable[[Scores], object] = lambda scores: None,
) -> Results:
    """Measures a classifier's accuracy, clean and under attack. Call it outside `jit`.

    Args:
        model: maps float images [B, H, W, C] to logits [B, K], in inference mode.
        images: [N, H, W, C], as floats within the `bounds`, or as uint8, which is scaled to [0, 1].
        labels: class numbers [N].
        epsilon: the attacks' radius, on the scale of the `bounds`.
        norm: the norm of that radius, "linf" or "l2".
        bounds: the lowest and the highest value of a pixel.
        attacks: names from fgsm, pgd, cw, apgd_ce, apgd_targeted, fab_targeted, square,
            autoattack and nrf, as a list or joined by commas.
        seed: fixes the attacks' randomness.
        class_names: one for each logit. By default, the model's `class_names`, or else numbers.
        num_images: takes only the first so many images. 0 takes all.
        num_slow_images: a further limit for AutoAttack, its members and NRF.
        num_report_images: how many images the curve over ε and the report's pictures take. By
            default, 128 if there is a `report`, and otherwise none.
        curve_scales: the multiples of `epsilon` at which that curve is measured, besides 0 and 1.
        batch_size: the most images in one batch. It affects only speed and memory.
        cache: an `.npz` file that keeps the outcomes, so that a stopped evaluation resumes.
        report: an `.html` file to write the report to.
        keep_adversarial: whether the results also hold the attacked images.
        on_partial: is called with AutoAttack's scores on the images that it has finished so far.
    """
    threat = Threat(float(epsilon), tuple(map(float, bounds)), norm)  # type: ignore[arg-type]
    test, class_names = _checked(model, images, labels, threat, class_names)
    names = attack_names(attacks)
    if min(num_images, num_slow_images, num_report_images, batch_size or 0, *curve_scales) < 0:
        raise UserError(
            "The numbers of images, the batch size and the scales must not be negative."
        )
    scales = sorted(x for x in {0, 1, *curve_scales} if x * epsilon <= threat.largest_epsilon)
    if report:
        files.check_target(files.user_path(report), "report")
        num_report_images = num_report_images or NUM_REPORT_IMAGES
    with jax.set_mesh(None):  # The batches lie on a mesh of their own.
        batcher = Batcher(model, test.images.shape[1:], batch_size)
        identity = identify(batcher, test, threat)
        saved = EvalCache(files.run_path(cache) if cache else None, identity, seed)
        evaluator = Evaluator(batcher, test.take(slice(num_images or None)), threat, seed, saved)
        found = model_check.check_model(model, evaluator)
        forecast.announce(evaluator, names, num_slow_images or None, num_report_images, scales)
        outcomes, extras = _attack(evaluator, model, names, num_slow_images or None, on_partial)
        found += model_check.check_outcomes(evaluator, outcomes, test.labels)
        if num_report_images:
            extras |= _report_parts(evaluator, num_report_images, scales)
        pixels, labels = evaluator.examples
        results = Results(
            identity=identity,
            seed=seed,
            class_names=class_names,
            warnings=[finding.message for finding in found],
            adversarial=_adversarial_images(evaluator, outcomes) if keep_adversarial else {},
            image_set=ImageSet(image_ids(pixels), labels, pixels.shape[1:]),
            **scores.summarize(outcomes, evaluator.logits, labels, class_names),
            **extras,
        )
    if report and hosts.is_leader():
        files.write_bytes(files.user_path(report), page.render(results).encode())
    return results


def _checked(
    model: LogitsFn, images: Any, labels: Any, threat: Threat, class_names: Sequence[str] | None
) -> tuple[Examples, tuple[str, ...]]:
    images, labels = np.asarray(images), np.asarray(labels)
    is_uint8 = images.dtype == np.uint8 and threat.bounds == UNIT
    checks.check_threat(to_float(images[:0]) if is_uint8 else images, threat)
    if not len(images):
        raise UserError("There are no images to evaluate on.")
    num_classes = checks.check_logits(model, jax.ShapeDtypeStruct(images.shape, np.float32), labels)
    if class_names is None:
        class_names = getattr(model, "class_names", None) or list(map(str, range(num_classes)))
    if len(class_names) != num_classes:
        raise UserError(f"The model has {num_classes} classes, but class_names {len(class_names)}.")
    return Examples(images, labels.astype(np.int32)), tuple(map(str, class_names))


def _attack(
    evaluator: Evaluator,
    model: LogitsFn,
    names: Sequence[str],
    num_slow_images: int | None,
    on_partial: Callable[[Scores], object],
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Each attack's outcomes, and the fields of the results that only some attacks have."""

    def on_finished(survivors: np.ndarray) -> None:
        on_partial(scores.score({"autoattack": survivors}))

    outcomes = {"natural": evaluator.natural}
    extras: dict[str, Any] = {}
    for name in names:
        size = num_slow_images if ATTACKS[name].slow else None
        if name == "autoattack":
            stages = evaluator.stages(name, size, on_finished=on_finished)
            extras["autoattack_stages"] = {k: scores.percent(v) for k, v in stages.items()}
        if name != "nrf":
            outcomes[name] = evaluator.robust(name, size)
        elif nrf.applies(evaluator):
            outcomes[name], extras["nrf_distance"] = nrf.evaluate(evaluator, model, size)
    return outcomes, extras


def _report_parts(evaluator: Evaluator, num_images: int, scales: Sequence[float]) -> dict[str, Any]:
    batch, batcher = evaluator.batch(slice(num_images)), evaluator.batcher
    size, epsilon = len(batch.labels), evaluator.threat.epsilon
    low, high = evaluator.threat.bounds
    robust = np.stack([evaluator.robust("pgd", size, scale) for scale in scales])
    curve = scores.epsilon_curve([scale * epsilon for scale in scales], robust)
    views = batch.images, ATTACKS["pgd"].run(batcher, batch, lambda images: None)[0]
    has_features = hasattr(batcher.model, "logits_and_features")
    report_images = ReportImages(
        names=[f"image {row}" for row in range(size)],
        labels=batch.labels,
        images=[(view - low) / (high - low) for view in views],
        logits=[evaluator.logits_at(batch, view) for view in views],
        features=[batcher.map(_features, view) for view in views if has_features],
        confusion=scores.confusion(evaluator.logits, evaluator.examples.labels),
        robust=robust,
    )
    return {"epsilon_curve": curve, "report_images": report_images}


def _features(model: Any, images: jax.Array) -> jax.Array:
    return model.logits_and_features(images)[1]


def _adversarial_images(evaluator: Evaluator, outcomes: scores.Outcomes) -> dict[str, np.ndarray]:
    """Where AutoAttack missed an image that another attack broke, it takes that attack's."""
    names = bounded(outcomes)
    found = {name: evaluator.adversarial_images(name, len(outcomes[name])) for name in names}
    for name in names if "autoattack" in names else ():
        size = len(outcomes["autoattack"])
        missed = outcomes["autoattack"] & ~outcomes[name][:size]
        found["autoattack"][missed] = found[name][:size][missed]
    for name in names:
        batch = evaluator.batch(slice(len(found[name])))
        logits = evaluator.logits_at(batch, found[name])
        found[f"{name}_correct"] = is_correct(logits, batch.labels)
    return found
