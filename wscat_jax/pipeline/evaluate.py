"""Attacks a model on a run's test images, under one threat or several, and stores the results."""

import contextlib
import dataclasses
import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wscat_jax.attacks.threat import Threat
from wscat_jax.evaluation.evaluate import CURVE_SCALES, evaluate
from wscat_jax.evaluation.identity import identify
from wscat_jax.models import model_file
from wscat_jax.pipeline import outdated, run_details, transfer_file, write_results
from wscat_jax.pipeline.evaluated_model import EvaluatedModel
from wscat_jax.pipeline.run import Run
from wscat_jax.report import robust_figure
from wscat_jax.results import Identity, Results, Scores
from wscat_jax.runtime import hosts
from wscat_jax.runtime.batching import Batcher
from wscat_jax.settings import EvalSettings
from wscat_jax.training import history
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir

MORE_IMAGES = (
    "Not every attack ran on all {} test images. For narrower intervals, run `{}` with a larger "
    "--config.eval.num_images or --config.eval.num_slow_images. It goes on from the images that "
    "are done."
)
STRONGER_ATTACK = (
    "AutoAttack's sample held images that the quicker attacks had missed. This command runs the "
    "attack that broke them on all the images:\n{} {}"
)

log = logging.getLogger(__name__)


def evaluate_threats(
    model: EvaluatedModel,
    threats: Sequence[Threat] = (),
    adversarial_path: Path | None = None,
    fail_under: float | None = None,
    transfer_path: Path | None = None,
) -> list[tuple[Workdir, Results]]:
    """Locks the work directory, evaluates the model under each threat, and writes the results.

    Under other threats or on other test images, a run's own results stay as they are. Several
    threats also give a table and a page of the accuracy by radius.

    Args:
        model: what to evaluate.
        threats: the threats to measure. If there are none, the run's own is measured.
        adversarial_path: as for `evaluate_model`.
        fail_under: as for `evaluate_model`.
        transfer_path: a file of images that were attacked elsewhere, to score as further columns.

    Returns:
        For each threat, the folder that holds its results, and those results.
    """
    run = model.run
    # None stands for the run's own threat, whose results need no folder of their own.
    other_threats: list[Threat | None] = []
    for threat in threats or [run.threat]:
        is_own = not threats or (model.is_external and threat == run.threat)
        other_threats.append(None if is_own else threat)
    is_curve = len(other_threats) > 1

    with hosts.together():
        run.check_same()
        transferred = {}
        if transfer_path:
            test_images = run.data.test.images[: run.settings.eval.num_images or None]
            transferred = transfer_file.read(transfer_path, test_images)
        for other in other_threats:
            if other:
                run.workdir.at(other).check_own_results()
    evaluations = []
    with run.lock():
        if model.is_external or (not threats and run.workdir.is_main):
            run.register()
        for number, other in enumerate(other_threats, 1):
            if is_curve:
                epsilon = (other or run.threat).describe()
                log.info("Radius %d of %d: epsilon %s", number, len(other_threats), epsilon)
            # The threats make one curve together, so each report need not have its own.
            curve_scales = () if other and is_curve else CURVE_SCALES
            results = evaluate_model(
                model, other, adversarial_path, curve_scales, fail_under, transferred
            )
            evaluations.append((run.workdir.at(other) if other else run.workdir, results))
        if is_curve and hosts.is_leader():
            write_results.write_curve([results for _, results in evaluations], run.workdir)
    return evaluations


