"""`evaluate`: attacks any classifier on a test set, and scores it."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from wscat_jax.attacks import checks, variants
from wscat_jax.attacks.criteria import is_correct
from wscat_jax.attacks.registry import ATTACKS, Attack, bounded
from wscat_jax.attacks.threat import UNIT, Bounds, Threat
from wscat_jax.attacks.user_attack import UserAttack
from wscat_jax.data import ordering
from wscat_jax.data.dataset import Examples
from wscat_jax.data.hashes import image_ids
from wscat_jax.evaluation import (
    forecast,
    gate,
    headline,
    logit_conversion,
    model_check,
    nrf,
    scores,
)
from wscat_jax.evaluation.cache import EvalCache, is_cache
from wscat_jax.evaluation.evaluator import Evaluator
from wscat_jax.evaluation.identity import identify
from wscat_jax.report import page
from wscat_jax.results import ImageSet, ReportImages, Results, Scores
from wscat_jax.runtime import hosts
from wscat_jax.runtime.batching import Batcher
from wscat_jax.runtime.tracing import LogitsFn
from wscat_jax.utils import files, own_files
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.logit_names import by_logit
from wscat_jax.utils.pixels import to_float
from wscat_jax.utils.version import versions

CURVE_SCALES = (0.25, 0.5, 0.75, 1.5, 2)
NUM_REPORT_IMAGES = 128
NUM_GUESS_IMAGES = 256  # That check a guess of which output holds the logits.


def evaluate(
    model: LogitsFn,
    images: ArrayLike,
    labels: ArrayLike,
    *,
    epsilon: float,
    norm: str = "linf",
    bounds: Bounds = UNIT,
    attacks: variants.Requested = ("fgsm", "pgd", "cw", "apgd_short", "autoattack"),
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
        labels: class numbers [N].
        epsilon: the attacks' radius, on the scale of the `bounds`.
        norm: the norm of that radius, "linf" or "l2".
        bounds: the lowest and the highest value of a pixel, or of each channel.
        attacks: names from fgsm, pgd, cw, apgd_short, apgd_ce, apgd_targeted, fab_targeted,
            square, autoattack and nrf, as a list or joined by commas. A name may state other
            parameters, as "pgd(num_steps=100, num_restarts=10)" does. A dict, by itself or in the
            list, names functions of your own that have the signature of `attacks.pgd`.
        seed: fixes the attacks' randomness.
        class_names: one for each logit. By default, the model's `class_names`, or else numbers.
        num_images: takes only a sample of so many images. 0 takes all. Every sample is the first
            images of one fixed random order, and `Results.rows_of` names them.
        num_slow_images: a further limit for AutoAttack, its members and NRF.
        num_pgd_images: a further limit for FGSM, PGD and CW, which holds if apgd_short runs too.
        num_report_images: how many images the curve over ε and the report's pictures take. By
            default, 128 if there is a `report`, and otherwise none.
        curve_scales: the multiples of `epsilon` at which that curve is measured, besides 0 and 1.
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
        ValueError: if no true figure can be given, as for a random model, or one with no gradient.
    """
    test = _checked(images, labels, Threat(epsilon, bounds, norm))
    threat = Threat.plain(epsilon, bounds, norm)
    chosen = variants.find(attacks, threat)
    limits = num_images, num_slow_images, num_pgd_images, num_report_images
    if min(*limits, batch_size or 0, *curve_scales) < 0:
        raise UserError(
            "The numbers of images, the batch size and the scales must not be negative."
        )
    scales = sorted(x for x in {0, 1, *curve_scales} if x * epsilon <= threat.largest_epsilon)
    if report:
        own_files.check_replaceable(files.user_path(report), "report", own_files.is_page)
        num_report_images = num_report_images or NUM_REPORT_IMAGES
    if cache and not own_files.may_replace(files.run_path(cache), is_cache):
        raise UserError(f"{cache} exists, and is no cache of an evaluation. Give another name.")
    sizes = {name: _limit(name, chosen, num_slow_images, num_pgd_images) for name in chosen}
    with jax.set_mesh(None):  # The batches lie on a mesh of their own.
        # The order is the same whatever the limits are, so a cache serves other limits too.
        order = np.arange(len(test.images)) if is_shuffled else ordering.sample_order(test.images)
        model, batcher, class_names = _with_logits(model, test, order, class_names, batch_size)
        test, extras = test._replace(labels=test.labels.astype(np.int32)), dict[str, Any]()
        identity = identify(batcher, test, threat, order)
        saved = EvalCache(files.run_path(cache) if cache else None, identity, seed)
        taken = order[: num_images or None]
        evaluator = Evaluator(batcher, test, threat, seed, saved, chosen, taken)
        evaluator.drop_outdated_cache()
        saved.synchronize()
        own = [attack.run for attack in chosen.values() if isinstance(attack.run, UserAttack)]
        is_attacked = bool(bounded(chosen)) or fail_under is not None
        needs_gradients = is_attacked or bool(num_report_images)
        with contextlib.closing(saved):
            for attack in own:  # Its code may have changed, which no identity shows.
                saved.restart(evaluator.column_names(attack.name)[attack.name])
                attack.keeps_images = keep_adversarial
            warnings = model_check.check_model(model, evaluator, needs_gradients=needs_gradients)
            forecast.announce(evaluator, sizes, num_report_images, scales)
            sample_size = _fix_sample_size(evaluator, sizes)
            outcomes = _attack(evaluator, model, sizes, on_partial, extras)
            warnings += model_check.check_outcomes(evaluator, outcomes)
            for attack in own:  # Each host has counted only among the images that it attacked.
                attack.num_outside = int(hosts.gather([attack.num_outside]).sum())
                warnings += attack.warnings()
            if num_report_images:
                extras |= _report_parts(evaluator, num_report_images, scales, pictures)
            if fail_under is not None:
                whole = dataclasses.replace(evaluator, order=order)
                baseline = scores.baseline(evaluator.labels, class_names)["accuracy"]
                beats_baseline = scores.wilson_interval(evaluator.natural)[0] > baseline
                extras["gate"] = gate.decide(whole, fail_under, beats_baseline=beats_baseline)
        natural, columns = evaluator.natural, evaluator.columns()
        if is_attacked:
            extras |= headline.estimate(natural, columns, sample_size)
        if "autoattack" in outcomes:  # What any attack broke is not robust, even if it missed that.
            size = len(outcomes["autoattack"])
            outcomes["autoattack"] = headline.unbroken(natural, columns)[:size]
        results = Results(
            identity=identity,
            seed=seed,
            class_names=class_names,
            warnings=warnings,
            versions=versions(),
            adversarial=_adversarial_images(evaluator, outcomes) if keep_adversarial else {},
            image_set=_image_set(test, taken),
            **scores.summarize(outcomes, evaluator.logits, evaluator.labels, class_names),
            **extras,
        )
    results = _in_callers_order(results, order)
    if report and hosts.is_leader():
        files.write_bytes(files.user_path(report), page.render(results).encode())
    return results


