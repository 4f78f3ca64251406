"""Completes the results of `evaluate` with what only a run knows, such as how it was trained."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from wscat_jax.data.dataset import UNLABELED, Examples
from wscat_jax.data.hashes import short_hashes
from wscat_jax.evaluation import profile, theory
from wscat_jax.evaluation.cache import EvalCache
from wscat_jax.evaluation.scores import percent
from wscat_jax.methods import registry
from wscat_jax.pipeline.evaluated_model import EvaluatedModel
from wscat_jax.pipeline.run import Run
from wscat_jax.results import Results, RunInfo
from wscat_jax.teachers import pseudo_labels


def add_to(
    results: Results,
    model: EvaluatedModel,
    pseudo_label_arrays: Mapping[str, np.ndarray],
    cache_path: Path,
    *,
    is_other_threat: bool,
) -> Results:
    """Returns the results with the model's training, its teacher's score and the images' names.

    It also measures the model's size and latency and, if the config asks, the paper's bounds.

    Args:
        results: as `evaluate` returns them.
        model: the model that they are of.
        pseudo_label_arrays: the content of the run's `pseudo_labels.npz`, or nothing.
        cache_path: the evaluation's cache, which keeps the further measurements too.
        is_other_threat: whether the results are for a threat that was asked for besides the run's.
    """
    assert results.report_images and results.image_set
    run, data = model.run, model.run.data

    warnings = [*model.seen_images.warnings, *data.range_warnings]
    if pseudo_label_arrays:
        warnings += _teacher_warnings(run)
    warnings += [*model.info.warnings, *results.warnings]

    is_other_radius = is_other_threat and results.identity.threat.norm == run.threat.norm
    info = dataclasses.replace(
        _with_teacher_test_score(model.info, run, pseudo_label_arrays).without_paths(),
        eval=dataclasses.asdict(run.settings.eval),
        own_epsilon=run.threat.epsilon if is_other_radius and not model.is_external else None,
        left_out=data.left_out or None,
    )

    names = data.test_names(len(results.report_images.names))
    report_images = results.report_images._replace(names=names)
    original_hashes = short_hashes(data.test_originals(results.num_images["natural"]))
    cache = EvalCache(cache_path, results.identity, results.seed)
    bounds = None
    if run.settings.eval.theory and len(data.split.labeled):
        bounds = _estimate_bounds(model, results, cache)
    return dataclasses.replace(
        results,
        run=info,
        warnings=warnings,
        theory=bounds,
        report_images=report_images,
        image_set=results.image_set._replace(originals=original_hashes),
        profile=profile.measure(model.logits_fn, report_images, cache),
    )


def _with_teacher_test_score(
    info: RunInfo, run: Run, pseudo_label_arrays: Mapping[str, np.ndarray]
) -> RunInfo:
    """Returns `info` with the teacher's accuracy on those test images that it has predicted."""
    predictions = pseudo_labels.predictions_on_test(pseudo_label_arrays)
    if not predictions:
        return info
    data = run.data
    hashes, labels = data.test_hashes[:, 0], data.test.labels
    if run.settings.teacher.method == "classifier":  # It may have trained on any image in train/.
        is_new = ~np.isin(hashes, data.pixel_hashes[: len(data.dataset.train.labels)])
        hashes, labels = hashes[is_new], labels[is_new]
    is_correct = predictions.outcomes(hashes, labels)
    if not len(is_correct):
        return dataclasses.replace(info, teacher_test_accuracy=None, teacher_test_num_images=None)
    return dataclasses.replace(
        info, teacher_test_accuracy=percent(is_correct), teacher_test_num_images=len(is_correct)
    )


def _teacher_warnings(run: Run) -> list[str]:
    """Returns a warning if the run has a published method's name, but not that method's teacher."""
    method, teacher = run.settings.method, run.settings.teacher.method
    if method not in registry.DEFINED_BY_TEACHER:
        return []
    published = registry.METHODS[method].teacher
    if teacher in ("", published):
        return []
    return [
        f"This is not the published {method}, whose teacher is {published}: here it is {teacher}."
    ]


def _estimate_bounds(model: EvaluatedModel, results: Results, cache: EvalCache) -> dict[str, Any]:
    """Returns the terms of the paper's bounds, estimated on samples of the run's images."""
    settings, data, seed = model.run.settings, model.run.data, results.seed
    beta, temperature = settings.train.beta, settings.train.temperature
    size = min(settings.eval.num_report_images, results.num_images["natural"])

    def sample(rows: np.ndarray) -> Examples:
        shuffled = np.random.default_rng(seed).permutation(rows)
        return data.dataset.train.take(shuffled[:size])

    def estimate() -> dict[str, Any]:
        images, labels = sample(np.concatenate([data.split.labeled, data.split.unlabeled]))
        return theory.estimate(
            model.logits_fn,
            labeled=sample(data.split.labeled),
            train=Examples(images, np.full_like(labels, UNLABELED)),
            test=data.test.take(slice(size)),
            threat=results.identity.threat,
            beta=beta,
            temperature=temperature,
            seed=seed,
        )

    name = f"theory on {size} at {[results.epsilon, beta, temperature]}"
    return cache.value(name, estimate)