def evaluate_model(
    model: EvaluatedModel,
    other_threat: Threat | None = None,
    adversarial_path: Path | None = None,
    curve_scales: Sequence[float] = CURVE_SCALES,
    fail_under: float | None = None,
    transferred: Mapping[str, np.ndarray] | None = None,
) -> Results:
    """Attacks the model under one threat, writes its results and report, and returns the results.

    All hosts attack, and the leader writes. The caller must hold the work directory's lock.

    Args:
        model: what to evaluate.
        other_threat: replaces the run's own threat. The results then get a folder of their own.
        adversarial_path: the file to save the adversarial images in, if they are wanted.
        curve_scales: the multiples of ε at which the report's curve is measured.
        fail_under: the robust accuracy, in percent, that the results' gate asks for.
        transferred: attacked versions of the first test images, by the name of their column.
    """
    run = model.run
    seed, eval_settings = run.settings.seed, run.settings.eval
    threat = other_threat or run.threat
    workdir = run.workdir.at(other_threat) if other_threat else run.workdir
    cache_dir = run.workdir if threat == run.threat else workdir
    run.data.check_testable(is_external=bool(run.config.weights))

    # All that is needed is read first, so that a damaged file is named before the attacks.
    epochs = history.read(workdir.history)
    pseudo_label_arrays = {}
    if workdir.pseudo_labels.exists():
        pseudo_label_arrays = files.read_arrays(workdir.pseudo_labels)
    with hosts.together():
        if hosts.is_leader():
            write_results.prepare_folder(workdir)
            write_results.prepare_folder(cache_dir)

    if eval_settings.eot_samples and not model.is_external:
        log.info("eval.eot_samples is not read, since this model is not random.")

    def write_partial(scores: Scores) -> None:
        if hosts.is_leader():
            write_results.write_partial(scores, seed, threat.epsilon, workdir)

    try:
        results = evaluate(
            model.logits_fn,
            run.data.test.images,
            run.data.test.labels,
            epsilon=threat.epsilon,
            norm=threat.norm,
            attacks=[eval_settings.attacks, transferred or {}],
            eot_samples=eval_settings.eot_samples if model.is_external else 0,
            seed=seed,
            class_names=run.data.class_names if model.is_external else None,
            num_images=eval_settings.num_images,
            num_slow_images=eval_settings.num_slow_images,
            num_pgd_images=eval_settings.num_pgd_images,
            num_report_images=eval_settings.num_report_images,
            curve_scales=curve_scales,
            batch_size=eval_settings.batch_size,
            cache=cache_dir.evaluation,
            pictures=eval_settings.pictures,
            keep_adversarial=bool(adversarial_path),
            is_shuffled=True,
            fail_under=fail_under,
            on_partial=write_partial,
        )
    except UserError:  # If the model is refused because it has changed, its old figures must go.
        with contextlib.suppress(UserError):
            identity = _identify(model.logits_fn, run, threat)
            if hosts.is_leader():
                outdated.remove(workdir, identity)
        raise
    if not hosts.is_leader():
        return results

    results = run_details.add_to(
        results,
        model,
        pseudo_label_arrays,
        cache_dir.evaluation,
        is_other_threat=bool(other_threat),
    )
    outdated.remove(workdir, results.identity)
    write_results.write_report(results, epochs, pseudo_label_arrays.get("probabilities"), workdir)
    write_results.write_scores_and_outcomes(results, workdir)
    _offer_more_images(results, model, other_threat)
    if adversarial_path:
        write_results.write_adversarial(results, run.data, adversarial_path)
    return results


def is_up_to_date(run: Run) -> bool:
    """Returns whether the run has results for its present model, test images and `eval` keys."""
    if not (run.workdir.model.exists() and run.workdir.results.exists()):
        return False
    results = open_run(run.workdir).results()
    identity = _identify(model_file.read(run.workdir.model), run, run.threat)
    # A key that the results do not list was added after they were written, and had its default.
    stored_keys = dataclasses.asdict(EvalSettings()) | dict(results.info.eval or {})
    has_same_keys = bool(results.info.eval) and stored_keys == dataclasses.asdict(run.settings.eval)
    return results.identity == identity and has_same_keys and not results.is_withheld


def _identify(logits_fn: Any, run: Run, threat: Threat) -> Identity:
    """Returns fingerprints of the model and of the run's test images, together with the threat.

    Stored results still hold only if they have this same identity.
    """
    batcher = Batcher(logits_fn, run.data.test.images.shape[1:], run.settings.eval.batch_size)
    return identify(batcher, run.data.test, threat)


def _offer_more_images(
    results: Results, model: EvaluatedModel, other_threat: Threat | None
) -> None:
    """Logs the command that evaluates more test images, if an attack has taken only a sample."""
    command = _evaluate_command(model, other_threat)
    num_test_images = len(model.run.data.test.labels)
    if robust_figure.follow_up_attacks(results):
        log.info("%s", STRONGER_ATTACK.format(command, robust_figure.follow_up_flags(results)))
    elif min(results.num_images.values()) < num_test_images:
        log.info("%s", MORE_IMAGES.format(num_test_images, command))


def _evaluate_command(model: EvaluatedModel, other_threat: Threat | None) -> str:
    """Returns the command that evaluates the model again, on the same images and at this threat."""
    run = model.run
    words = ["wscat", "evaluate", f"--workdir={run.workdir.root}"]
    if model.is_external:
        words.append(f"--model={run.config.weights}")
    if not run.workdir.is_main:
        words.append(f"--config.data.path={run.settings.data.path}")
    if other_threat:
        words.append(f"--epsilon={other_threat.epsilon!r}")
        if other_threat.norm != run.threat.norm:
            words.append(f"--config.norm={other_threat.norm}")
    return shlex.join(words)