def _image_set(test: Examples, taken: np.ndarray) -> ImageSet:
    """Returns what stands for the images of the natural column, in that column's final order."""
    pixels, labels = test if len(taken) == len(test.labels) else test.take(taken)
    return ImageSet(image_ids(pixels), labels, pixels.shape[1:])


def _in_callers_order(results: Results, order: np.ndarray) -> Results:
    """Puts the columns that cover all the images back in order, and names the rows of samples."""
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
        rows=order[:largest_sample].tolist() or None,
        outcomes={name: restored(column) for name, column in results.outcomes.items()},
        adversarial={name: restored(column) for name, column in results.adversarial.items()},
        robust=None if results.robust is None else restored(results.robust),
    )


def _checked(images: Any, labels: Any, threat: Threat) -> Examples:
    images = np.asarray(images)
    is_uint8 = images.dtype == np.uint8 and all(map(np.array_equal, threat.bounds, UNIT))
    checks.check_threat(to_float(images[:0]) if is_uint8 else images, threat)
    if not len(images):
        raise UserError("There are no images to evaluate on.")
    return Examples(images, np.asarray(labels))


def _with_logits(
    model: Any,
    test: Examples,
    order: np.ndarray,
    class_names: Sequence[str] | None,
    batch_size: int | None,
) -> tuple[LogitsFn, Batcher, tuple[str, ...]]:
    """Returns the model as a `logits_fn` that fits the labels, its batcher, and its class names.

    The first images in the `order` show what its output is.
    """
    if class_names is None:
        class_names = getattr(model, "class_names", None)
    names = by_logit(class_names, "class_names")
    expected = len(names) or max(len(np.unique(test.labels)), 2)
    first = test.images[order[: logit_conversion.NUM_IMAGES]]
    logits_fn, batcher = logit_conversion.as_logits(model, first, expected, batch_size)
    images = jax.ShapeDtypeStruct(test.images.shape, np.float32)
    num_classes = checks.check_logits(logits_fn, images, test.labels)
    if len(names) not in (0, num_classes):
        raise UserError(f"The model has {num_classes} classes, but class_names {len(names)}.")
    if logits_fn is not model and logit_conversion.guessed_choice(logits_fn):
        sample = test.take(order[:NUM_GUESS_IMAGES])
        logit_conversion.check_rivals(logits_fn, *sample)
        if not names:  # Else their number has decided.
            logit_conversion.check_borne_out(logits_fn, *sample, num_classes)
    return logits_fn, batcher, names or tuple(map(str, range(num_classes)))


