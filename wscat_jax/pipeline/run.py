"""Runs one config in one work directory, from its data to its report."""

import logging
from collections.abc import Sequence
from pathlib import Path

from wscat_jax.attacks.threat import Threat
from wscat_jax.data.dataset import Dataset, to_arrays
from wscat_jax.evaluation.evaluate import CURVE_SCALES
from wscat_jax.pipeline import resolve, unread_keys, write_results
from wscat_jax.pipeline.plan import Plan
from wscat_jax.pipeline.resolved_run import Run
from wscat_jax.pipeline.write_results import Subject
from wscat_jax.results import Results
from wscat_jax.runtime import hosts
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import files
from wscat_jax.workdir.paths import Workdir

log = logging.getLogger(__name__)


def plan_training(
    settings: ExperimentSettings,
    root: Path,
    dataset: Dataset | None = None,
    peers: Sequence[Path] = (),
) -> tuple[Run, Plan | None]:
    """Makes every check that comes before compiling, and writes nothing.

    It takes the arguments of `train`, and returns the run, with the plan of its training unless
    that has finished.
    """
    run = resolve.for_training(settings, root, dataset)
    run.check_same()
    if run.workdir.model.exists():
        return run, None
    plan = Plan(run, peers)
    return plan.checked(run), plan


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
        run, plan = plan_training(settings, root, dataset, peers)
    with run.lock():
        log.info("%s", run.data.describe())
        if plan:  # A step that proves too large is refused before the directory is registered.
            plan.announce()
            unread_keys.mention(run.settings, run.settings.stated)
            plan.compile()
        run.register()
        if dataset and hosts.is_leader():
            files.update_arrays(run.workdir.data, to_arrays(dataset))
        if plan:
            run.save_labels()
            run.save_model(*plan.train(), plan.seen_images)
        return write_results.evaluate_run(Subject.of(run))


def evaluate(
    subject: Subject,
    threats: Sequence[Threat] = (),
    adversarial_path: Path | None = None,
    fail_under: float | None = None,
) -> list[tuple[Workdir, Results]]:
    """The results under each threat, or else the run's own, with the place of their files.

    Under other threats or on other images, a run's own files stay as they are. Several threats give
    one curve over ε, so their reports skip the further radii, except for the run's own.
    """
    run, found = subject.run, []
    others = [None if subject.is_external and t == run.threat else t for t in threats] or [None]
    with hosts.together():
        run.check_same()
        for other in filter(None, others):
            run.workdir.at(other).check_own_results()
    with run.lock():
        if subject.is_external or (not threats and run.workdir.is_main):
            run.register()
        for number, threat in enumerate(others, 1):
            if len(others) > 1:
                epsilon = (threat or run.threat).describe()
                log.info("Radius %d of %d: epsilon %s", number, len(others), epsilon)
            scales = () if threat and len(others) > 1 else CURVE_SCALES
            results = write_results.evaluate_run(
                subject, threat, adversarial_path, scales, fail_under
            )
            found.append((run.workdir.at(threat) if threat else run.workdir, results))
        if len(found) > 1 and hosts.is_leader():
            write_results.write_curve([results for _, results in found], run.workdir)
    return found
