"""Runs one config in one work directory, from its data to its report."""

import logging
from collections.abc import Sequence
from pathlib import Path

from wscat_jax.data.dataset import Dataset, to_arrays
from wscat_jax.experiment import audit, labels, write_results
from wscat_jax.experiment.plan import Plan
from wscat_jax.experiment.setup import Run
from wscat_jax.models import state_dict
from wscat_jax.results import Results
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import files, hosts

log = logging.getLogger(__name__)


def train(
    settings: ExperimentSettings,
    root: Path,
    dataset: Dataset | None = None,
    peers: Sequence[Path] = (),
) -> Results:
    """Trains, or resumes, and then evaluates.

    A `dataset` takes the place of the config's. It is stored, so that later commands find it.
    `peers` are other runs, one of which may have trained the teacher already.
    """
    with hosts.together():
        run = Run(settings, root, dataset)
        run.check_same()
        plan = None if run.workdir.model.exists() else Plan(run, peers)
    with run.lock():
        log.info("%s", run.data.describe())
        if plan:  # A step that proves too large is refused before the directory is registered.
            plan.announce()
            plan.compile()
            run.stored = run.stored._replace(revisions={**plan.revisions(), **run.stored.revisions})
        run.register()
        if dataset and hosts.is_leader():
            files.update_arrays(run.workdir.data, to_arrays(dataset))
        if plan and hosts.is_leader():
            labels.write(run.workdir, run.data.dataset)
        if plan:
            run.save_model(*plan.train(), plan.seen_images)
        return write_results.evaluate_run(run)


def evaluate(
    settings: ExperimentSettings,
    root: Path,
    epsilon: float | None = None,
    adversarial_path: Path | None = None,
) -> Results:
    """Evaluates a finished run. At another `epsilon`, the run's own files stay as they are."""
    with hosts.together():
        run = Run.finished(settings, root)
        run.check_same()
    with run.lock():
        if epsilon is None:
            run.register()
        return write_results.evaluate_run(run, epsilon, adversarial_path)


def evaluate_checkpoint(
    settings: ExperimentSettings,
    root: Path,
    checkpoint: Path,
    architecture: str | None = None,
    epsilon: float | None = None,
    adversarial_path: Path | None = None,
) -> Results:
    """Audits somebody else's weights on the config's data."""
    run = Run(settings, root)
    model, info = audit.read(checkpoint, run, architecture)
    weights = files.fingerprint(state_dict.to_state_dict(model.variables).values())
    run.stored = run.stored._replace(weights=weights)
    with run.lock():
        run.register()
        run.save_model(model, info, run.data.seen_images)
        return write_results.evaluate_run(run, epsilon, adversarial_path)
