"""Defines `evaluate`, which attacks any classifier on a test set and scores it."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from wscat_jax.attacks import variants
from wscat_jax.attacks.random_model import RandomModel
from wscat_jax.attacks.registry import bounded_names
from wscat_jax.attacks.threat import UNIT, Bounds, Threat
from wscat_jax.data import ordering
from wscat_jax.data.dataset import Examples
from wscat_jax.data.hashes import image_ids
from wscat_jax.evaluation import (
    arguments,
    attack_choice,
    attack_runs,
    attacked_images,
    forecast,
    logit_conversion,
    model_check,
    robustness,
    scores,
)
from wscat_jax.evaluation.cache import EvalCache
from wscat_jax.evaluation.evaluator import Evaluator
from wscat_jax.evaluation.identity import identify
from wscat_jax.evaluation.random_evaluator import RandomEvaluator
from wscat_jax.report import page
from wscat_jax.results import ImageSet, Results, Scores
from wscat_jax.runtime import hosts
from wscat_jax.runtime.batching import Batcher
from wscat_jax.utils import files
from wscat_jax.utils.pixels import as_floats
from wscat_jax.utils.version import versions

CURVE_SCALES = (0.25, 0.5, 0.75, 1.5, 2)
NUM_REPORT_IMAGES = 128

log = logging.getLogger(__name__)


def evaluate(
    model: Callable[..., Any],
    images: ArrayLike,
    labels: ArrayLike,
    *,
    epsilon: float,
    norm: str = "linf",
    bounds: Bounds = UNIT,
    attacks: variants.Requested = ("fgsm", "pgd", "cw", "apgd_adaptive", "autoattack"),
    eot_samples: int = 0,
    seed: int = 0,
    class_names: Sequence[str] | None = None,
    num_images: int = 0,
    num_slow_images: int = 0,
    num_pgd_images: int = 0,
    num_report_images: int = 0,
    curve_scales: Sequence[float] = CURVE_SCALES,
    batch_size: int | None = None,
    cache: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    pictures: bool = True,
    keep_adversarial: bool = False,
    is_shuffled: bool = False,
    fail_under: float | None = None,
    on_partial: Callable[[Scores], object] = lambda scores: None,
) -> Results:
    """Measures a classifier's accuracy, clean and under attack. Call it outside `jit`.

    Args:
        model: maps float images [B, H, W, C] to logits [B, K], in inference mode. It may also give
            one logit for two classes, probabilities, or its logits among other outputs.
        images: [N, H, W, C], as floats within the `bounds`, or as uint8, which is scaled to [0, 1].
            Inputs of another shape, such as [N, D], get every attack but Square, and no pictures.
        labels: class numbers [N].
        epsilon: the attacks' radius, on the scale of the `bounds`.
        norm: the norm of that radius, "linf" or "l2".
        bounds: the lowest and the highest value of a pixel, or of each channel. They are (0, 1) by
            default, and may be infinite.
        attacks: names from fgsm, pgd, cw, apgd_adaptive, apgd_short, apgd_ce, apgd_targeted,
            fab_targeted, square, autoattack and nrf, as a list or joined by commas. A name may
            state other parameters, as "pgd(num_steps=100, num_restarts=10)" does. A dict, by itself
            or in the list, names functions of your own that have the signature of `attacks.pgd`,
            or arrays that hold an attacked version of each of the `images`.
        eot_samples: above 0, the model may be random, and is called as `model(images, key)`. Each
            gradient then averages this many draws, and each image is scored on a fresh draw.
        seed: fixes the attacks' randomness.
        class_names: one for each logit. By default, the model's `class_names`, or else numbers.
        num_images: takes only a sample of this many images. 0 takes all. Every sample is the first
            images of one fixed random order, and `Results.rows_of` names them.
        num_slow_images: a further limit for AutoAttack, its members and NRF.
        num_pgd_images: a further limit for FGSM, PGD and CW, if apgd_adaptive runs too.
        num_report_images: how many images the curve over ε and the report's pictures take. By
            default, 128 if there is a `report`, and otherwise none.
        curve_scales: the multiples of `epsilon` at which that curve is measured, besides 0 and 1.
            By default they are 0.25, 0.5, 0.75, 1.5 and 2.
        batch_size: the most images in one batch. It affects only speed and memory.
        cache: an `.npz` file that keeps the outcomes, so that a stopped evaluation resumes.
        report: an `.html` file to write the report to.
        pictures: whether the report may show any of the images.
        keep_adversarial: whether the results also hold the attacked images.
        is_shuffled: says that the images are in a random order already, so that a sample takes
            the first ones. The CIFAR test images keep their order without it.
        fail_under: a percentage. The results' `gate` says whether the accuracy under AutoAttack on
            all the images reaches it. As many are attacked as it takes to know.
        on_partial: is called with AutoAttack's scores on the images that it has finished so far.

    Raises:
        ValueError: if no true figure can be given, as for a random model without `eot_samples`, or
            for a model without a gradient under an attack that needs one.
    """
    # Check the arguments, and work out which attacks run on how many images.
    test = arguments.checked_examples(images, labels, Threat(epsilon, bounds, norm))
    threat = Threat.plain(epsilon, bounds, norm)
    arguments.check_not_negative(
        num_images,
        num_slow_images,
        num_pgd_images,
        num_report_images,
        eot_samples,
        batch_size or 0,
        *curve_scales,
    )
    arguments.check_replaceable(report, cache)
    are_images = test.images.ndim == 4
    attacks_by_name, notes = attack_choice.suitable(
        variants.find(attacks, threat), is_random=eot_samples > 0, are_images=are_images
    )
    for note in notes:
        log.info("%s", note)
    arguments.check_transferred(attacks_by_name, test.images, is_shuffled=is_shuffled)
    limits = attack_choice.image_limits(attacks_by_name, num_slow_images, num_pgd_images)
    if report and not num_report_images:
        num_report_images = NUM_REPORT_IMAGES
    scales = _curve_scales(curve_scales, epsilon, threat.largest_epsilon)
    measures_robustness = bool(bounded_names(attacks_by_name)) or fail_under is not None

    # The order is the same whatever the limits are, so a cache serves other limits too.
    order = np.arange(len(test.images)) if is_shuffled else ordering.sample_order(test.images)
    rows = order[:num_images] if num_images else order

    with jax.set_mesh(None):  # The batches lie on a mesh of their own.
        # Bring the model's output to logits, and open the cache for this model and these images.
        model = arguments.with_default_key(model, test.images, eot_samples)
        logits_fn, batcher, class_names = arguments.prepare_model(
            model, test, order, class_names, batch_size
        )
        test = test._replace(labels=test.labels.astype(np.int32))
        first_images = as_floats(test.images[order[: logit_conversion.NUM_IMAGES]])
        model_check.check_repeatable(
            logits_fn,
            batcher,
            first_images,
            threat.finite_bounds(first_images),
            has_default_key=eot_samples > 0,
        )
        identity = identify(batcher, test, threat, order)
        eval_cache = EvalCache(files.run_path(cache) if cache else None, identity, seed)
        if eot_samples:
            shape = test.images.shape[1:]
            batcher = Batcher(RandomModel.of(logits_fn, shape, eot_samples), shape, batch_size)
        evaluator_type = RandomEvaluator if eot_samples else Evaluator
        evaluator = evaluator_type(batcher, test, threat, seed, eval_cache, attacks_by_name, rows)
        evaluator.drop_outdated_cache()
        eval_cache.synchronize()

        with contextlib.closing(eval_cache):  # Even a stopped evaluation saves its outcomes.
            # Refuse a model on which the attacks would mislead.
            attack_runs.restart_external(evaluator, keep_points=keep_adversarial)
            warnings, has_gradient = model_check.check_model(
                logits_fn, evaluator, needs_gradient=attack_choice.need_gradient(attacks_by_name)
            )
            if not has_gradient:
                scales = []  # The report's curve would be that of PGD.
                if measures_robustness:
                    warnings.append(model_check.NO_GRADIENT)
            if isinstance(evaluator, RandomEvaluator):
                warnings += evaluator.randomness_warnings()
            else:
                warnings += notes  # Without Square, masked gradients would go unnoticed.

            # Run the attacks.
            forecast.announce(evaluator, limits, num_report_images, scales)
            sample_size = robustness.record_sample_size(evaluator, limits)
            measured = attack_runs.run_all(evaluator, logits_fn, limits, on_partial)
            warnings += model_check.masking_warnings(evaluator, measured.outcomes)
            warnings += attack_runs.external_warnings(evaluator)

            # Run the further attacks that the report and the gate need.
            report_images = None
            epsilon_curve = None
            if num_report_images:
                report_images = attacked_images.for_report(
                    evaluator, num_report_images, scales, pictures=pictures and are_images
                )
            if report_images and scales:
                radii = [scale * threat.epsilon for scale in scales]
                epsilon_curve = scores.epsilon_curve(radii, report_images.robust)
            gate_decision = None
            if fail_under is not None:
                gate_decision = robustness.decide_gate(
                    evaluator, order, fail_under, class_names, has_gradient=has_gradient
                )

        # Combine the outcomes of all attacks, with those that the cache has from earlier ones.
        outcomes = robustness.with_strict_autoattack(measured.outcomes, evaluator)
        summary = scores.summarize(outcomes, evaluator.logits, evaluator.labels, class_names)
        adversarial = {}
        if keep_adversarial:
            adversarial = attacked_images.of_all_attacks(evaluator, outcomes)
        combined = None
        if measures_robustness:
            combined = robustness.combine(evaluator, sample_size, has_gradient=has_gradient)
            outcomes["robust"] = combined["unbroken"]
            summary.per_class["robust"] = scores.by_class(
                combined["robust"], evaluator.labels, len(class_names)
            )

    results = Results(
        accuracy=summary.overall.accuracy,
        interval=summary.overall.interval,
        num_images=summary.overall.num_images,
        identity=identity,
        seed=seed,
        eot_samples=eot_samples or None,
        class_names=class_names,
        warnings=warnings,
        per_class=summary.per_class,
        same_images=summary.same_images,
        worst_case=combined["worst_case"] if combined else None,
        headline=combined["headline"] if combined else None,
        robust=combined["robust"] if combined else None,
        gate=gate_decision,
        autoattack_stages=measured.autoattack_stages,
        nrf_distance=measured.nrf_distance,
        baseline=summary.baseline,
        by_confidence=summary.by_confidence,
        epsilon_curve=epsilon_curve,
        versions=versions(),
        outcomes=outcomes,
        adversarial=adversarial,
        image_set=_image_set(test, rows),
        report_images=report_images,
    )
    results = _in_callers_order(results, order)
    if report and hosts.is_leader():
        files.write_bytes(files.user_path(report), page.render(results).encode())
    return results


def _curve_scales(
    requested: Sequence[float], epsilon: float, largest_epsilon: float
) -> list[float]:
    """Returns 0, 1 and the requested multiples of ε in order, without any that is too large."""
    return sorted(scale for scale in {0, 1, *requested} if scale * epsilon <= largest_epsilon)


def _image_set(test: Examples, rows: np.ndarray) -> ImageSet:
    """Returns the ids and the labels of the evaluated `rows`, in the order of the final results.

    That is the caller's order if all the images were taken, and otherwise that of the sample.
    """
    images, labels = test if len(rows) == len(test.labels) else test.take(rows)
    return ImageSet(image_ids(images), labels, images.shape[1:])


def _in_callers_order(results: Results, order: np.ndarray) -> Results:
    """Returns the results with each column that covers all the images in the caller's order.

    Smaller columns stay in the `order` of sampling, and `Results.rows` names their rows.
    """
    if np.array_equal(order, np.arange(len(order))):
        return results
    places = np.argsort(order)

    def restored(column: np.ndarray) -> np.ndarray:
        """Returns a whole column in the caller's order, and a sample as it was drawn."""
        return column[places] if len(column) == len(order) else column

    sizes = list(results.num_images.values())
    if results.epsilon_curve:
        sizes.append(results.epsilon_curve["num_images"])
    largest_sample = max((size for size in sizes if size < len(order)), default=0)
    return dataclasses.replace(
        results,
        rows=order[:largest_sample].tolist() if largest_sample else None,
        outcomes={name: restored(column) for name, column in results.outcomes.items()},
        adversarial={name: restored(column) for name, column in results.adversarial.items()},
        robust=None if results.robust is None else restored(results.robust),
    )
