"""Evaluates a finished run, and writes its results, outcomes and report."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wscat_jax.attacks.threat import Threat
from wscat_jax.data.dataset import UNLABELED, Examples
from wscat_jax.data.hashes import SeenImages, short_hashes
from wscat_jax.evaluation import profile, theory
from wscat_jax.evaluation.cache import EvalCache
from wscat_jax.evaluation.evaluate import CURVE_SCALES, evaluate
from wscat_jax.evaluation.identity import identify
from wscat_jax.evaluation.scores import percent
from wscat_jax.methods import registry
from wscat_jax.models import Classifier, model_file
from wscat_jax.pipeline import outdated
from wscat_jax.pipeline.resolved_run import Run
from wscat_jax.report import page, radii, verdicts
from wscat_jax.results import Identity, Results, RunInfo, Scores
from wscat_jax.runtime import hosts
from wscat_jax.runtime.batching import Batcher
from wscat_jax.teachers import pseudo_labels
from wscat_jax.training import history
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.pixels import to_float
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir
from wscat_jax.workdir.stored_run import OUTCOME_PREFIX, PROFILE_PREFIX

MORE_IMAGES = (
    "Not every attack ran on all {} test images. For narrower intervals, run `wscat evaluate "
    "{}` with a larger --config.eval.num_images or --config.eval.num_slow_images. It "
    "goes on from the images that are done."
)

log = logging.getLogger(__name__)


class Subject(NamedTuple):
    """What is evaluated: a model, on a run's test images and into that run's folder."""

    run: Run
    model: Any
    info: RunInfo
    seen: SeenImages = SeenImages()
    is_external: bool = False  # Whether the model stays where it is, outside the work directory.

    @classmethod
    def of(cls, run: Run) -> "Subject":
        """A finished run's own model."""
        stored = open_run(run.workdir)
        if run.workdir.is_main:  # Its data may have moved.
            stored = dataclasses.replace(stored, config=run.config)
        return cls(run, model_file.read(run.workdir.model), stored.info(), stored.seen_images())


def evaluate_run(
    subject: Subject,
    other_threat: Threat | None = None,
    adversarial_path: Path | None = None,
    curve_scales: Sequence[float] = CURVE_SCALES,
    fail_under: float | None = None,
) -> Results:
    """All hosts attack, and the leader writes."""
    run, seed = subject.run, subject.run.settings.seed
    threat = other_threat or run.threat
    workdir = run.workdir.at(other_threat) if other_threat else run.workdir
    run.data.check_testable(is_external=bool(run.config.weights))
    # All that is needed is read first, so that a damaged file is named before the attacks.
    epochs = history.read(workdir.history)
    pseudo = files.read_arrays(workdir.pseudo_labels) if workdir.pseudo_labels.exists() else {}
    cache = (run.workdir if threat == run.threat else workdir).evaluation
    with hosts.together():
        if hosts.is_leader():
            for place in (workdir, Workdir(workdir.root, cache.parent)):
                place.check_own_results()
                place.results_dir.mkdir(exist_ok=True)

    def write_partial(scores: Scores) -> None:
        if hosts.is_leader():
            content = {"seed": seed, "epsilon": threat.epsilon, **scores.to_dict()}
            files.write_json(workdir.partial_results, content)

    try:
        results = evaluate(
            subject.model,
            *run.data.test,
            epsilon=threat.epsilon,
            norm=threat.norm,
            class_names=run.data.class_names if subject.is_external else None,
            seed=seed,
            curve_scales=curve_scales,
            cache=cache,
            keep_adversarial=bool(adversarial_path),
            is_shuffled=True,
            fail_under=fail_under,
            on_partial=write_partial,
            **{name: value for name, value in vars(run.settings.eval).items() if name != "theory"},
        )
    except UserError:  # If the model is refused because it has changed, its old figures must go.
        with contextlib.suppress(UserError):
            identity = _identify(subject.model, run, threat)
            if hosts.is_leader():
                outdated.remove(workdir, identity)
        raise
    if not hosts.is_leader():
        return results
    results = _with_run(results, subject, pseudo, cache, is_other_threat=bool(other_threat))
    outdated.remove(workdir, results.identity)
    files.write_bytes(
        workdir.report, page.render(results, epochs, pseudo.get("probabilities")).encode()
    )
    _write(results, workdir)
    _offer_more_images(results, subject)
    if adversarial_path:
        _write_adversarial(results, run, adversarial_path)
    return results


def write_curve(curve: Sequence[Results], workdir: Workdir) -> None:
    """Writes the table and the page of one model's results at several radii."""
    workdir.check_own_results()
    workdir.results_dir.mkdir(exist_ok=True)
    files.write_bytes(workdir.curve_table, f"{radii.as_text(curve, 'csv')}\n".encode())
    files.write_bytes(workdir.curve_page, radii.render(curve).encode())


def is_up_to_date(run: Run) -> bool:
    """Whether the run's results are of its model and test images as they are now."""
    if not (run.workdir.model.exists() and run.workdir.results.exists()):
        return False
    results, model = open_run(run.workdir).results(), model_file.read(run.workdir.model)
    identity = _identify(model, run, run.threat)
    is_same = (results.identity, results.info.eval) == (identity, vars(run.settings.eval))
    return is_same and not results.is_false


