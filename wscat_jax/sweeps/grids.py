"""Many runs at once: a grid of keys, or the rows of one of the paper's tables, over seeds."""

import hashlib
import itertools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from wscat_jax import config, methods
from wscat_jax.pipeline import dry_run, evaluate, resolve
from wscat_jax.pipeline.request import Request, to_settings
from wscat_jax.pipeline.train import train_and_evaluate
from wscat_jax.settings import ExperimentSettings
from wscat_jax.sweeps import comparison, differences, paper, sweep_summary, tables
from wscat_jax.sweeps.groups import Comparison, Group
from wscat_jax.utils import files
from wscat_jax.utils.errors import PartlyDone, UserError, check_choice, list_some
from wscat_jax.workdir.paths import Workdir

MAX_RUNS = 1000
MAX_NAME_LENGTH = 100

TABLES = {
    **paper.TABLES,
    "digits": [paper.PaperRow("digits", "wrn-10-1", method) for method in methods.METHODS],
}

log = logging.getLogger(__name__)


class SweepConfig(NamedTuple):
    """One config of a sweep, which is run for every seed."""

    folder: str  # Relative to the sweep's work directory.
    request: Request


def rows(table: str, dataset: str | None = None) -> list[paper.PaperRow]:
    """The rows of a named sweep, or only those of one `dataset`."""
    if dataset:
        check_choice("data set", dataset, sorted({row.dataset for row in TABLES[table]}))
    return [row for row in TABLES[table] if dataset in (None, row.dataset)]


def of_row(request: Request) -> SweepConfig:
    """Returns a row of a named sweep, in a folder named by its data, its model and its method."""
    assert request.config is not None
    values = config.flatten(request.config) | dict(request.flags)
    data = f"{values['data.name']}-{values['data.num_labeled'] or 'all'}"
    folder = "/".join([data, values["model"], values["method"]])
    return SweepConfig(folder.replace(":", "."), request)


def combinations(grid: Mapping[str, Sequence[Any]], num_seeds: int) -> list[dict[str, Any]]:
    """Every choice of one value for each key of the `grid`."""
    if (count := num_seeds * math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise UserError(f"This sweep has {count:,} runs, and the limit is {MAX_RUNS:,}.")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def of_grid(values: Mapping[str, Any], request: Request) -> SweepConfig:
    """Returns the config that the grid's `values` make of a request, in a folder named by them."""
    texts = {key: f"{v:.8g}" if isinstance(v, float) else str(v) for key, v in values.items()}
    folder = ",".join(f"{key}={quote(texts[key], safe='')}" for key in sorted(texts))
    if len(folder) > MAX_NAME_LENGTH:
        folder = f"{folder[:MAX_NAME_LENGTH]}-{hashlib.sha256(folder.encode()).hexdigest()[:8]}"
    return SweepConfig(folder, request.with_flags(values))


def run_all(
    configs: Iterable[SweepConfig],
    seeds: Sequence[int],
    root: Path,
    form: str,
    *,
    is_dry_run: bool = False,
) -> str:
    """Trains what is not finished, a seed at a time, and returns the table of the sweep's folder.

    Each run's request becomes its settings just as it would for `train`.
    """
    requests = dict(configs)
    runs = {}
    for seed, (folder, request) in itertools.product(seeds, requests.items()):
        workdir = root / folder / f"seed{seed}"
        runs[workdir] = to_settings(request.with_flags({"seed": seed}), workdir)
    sweep_summary.check_own_files(root)
    if is_dry_run:
        return dry_run.describe(runs)
    failures = _train(runs, root)
    if len(failures) == len(runs):
        raise next(iter(failures.values()))
    table = tables.render(sweep_summary.write(root, list(runs), left_out=failures), form)
    if failures:
        names = list_some(list(map(str, failures)))
        raise PartlyDone(f"The table lacks the runs that failed: {names}.", table)
    return table


def compare(first: Group, second: Group, *, page: Path) -> Comparison:
    """Compares two groups of runs, and writes their `page`."""
    found = differences.compare(first, second)
    files.write_bytes(page, comparison.render(comparison.parts([first, second], [found])).encode())
    log.info("The page is %s", page)
    return found


def _train(runs: Mapping[Path, ExperimentSettings], root: Path) -> dict[Path, UserError]:
    """A run that fails, as by diverging, does not keep the others from their turn."""
    finished = {workdir for workdir in runs if _is_finished(runs[workdir], workdir)}
    known = sorted({*runs, *(path.parent for path in files.find(root, "config.json"))})
    failures = {}
    for number, (workdir, settings) in enumerate(runs.items(), 1):
        state = " is finished" if workdir in finished else ""
        log.info("Run %d of %d: %s%s", number, len(runs), workdir, state)
        if workdir in finished:
            continue
        peers = [other for other in known if other.name == workdir.name]
        try:
            train_and_evaluate(settings, workdir, peers=peers)
        except UserError as error:
            if not Workdir(workdir).config.exists():  # It is a mistake in its config or its data.
                raise
            log.warning("%s failed. %s", workdir, error)
            failures[workdir] = error
    return failures


def _is_finished(settings: ExperimentSettings, root: Path) -> bool:
    """It refuses a directory of another config or other data, as `train` would."""
    if not Workdir(root).config.exists():
        return False
    existing = resolve.for_training(settings, root)
    existing.check_same()
    return evaluate.is_up_to_date(existing)
