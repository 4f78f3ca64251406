"""Evaluates every run in a sweep's folder, as `wscat evaluate` does one run."""

import logging
from collections.abc import Sequence
from pathlib import Path

from wscat_jax.attacks.threat import Threat
from wscat_jax.pipeline import resolve
from wscat_jax.pipeline.evaluate import evaluate_threats
from wscat_jax.pipeline.evaluated_model import EvaluatedModel
from wscat_jax.report import summary
from wscat_jax.results import Results
from wscat_jax.runtime import hosts
from wscat_jax.settings import ExperimentSettings
from wscat_jax.sweeps import grouping, summary_files, tables
from wscat_jax.utils import files, io_errors
from wscat_jax.utils.errors import BelowThreshold, PartlyDone, UserError, list_some
from wscat_jax.workdir.paths import Workdir

# For each work directory, the settings and the other threats that `request.for_evaluation` gives.
Jobs = dict[Path, tuple[ExperimentSettings, list[Threat]]]

log = logging.getLogger(__name__)


def find_runs(root: Path) -> list[Path]:
    """Returns the work directories below `root`, or none if `root` is itself a work directory."""
    if Workdir(root).config.exists():
        return []
    folders = [path.parent for path in files.find(root, "config.json")]
    return [folder for folder in folders if io_errors.is_workdir(folder)]


def evaluate_all(
    jobs: Jobs, root: Path, fail_under: float | None = None, transfer_path: Path | None = None
) -> str:
    """Evaluates each run, and returns the table of the new results. Only the leader has a table.

    A run that fails, or has not finished training, does not stop the others. If `root` has a
    sweep's summary and the runs' main results were measured, the summary is written again.

    Args:
        jobs: what to measure of each run.
        root: the folder that holds the runs.
        fail_under: the robust accuracy, in percent, that every run must reach.
        transfer_path: a file of images that were attacked elsewhere, to score every run on.

    Raises:
        PartlyDone: if some runs failed. The error holds the table of the others.
        BelowThreshold: if none failed, but some are below `fail_under`. It holds the table too.
        UserError: the error of the first run, if all failed.
    """
    has_summary = (root / summary_files.TABLE).exists()
    if has_summary:
        summary_files.check_own_files(root)

    evaluations: list[tuple[Workdir, Results]] = []
    failures = {}
    for number, (folder, (settings, threats)) in enumerate(jobs.items(), 1):
        log.info("Run %d of %d: %s", number, len(jobs), folder)
        try:
            with hosts.together():
                model = EvaluatedModel.of_finished_run(resolve.for_evaluation(settings, folder))
            evaluations += evaluate_threats(
                model, threats, fail_under=fail_under, transfer_path=transfer_path
            )
        except UserError as error:
            log.warning("%s failed. %s", folder, error)
            failures[folder] = error
    if not evaluations:
        raise next(iter(failures.values()))

    table = ""
    if hosts.is_leader():
        workdirs = [workdir for workdir, _ in evaluations]
        runs = grouping.without_copies(grouping.read_run(workdir) for workdir in workdirs)
        table = tables.render(grouping.table_rows(runs), "markdown")
        if has_summary and any(workdir.results_dir == workdir.run_root for workdir in workdirs):
            summary_files.write(root)
    _check_outcomes(evaluations, list(failures), table)
    return table


def _check_outcomes(
    evaluations: Sequence[tuple[Workdir, Results]], failed: Sequence[Path], table: str
) -> None:
    """Raises an error that holds the `table`, if any run has failed or is below its gate."""
    below_gate = []
    for workdir, results in evaluations:
        if results.gate and not results.gate["passed"]:
            log.warning("%s: %s", workdir.results_dir, summary.describe_gate(results))
            below_gate.append(str(workdir.results_dir))
    if failed:
        names = list_some([str(folder) for folder in failed])
        raise PartlyDone(f"The table lacks the runs that failed: {names}.", table)
    if below_gate:
        raise BelowThreshold(f"The gate fails for {list_some(below_gate)}.", table)