def _identify(model: Any, run: Run, threat: Threat) -> Identity:
    """Returns the identity that an evaluation of the model on the run's test images would have."""
    batcher = Batcher(model, run.data.test.images.shape[1:], run.settings.eval.batch_size)
    return identify(batcher, run.data.test, threat)


def _with_run(
    results: Results,
    subject: Subject,
    pseudo: dict[str, np.ndarray],
    cache: Path,
    *,
    is_other_threat: bool,
) -> Results:
    """Adds what `evaluate` cannot know: the model's training, its teacher and the images' names."""
    run, model, info, seen, is_external = subject
    data, teacher_warnings = run.data, _teacher_warnings(run) if pseudo else []
    warnings = [*seen.warnings, *data.range_warnings, *teacher_warnings]
    if predictions := pseudo_labels.test_predictions(pseudo):
        hashes, labels = data.test_hashes[:, 0], data.test.labels
        if run.settings.teacher.method == "classifier":  # It may have trained on any in train/.
            is_new = ~np.isin(hashes, data.pixel_hashes[: len(data.dataset.train.labels)])
            hashes, labels = hashes[is_new], labels[is_new]
        info = _with_teacher_score(info, predictions.outcomes(hashes, labels))
    assert results.report_images and results.image_set
    shown = results.report_images._replace(names=data.test_names(len(results.report_images.names)))
    originals = short_hashes(data.test_originals(results.num_images["natural"]))
    is_other_radius = is_other_threat and results.identity.threat.norm == run.threat.norm
    own_epsilon = run.threat.epsilon if is_other_radius and not is_external else None
    has_theory = run.settings.eval.theory and len(data.split.labeled)
    return dataclasses.replace(
        results,
        run=dataclasses.replace(
            info.without_paths(),
            eval=dataclasses.asdict(run.settings.eval),
            own_epsilon=own_epsilon,
            left_out=data.left_out or None,
        ),
        warnings=[*warnings, *info.warnings, *results.warnings],
        theory=_theory(run, model, results, cache) if has_theory else None,
        report_images=shown,
        image_set=results.image_set._replace(originals=originals),
        profile=profile.measure(model, shown, EvalCache(cache, results.identity, results.seed)),
    )


def _offer_more_images(results: Results, subject: Subject) -> None:
    run, total = subject.run, len(subject.run.data.test.labels)
    if min(results.num_images.values()) < total:
        flags = (
            f"--workdir={run.workdir.root}" + f" --model={run.config.weights}" * subject.is_external
        )
        flags += f" --config.data.path={run.settings.data.path}" * (not run.workdir.is_main)
        log.info("%s", MORE_IMAGES.format(total, flags))


def _write(results: Results, workdir: Workdir) -> None:
    assert results.image_set and results.profile
    ids, labels, shape, originals = results.image_set
    outcomes = {OUTCOME_PREFIX + name: column for name, column in results.outcomes.items()}
    images = {"images": ids, "labels": labels, "image_shape": shape, "originals": originals}
    shown = {PROFILE_PREFIX + name: part for name, part in results.profile._asdict().items()}
    robust = {} if results.robust is None else {"robust": results.robust}
    files.write_arrays(workdir.outcomes, images | outcomes | shown | robust)
    files.write_json(workdir.results, results.to_dict() | {"verdict": verdicts.verdict(results)})
    workdir.partial_results.unlink(missing_ok=True)


def _write_adversarial(results: Results, run: Run, path: Path) -> None:
    size = results.num_images["natural"]
    pixels, labels = run.data.test.take(slice(size))
    arrays = {"clean": to_float(pixels), "labels": labels, "class_names": results.class_names}
    arrays |= {"names": run.data.test_names(size), "rows": run.data.test_rows[:size]}
    files.write_arrays(path, {**arrays, "epsilon": results.epsilon, **results.adversarial})


def _theory(run: Run, model: Classifier, results: Results, cache: Path) -> dict[str, Any]:
    data, train, seed = run.data, run.settings.train, results.seed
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
            beta=train.beta,
            temperature=train.temperature,
            seed=seed,
        )

    name = f"theory on {size} at {[results.epsilon, train.beta, train.temperature]}"
    return EvalCache(cache, results.identity, seed).value(name, estimate)


def _with_teacher_score(info: RunInfo, correct: np.ndarray) -> RunInfo:
    accuracy, count = (percent(correct), len(correct)) if len(correct) else (None, None)
    return dataclasses.replace(info, teacher_test_accuracy=accuracy, teacher_test_num_images=count)


def _teacher_warnings(run: Run) -> list[str]:
    method, teacher = run.settings.method, run.settings.teacher.method
    usual = registry.METHODS[method].teacher if method in registry.DEFINED_BY_TEACHER else teacher
    warning = f"This is not the published {method}, whose teacher is {usual}: here it is {teacher}."
    return [warning] if teacher not in ("", usual) else []
