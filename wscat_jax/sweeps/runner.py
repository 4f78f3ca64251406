"""Runs a sweep: trains and evaluates each of its configs for each seed, and then sums them up."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from wscat_jax.pipeline import dry_run, evaluate, resolve
from wscat_jax.pipeline.request import to_settings
from wscat_jax.pipeline.train import train_and_evaluate
from wscat_jax.settings import ExperimentSettings
from wscat_jax.sweeps import summary_files, tables
from wscat_jax.sweeps.variations import Variation
from wscat_jax.utils import files
from wscat_jax.utils.errors import PartlyDone, UserError, list_some
from wscat_jax.workdir.paths import Workdir

log = logging.getLogger(__name__)


def run_all(
    variations: Iterable[Variation],
    seeds: Sequence[int],
    root: Path,
    table_format: str,
    *,
    task: int | None = None,
    is_dry_run: bool = False,
) -> str:
    """Trains the runs that are not finished, and returns the table of all the runs in `root`.

    Every config is checked before the first run trains. All the runs of one seed come before those
    of the next. The table, a page and plots are also written to `root`.

    Args:
        variations: the configs to run.
        seeds: each config is run once with each of these seeds.
        root: the sweep's work directory.
        table_format: one of `tables.FORMATS`.
        task: the number of the only run to train, counting from 1. Other jobs may train the others
            at the same time. None trains them all.
        is_dry_run: whether to train nothing, and to return a description of the runs instead.

    Raises:
        PartlyDone: if some runs failed. The error holds the table of the others.
        UserError: the error of the first run, if all failed.
    """
    all_runs = _settings_by_folder(variations, seeds, root)
    runs = all_runs if task is None else _run_of_task(all_runs, task)
    summary_files.check_own_files(root)
    if is_dry_run:
        return dry_run.describe(runs)
    failures = _train_unfinished(runs, list(all_runs), root)
    if len(failures) == len(runs):
        raise next(iter(failures.values()))
    rows = summary_files.write(root, list(all_runs), own=runs, left_out=failures)
    table = tables.render(rows, table_format)
    if failures:
        names = list_some([str(folder) for folder in failures])
        raise PartlyDone(f"The table lacks the runs that failed: {names}.", table)
    return table


def _settings_by_folder(
    variations: Iterable[Variation], seeds: Sequence[int], root: Path
) -> dict[Path, ExperimentSettings]:
    """Returns the checked settings of every run, by its work directory, in the order of training.

    A run's request becomes its settings just as it would for `train`.
    """
    # A value that a grid lists twice gives the same folder twice, which is run once.
    requests = {variation.folder: variation.request for variation in variations}
    runs = {}
    for seed in seeds:
        for folder, request in requests.items():
            run_folder = root / folder / f"seed{seed}"
            runs[run_folder] = to_settings(request.with_flags({"seed": seed}), run_folder)
    return runs


def _run_of_task(
    runs: Mapping[Path, ExperimentSettings], task: int
) -> dict[Path, ExperimentSettings]:
    """Returns the `runs` cut down to the one of this number, or refuses a number out of range."""
    if not 1 <= task <= len(runs):
        raise UserError(f"--task is {task}, but this sweep's runs are numbered 1 to {len(runs)}.")
    folder = list(runs)[task - 1]
    return {folder: runs[folder]}


def _train_unfinished(
    runs: Mapping[Path, ExperimentSettings], sweep_folders: Sequence[Path], root: Path
) -> dict[Path, UserError]:
    """Trains and evaluates each run that is not finished, and returns the errors, by folder.

    A run that fails once it has begun, for example by diverging, does not stop the others. A run
    may take the pseudo-labels of any other run of its seed in `root`.

    Args:
        runs: the settings of the runs that this command trains, by their work directories.
        sweep_folders: the work directories of all the sweep's runs, which need not have begun.
        root: the sweep's folder.
    """
    finished = {folder for folder, settings in runs.items() if _is_finished(settings, folder)}
    begun = [path.parent for path in files.find(root, "config.json")]
    all_folders = sorted({*sweep_folders, *begun})
    failures = {}
    for number, (folder, settings) in enumerate(runs.items(), 1):
        state = " is finished" if folder in finished else ""
        log.info("Run %d of %d: %s%s", number, len(runs), folder, state)
        if folder in finished:
            continue
        same_seed = [other for other in all_folders if other.name == folder.name]
        try:
            train_and_evaluate(settings, folder, peers=same_seed, lock_folder=root)
        except UserError as error:
            if not Workdir(folder).config.exists():
                raise  # The run never began, so the mistake is in its config or its data.
            log.warning("%s failed. %s", folder, error)
            failures[folder] = error
    return failures


def _is_finished(settings: ExperimentSettings, folder: Path) -> bool:
    """Returns whether the folder holds a run whose results are up to date.

    It refuses a folder that holds a run of another config or of other data, as `train` would.
    """
    if not Workdir(folder).config.exists():
        return False
    existing = resolve.for_training(settings, folder)
    existing.check_same()
    return evaluate.is_up_to_date(existing)
