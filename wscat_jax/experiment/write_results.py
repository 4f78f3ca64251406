"""Evaluates a finished run, and writes its results, outcomes and report."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wscat_jax.attacks.batching import Batcher
from wscat_jax.attacks.threat import Threat
from wscat_jax.attacks.tracing import LogitsFn
from wscat_jax.data.dataset import UNLABELED, Examples
from wscat_jax.data.hashes import SeenImages, short_hashes
from wscat_jax.evaluation import profile, theory
from wscat_jax.evaluation.cache import EvalCache
from wscat_jax.evaluation.evaluate import CURVE_SCALES, evaluate
from wscat_jax.evaluation.identity import identify
from wscat_jax.evaluation.scores import percent
from wscat_jax.experiment import legacy, reading
from wscat_jax.experiment.setup import Run
from wscat_jax.experiment.workdir import NESTED, Workdir
from wscat_jax.methods import registry
from wscat_jax.models import Classifier, model_file
from wscat_jax.report import page, verdicts
from wscat_jax.results import Identity, Results, RunInfo, Scores
from wscat_jax.teachers import pseudo_labels
from wscat_jax.training import history
from wscat_jax.utils import files, hosts
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.pixels import to_float

MORE_IMAGES = (
    "Not every attack ran on all {} test images. For narrower intervals, run `wscat evaluate "
    "{}` with a larger --config.eval.num_images or --config.eval.num_slow_images. It "
    "goes on from the images that are done."
)

log = logging.getLogger(__name__)


def evaluate_run(
    run: Run,
    other_threat: Threat | None = None,
    adversarial_path: Path | None = None,
    external: tuple[LogitsFn, RunInfo] | None = None,
    curve_scales: Sequence[float] = CURVE_SCALES,
) -> Results:
    """All hosts attack the stored model, or else the `external` one. The leader writes."""
    threat, data, seed = other_threat or run.threat, run.data, run.settings.run.seed
    workdir = run.workdir.at(other_threat) if other_threat else run.workdir
    options, is_own_data = (
        dataclasses.asdict(run.settings.eval),
        run.workdir.results_dir == workdir.root,
    )
    # All that is needed is read first, so that a damaged file is named before the attacks.
    model: Any
    model, info = external or (model_file.read(workdir.model), reading.read_run_info(workdir))
    epochs, seen = history.read(workdir.history), SeenImages(np.zeros(0, np.uint64))
    if not external:
        seen = reading.read_seen_images(workdir, data if is_own_data else None)
    pseudo = files.read_arrays(workdir.pseudo_labels) if workdir.pseudo_labels.exists() else {}
    cache = (run.workdir if threat == run.threat else workdir).evaluation
    with hosts.together():
        if hosts.is_leader():
            for folder in (workdir.results_dir, cache.parent):
                folder.mkdir(exist_ok=True)
            if not external:
                legacy.upgrade_cache(
                    cache, model, data, seed, lambda: _identity(run, model, threat)
                )

    def write_partial(scores: Scores) -> None:
        if hosts.is_leader():
            content = {"seed": seed, "epsilon": threat.epsilon, **scores.to_dict()}
            files.write_json(workdir.partial_results, content)

    results = evaluate(
        model,
        *data.test,
        epsilon=threat.epsilon,
        norm=threat.norm,
        class_names=data.class_names if external else None,
        seed=seed,
        curve_scales=curve_scales,
        cache=cache,
        keep_adversarial=bool(adversarial_path),
        on_partial=write_partial,
        **{name: value for name, value in options.items() if name != "theory"},
    )
    if not hosts.is_leader():
        return results
    warnings = [*seen.warnings(data.test_hashes), *data.range_warnings]
    warnings += [*(_teacher_warnings(run) if pseudo else ()), *info.warnings, *results.warnings]
    if predictions := pseudo_labels.test_predictions(pseudo):
        correct = predictions.outcomes(data.test_hashes[:, 0], data.test.labels)
        info = _with_teacher_score(info, correct)
    assert results.report_images and results.image_set
    shown = results.report_images._replace(names=data.test_names(len(results.report_images.labels)))
    originals = short_hashes(data.test_originals(results.num_images["natural"]))
    is_same_norm = threat.norm == run.threat.norm
    own_epsilon = run.threat.epsilon if other_threat and is_same_norm and not external else None
    has_theory = run.settings.eval.theory and len(data.split.labeled)
    results = dataclasses.replace(
        results,
        run=dataclasses.replace(info, eval=options, own_epsilon=own_epsilon),
        warnings=warnings,
        theory=_theory(run, model, results, cache) if has_theory else None,
        report_images=shown,
        image_set=results.image_set._replace(originals=originals),
        profile=profile.measure(model, shown, EvalCache(cache, results.identity, seed)),
    )
    results = legacy.keep_mixed_mean(results, workdir, run.stored)
    html = page.render(results, epochs, pseudo.get("probabilities"))
    files.write_bytes(workdir.report, html.encode())
    _write(results, workdir)
    if min(results.num_images.values()) < len(data.test.labels):
        flags = f"--workdir={workdir.root}" + f" --model={info.model}" * bool(external)
        flags += f" --config.data.path={run.settings.data.path}" * (not is_own_data)
        log.info("%s", MORE_IMAGES.format(len(data.test.labels), flags))
    if workdir.results_dir == workdir.root:
        _remove_outdated(workdir)
    if adversarial_path:
        _write_adversarial(results, run, adversarial_path)
    return results


def is_up_to_date(run: Run) -> bool:
    """Whether the run's results are of its model and test images as they are now."""
    if not (run.workdir.model.exists() and run.workdir.results.exists()):
        return False
    results, model = reading.read_results(run.workdir), model_file.read(run.workdir.model)
    identity = _identity(run, model, run.threat)
    options = dataclasses.asdict(run.settings.eval)
    return (results.identity, results.info.eval) == (identity, options)


