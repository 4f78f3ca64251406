"""Runs one config in one work directory, from its data to its report."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from wscat_jax.attacks.threat import Threat
from wscat_jax.attacks.tracing import LogitsFn
from wscat_jax.data.dataset import Dataset, to_arrays
from wscat_jax.data.sources import Purpose
from wscat_jax.evaluation.evaluate import CURVE_SCALES
from wscat_jax.experiment import audit, labels, reading, write_results
from wscat_jax.experiment.plan import Plan
from wscat_jax.experiment.setup import Run
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.models import state_dict
from wscat_jax.models.external import Normalisation
from wscat_jax.report import radii
from wscat_jax.results import Results, RunInfo
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import files, hosts
from wscat_jax.utils.errors import UserError

log = logging.getLogger(__name__)


class Evaluations(NamedTuple):
    workdir: Workdir
    results: Sequence[tuple[Workdir, Results]]  # For each threat, with the place of their files.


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
    threats: Sequence[Threat] = (),
    adversarial_path: Path | None = None,
) -> Evaluations:
    """Evaluates a finished run. Under other `threats` or on other images, its own files stay."""
    with hosts.together():
        run = _finished(settings, root)
        run.check_same()
    with run.lock():
        if not threats and run.workdir.results_dir == root:
            run.register()
        return _under_each(run, threats or [None], adversarial_path)


def evaluate_checkpoint(
    settings: ExperimentSettings,
    root: Path,
    checkpoint: Path,
    architecture: str | None = None,
    normalisation: Normalisation | None = None,
    threats: Sequence[Threat] = (),
    adversarial_path: Path | None = None,
) -> Evaluations:
    """Audits somebody else's weights on the config's data."""
    run = Run(settings, root, purpose=Purpose.KNOWN_CLASSES)
    model, info = audit.read_checkpoint(checkpoint, run, architecture, normalisation)
    weights = files.fingerprint(state_dict.to_state_dict(model.variables).values())
    run.stored = run.stored._replace(weights=weights)
    with run.lock():
        run.register()
        run.save_model(model, info, run.data.seen_images)
        return _under_each(run, threats or [None], adversarial_path)


def evaluate_model(
    settings: ExperimentSettings,
    root: Path,
    name: str,
    normalisation: Normalisation | None = None,
    threats: Sequence[Threat] = (),
    adversarial_path: Path | None = None,
) -> Evaluations:
    """Audits a classifier that stays where it is. The work directory gets only its results."""
    run, model, info = audit.read_model(name, settings, root, normalisation)
    others = [None if threat == run.threat else threat for threat in threats]
    with run.lock():
        run.register()
        return _under_each(run, others or [None], adversarial_path, (model, info))


def _finished(settings: ExperimentSettings, root: Path) -> Run:
    """The run on its own data, which may have moved, or else on the other data's test images."""
    workdir = Workdir(root)
    reading.check_finished(workdir)
    before = reading.read_config(workdir)
    if settings.data.path == before.settings.data.path:
        return Run.finished(settings, root)
    with contextlib.suppress(UserError):  # It need not be data that could be trained on.
        run = Run.finished(settings, root)
        is_moved = run.settings.data.path != before.settings.data.path
        if not is_moved or (
            run.stored.data == before.data and before.test in (None, run.stored.test)
        ):
            return run
    return Run.on_other_test(settings, root)


def _under_each(
    run: Run,
    threats: Sequence[Threat | None],
    adversarial_path: Path | None,
    external: tuple[LogitsFn, RunInfo] | None = None,
) -> Evaluations:
    """None stands for the run's own threat. Several threats give one curve over ε.

    Their own reports then skip the further radii, except for that of None.
    """
    found = []
    for number, threat in enumerate(threats, 1):
        if len(threats) > 1:
            epsilon = (threat or run.threat).describe()
            log.info("Radius %d of %d: epsilon %s", number, len(threats), epsilon)
        scales = () if threat and len(threats) > 1 else CURVE_SCALES
        results = write_results.evaluate_run(run, threat, adversarial_path, external, scales)
        found.append((run.workdir.at(threat) if threat else run.workdir, results))
    if len(found) > 1 and hosts.is_leader():
        curve = [results for _, results in found]
        run.workdir.results_dir.mkdir(exist_ok=True)
        files.write_bytes(run.workdir.curve_table, f"{radii.as_text(curve, 'csv')}\n".encode())
        files.write_bytes(run.workdir.curve_page, radii.render(curve).encode())
    return Evaluations(run.workdir, found)
