"""Runs one config in one work directory, from its data to its report."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

from wscat_jax.data.dataset import Dataset, to_arrays
from wscat_jax.pipeline import evaluate, execute, outdated, resolve, teacher_cache, unread_keys
from wscat_jax.pipeline.evaluated_model import EvaluatedModel
from wscat_jax.pipeline.plan import Plan, make_plan
from wscat_jax.pipeline.run import Run
from wscat_jax.results import Results
from wscat_jax.runtime import hosts
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import files

log = logging.getLogger(__name__)


def train_and_evaluate(
    settings: ExperimentSettings,
    root: Path,
    dataset: Dataset | None = None,
    peers: Sequence[Path] = (),
    lock_folder: Path | None = None,
) -> Results:
    """Trains a run or resumes it, evaluates its model, writes its report, and returns its results.

    Args:
        settings: the run's config.
        root: the work directory.
        dataset: takes the place of the config's data. It is stored, so that later commands find it.
        peers: the work directories of other runs, which may hold the same teacher's labels.
        lock_folder: where jobs that train those runs at the same time agree which of them trains a
            shared teacher. With None, the run waits for no other.
    """
    with contextlib.ExitStack() as teacher_turn:
        with hosts.together():
            run = resolve.for_training(settings, root, dataset)
            if lock_folder:
                teacher_turn.enter_context(teacher_cache.turn(run, peers, lock_folder))
            run, plan = plan_training(run, peers)
        with run.lock():
            log.info("%s", run.data.describe())
            if plan:
                _announce(plan)
                # A step that proves too large is refused before the directory holds a run.
                timed_stages = execute.compile_stages(plan)
                _register(run, dataset)
                run.save_labels()
                best, last = execute.train_stages(plan, timed_stages, on_labeled=teacher_turn.close)
                outdated.remove_of_last_epoch(run.workdir)
                run.save_last_epoch(last.classifier, last.info)
                run.save_model(best.classifier, best.info, plan.seen_images)
            else:
                _register(run, dataset)
            return evaluate.evaluate_model(EvaluatedModel.of_finished_run(run))


def plan_training(run: Run, peers: Sequence[Path] = ()) -> tuple[Run, Plan | None]:
    """Returns the run and the plan of its training, which is None if that has finished.

    It makes the remaining checks that come before compiling, and writes nothing.

    Args:
        run: the result of `resolve.for_training`.
        peers: as for `train_and_evaluate`.
    """
    run.check_same()
    if run.workdir.model.exists():
        return run, None
    plan = make_plan(run, peers)
    plan.run.check_same()  # Only now is the fingerprint of `data.extra` known.
    return plan.run, plan


def _announce(plan: Plan) -> None:
    """Logs what is about to be trained, and any warnings about the data and the config."""
    for line in plan.describe():
        log.info("%s", line)
    for warning in (*plan.seen_images.warnings, *plan.run.data.range_warnings):
        log.warning("%s", warning)
    unread_keys.mention(plan.run.settings)


def _register(run: Run, dataset: Dataset | None) -> None:
    """Writes the run's `config.json` and, if its data came as arrays, a copy of those."""
    run.register()
    if dataset and hosts.is_leader():
        files.update_arrays(run.workdir.data, to_arrays(dataset))