def _identity(run: Run, model: Classifier, threat: Threat) -> Identity:
    batcher = Batcher(model, run.data.dataset.image_shape, run.settings.eval.batch_size)
    return identify(batcher, run.data.test, threat)


def _write(results: Results, workdir: Workdir) -> None:
    assert results.image_set and results.profile
    ids, labels, shape, originals = results.image_set
    outcomes = {reading.OUTCOME_PREFIX + name: column for name, column in results.outcomes.items()}
    images = {"images": ids, "labels": labels, "image_shape": shape, "originals": originals}
    shown = {
        reading.PROFILE_PREFIX + name: part for name, part in results.profile._asdict().items()
    }
    files.write_arrays(workdir.outcomes, images | outcomes | shown)
    files.write_json(workdir.results, results.to_dict() | {"verdict": verdicts.verdict(results)})
    workdir.partial_results.unlink(missing_ok=True)


def _remove_outdated(workdir: Workdir) -> None:
    """Removes an earlier model's results in the nested folders. Their caches check themselves."""
    for folder in (folder for start in NESTED for folder in workdir.root.glob(f"{start}*")):
        if not (other := Workdir.of_results(folder)).results.exists():
            continue
        try:
            reading.read_results(other)
        except UserError:
            for path in (
                other.results,
                other.outcomes,
                other.report,
                workdir.curve_table,
                workdir.curve_page,
            ):
                path.unlink(missing_ok=True)


def _write_adversarial(results: Results, run: Run, path: Path) -> None:
    size = results.num_images["natural"]
    pixels, labels = run.data.test.take(slice(size))
    arrays = {"clean": to_float(pixels), "labels": labels, "class_names": results.class_names}
    arrays |= {"names": run.data.test_names(size), "rows": run.data.test_rows[:size]}
    files.write_arrays(path, {**arrays, "epsilon": results.epsilon, **results.adversarial})


def _theory(run: Run, model: Classifier, results: Results, cache: Path) -> dict[str, Any]:
    data, loss, seed = run.data, run.settings.loss, results.seed
    size = min(run.settings.eval.num_report_images, results.num_images["natural"])

    def sample(*rows: np.ndarray) -> Examples:
        shuffled = np.random.default_rng(seed).permutation(np.concatenate(rows))
        return data.dataset.train.take(shuffled[:size])

    def estimate() -> dict[str, Any]:
        images, labels = sample(data.split.labeled, data.split.unlabeled)
        return theory.estimate(
            model,
            labeled=sample(data.split.labeled),
            train=Examples(images, np.full_like(labels, UNLABELED)),
            test=data.test.take(slice(size)),
            threat=results.identity.threat,
            beta=loss.beta,
            temperature=loss.temperature,
            seed=seed,
        )

    name = f"theory on {size} at {[results.epsilon, loss.beta, loss.temperature]}"
    return EvalCache(cache, results.identity, seed).value(name, estimate)


def _with_teacher_score(info: RunInfo, correct: np.ndarray) -> RunInfo:
    accuracy, count = (percent(correct), len(correct)) if len(correct) else (None, None)
    return dataclasses.replace(info, teacher_test_accuracy=accuracy, teacher_test_num_images=count)


def _teacher_warnings(run: Run) -> list[str]:
    method, teacher = run.settings.run.method, run.settings.teacher.method
    usual = registry.METHODS[method].teacher if method in registry.DEFINED_BY_TEACHER else teacher
    warning = f"This is not the published {method}, whose teacher is {usual}: here it is {teacher}."
    return [warning] if teacher not in ("", usual) else []
