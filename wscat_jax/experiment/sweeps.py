"""Many runs at once: a grid of keys, or the rows of one of the paper's tables, over seeds."""

import contextlib
import hashlib
import itertools
import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from wscat_jax import methods
from wscat_jax.evaluation import differences
from wscat_jax.experiment import dry_run, groups, resolve, run, write_results
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.report import comparison, paper, tables
from wscat_jax.report.groups import Comparison, Group
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import files
from wscat_jax.utils.errors import PartlyDone, UserError, check_choice, list_some
from wscat_jax.utils.keys import format_value

MAX_RUNS = 1000
MAX_NAME_LENGTH = 100

TABLES = {
    **paper.TABLES,
    "digits": [paper.PaperRow("digits", "wrn-10-1", method) for method in methods.METHODS],
}

log = logging.getLogger(__name__)


class SweepConfig(NamedTuple):
    """One config of a sweep, which is run for every seed."""

    name: str
    folder: str  # Relative to the sweep's work directory.
    settings: ExperimentSettings


def rows(table: str, dataset: str | None = None) -> list[paper.PaperRow]:
    """The rows of a named sweep, or only those of one `dataset`."""
    if dataset:
        check_choice("data set", dataset, sorted({row.dataset for row in TABLES[table]}))
    return [row for row in TABLES[table] if dataset in (None, row.dataset)]


def of_row(settings: ExperimentSettings) -> SweepConfig:
    data = settings.data
    parts = f"{data.name}-{data.num_labeled or 'all'}", settings.model, settings.method
    return SweepConfig(" ".join(parts), "/".join(parts).replace(":", "."), settings)


def combinations(grid: Mapping[str, Sequence[Any]], num_seeds: int) -> list[dict[str, Any]]:
    """Every choice of one value for each key of the `grid`."""
    if (count := num_seeds * math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise UserError(f"This sweep has {count:,} runs, and the limit is {MAX_RUNS:,}.")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def of_grid(values: Mapping[str, Any], settings: ExperimentSettings) -> SweepConfig:
    """It is named by the `values` that the grid gave it."""
    texts = {key: f"{v:.8g}" if isinstance(v, float) else str(v) for key, v in values.items()}
    name = " ".join(f"{key}={format_value(key, value)}" for key, value in values.items())
    folder = ",".join(f"{key}={quote(texts[key], safe='')}" for key in sorted(texts))
    if len(folder) > MAX_NAME_LENGTH:
        folder = f"{folder[:MAX_NAME_LENGTH]}-{hashlib.sha256(folder.encode()).hexdigest()[:8]}"
    return SweepConfig(name or settings.method, folder, settings)


def run_all(
    configs: Iterable[SweepConfig],
    explicit: Collection[str],
    seeds: Sequence[int],
    root: Path,
    form: str,
    *,
    is_dry_run: bool = False,
) -> str:
    """Trains what is not finished, a seed at a time. Writes the sweep's table and page.

    A run that has begun keeps its config, and is refused if that differs in an `explicit` key.
    """
    unique = {config.folder: config for config in configs}
    runs = {}
    for seed, (folder, config) in itertools.product(seeds, unique.items()):
        workdir, settings = root / folder / f"seed{seed}", config.settings.updated({"seed": seed})
        runs[workdir] = resolve.resumed(settings, {*explicit, "seed"}, workdir)
    if is_dry_run:
        return dry_run.describe(runs, explicit)
    failures = _train(runs, explicit, root)
    if not (done := [workdir for workdir in runs if workdir not in failures]):
        raise next(iter(failures.values()))
    table_rows = groups.table_rows(groups.read_runs(done))
    files.write_bytes(root / "sweep.csv", f"{tables.render(table_rows, 'csv')}\n".encode())
    members = {
        name: [workdir for workdir in done if workdir.parent == root / folder]
        for name, folder, _ in unique.values()
    }
    parts = _page_parts(
        [
            groups.read_group(name, groups.read_runs(workdirs))
            for name, workdirs in members.items()
            if workdirs
        ]
    )
    files.write_bytes(root / "sweep.html", comparison.render(parts).encode())
    for name in comparison.CHARTS:
        (root / f"sweep_{name}.pdf").unlink(missing_ok=True)
        if chart := parts.get(name):
            files.write_bytes(root / f"sweep_{name}.pdf", chart.pdf())
    log.info("sweep.csv, sweep.html and its plots as PDF are in %s", root)
    table = tables.render(table_rows, form)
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


def _train(
    runs: Mapping[Path, ExperimentSettings], explicit: Collection[str], root: Path
) -> dict[Path, UserError]:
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
            run.train(settings, workdir, peers=peers, explicit=explicit)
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
    return write_results.is_up_to_date(existing)


def _page_parts(all_groups: Sequence[Group]) -> dict[str, Any]:
    """Each group is set against the first one that was attacked alike, on the same images."""
    baselines: list[Group] = []
    comparisons = []
    for group in all_groups:
        for baseline in baselines:
            with contextlib.suppress(UserError):
                comparisons.append(differences.compare(baseline, group))
                break
        else:
            baselines.append(group)
    return comparison.parts(all_groups, comparisons)