def _limit(
    name: str, chosen: Mapping[str, Attack], num_slow_images: int, num_pgd_images: int
) -> int | None:
    if chosen[name].slow:
        return num_slow_images or None
    is_limited = variants.family(name) in ("fgsm", "pgd", "cw") and "apgd_short" in chosen
    return (num_pgd_images or None) if is_limited else None


def _fix_sample_size(evaluator: Evaluator, sizes: Mapping[str, int | None]) -> int:
    """The most images that AutoAttack has been asked to take. A gate may have taken it further."""
    asked = len(evaluator.natural[: sizes.get("autoattack", 0)])
    so_far = evaluator.cache.length([*evaluator.column_names("autoattack").values()][-1])
    return evaluator.cache.largest("sample size", asked, first=so_far)


def _attack(
    evaluator: Evaluator,
    model: LogitsFn,
    sizes: Mapping[str, int | None],
    on_partial: Callable[[Scores], object],
    extras: dict[str, Any],
) -> dict[str, np.ndarray]:
    """Each attack's outcomes. The fields that only some attacks have are added to the `extras`."""

    def on_finished(survivors: np.ndarray) -> None:
        unbroken = headline.unbroken(survivors, evaluator.columns())
        on_partial(scores.score({"autoattack": unbroken}))

    outcomes = {"natural": evaluator.natural}
    for name, size in sizes.items():
        if name == "autoattack":
            stages = evaluator.stages(name, size, on_finished=on_finished)
            extras["autoattack_stages"] = {k: scores.percent(v) for k, v in stages.items()}
        if name != "nrf":
            outcomes[name] = evaluator.robust(name, size)
        elif nrf.applies(evaluator):
            outcomes[name], extras["nrf_distance"] = nrf.evaluate(evaluator, model, size)
    return outcomes


def _report_parts(
    evaluator: Evaluator, num_images: int, scales: Sequence[float], pictures: bool
) -> dict[str, Any]:
    batch, batcher = evaluator.batch(slice(num_images)), evaluator.batcher
    size, epsilon = len(batch.labels), evaluator.threat.epsilon
    low, high = map(np.float32, evaluator.threat.bounds)
    robust = np.stack([evaluator.robust("pgd", size, scale) for scale in scales])
    curve = scores.epsilon_curve([scale * epsilon for scale in scales], robust)
    views = batch.images, ATTACKS["pgd"].run(batcher, batch, lambda images: None)[0]
    num_pictures = size if pictures else 0
    has_features = hasattr(batcher.model, "logits_and_features")
    report_images = ReportImages(
        names=[f"image {row}" for row in evaluator.rows[:num_pictures]],
        labels=batch.labels,
        images=[(view[:num_pictures] - low) / (high - low) for view in views],
        logits=[evaluator.logits_at(batch, view) for view in views],
        features=[batcher.map(_features, view) for view in views if has_features],
        confusion=scores.confusion(evaluator.logits, evaluator.labels),
        robust=robust,
    )
    return {"epsilon_curve": curve, "report_images": report_images}


def _features(model: Any, images: jax.Array) -> jax.Array:
    return model.logits_and_features(images)[1]


def _adversarial_images(evaluator: Evaluator, outcomes: scores.Outcomes) -> dict[str, np.ndarray]:
    """Where AutoAttack missed an image that another attack broke, it takes that attack's."""
    names = bounded(outcomes)
    found = {name: evaluator.adversarial_images(name, len(outcomes[name])) for name in names}
    others = evaluator.columns() if "autoattack" in names else {}
    for name in filter(others.__contains__, {**ATTACKS, **evaluator.attacks}):
        column = others[name][: len(outcomes["autoattack"])]
        if len(rows := np.flatnonzero(others["autoattack"][: len(column)] & ~column)):
            found["autoattack"][rows] = evaluator.adversarial_images(name, len(column))[rows]
    for name in names:
        batch = evaluator.batch(slice(len(found[name])))
        logits = evaluator.logits_at(batch, found[name])
        found[f"{name}_correct"] = is_correct(logits, batch.labels)
    return found
