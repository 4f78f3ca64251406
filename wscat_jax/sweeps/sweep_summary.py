"""Writes the table, the page and the plots of all the finished runs in a sweep's folder.

Several jobs may share that folder, as those of a Slurm array do. Each one summarises every run
that it finds, and they take turns. So the last job to end leaves a summary of them all.
"""

import contextlib
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from wscat_jax.sweeps import comparison, differences, grouping, tables
from wscat_jax.sweeps.grouping import Member
from wscat_jax.sweeps.groups import Group
from wscat_jax.utils import files, own_files
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.keys import distinct_values, format_value

TABLE, PAGE = "sweep.csv", "sweep.html"
RUN_FOLDER = re.compile(r"seed\d+")

log = logging.getLogger(__name__)


def check_own_files(root: Path) -> None:
    """Refuses a folder in which the summary would replace a file that no sweep wrote."""
    recognisers = {root / TABLE: own_files.is_table, root / PAGE: own_files.is_page}
    for name in comparison.CHARTS:  # A plot is written only along with the page.
        recognisers[_plot_path(root, name)] = lambda path: (root / PAGE).exists()
    for path, is_ours in recognisers.items():
        if not own_files.may_replace(path, is_ours):
            raise UserError(
                f"No sweep wrote {path}, and this one would replace it. Choose another --workdir."
            )


def write(root: Path, asked_for: Sequence[Path], *, left_out: Collection[Path]) -> list[Group]:
    """Writes the summary, and returns the rows of its table.

    Args:
        root: the sweep's folder.
        asked_for: the runs of this command. They come first, and in this order.
        left_out: those of them that failed.
    """
    with _turn(root):
        runs = _finished_runs(root, asked_for, left_out)
        rows = grouping.table_rows(_by_seed(runs))
        files.write_bytes(root / TABLE, f"{tables.render(rows, 'csv')}\n".encode())
        parts = _page_parts(_named_groups(root, runs))
        files.write_bytes(root / PAGE, comparison.render(parts).encode())
        for name in comparison.CHARTS:
            _plot_path(root, name).unlink(missing_ok=True)
            if parts.get(name):
                files.write_bytes(_plot_path(root, name), parts[name].pdf())
    log.info("%s, %s and its plots as PDF are in %s", TABLE, PAGE, root)
    return rows


def _plot_path(root: Path, name: str) -> Path:
    return root / f"sweep_{name}.pdf"


@contextlib.contextmanager
def _turn(root: Path) -> Iterator[None]:
    """Waits until no other job is writing the summary. A bucket has no locks."""
    lock = contextlib.nullcontext() if files.in_bucket(root) else filelock.FileLock(root / ".sweep")
    with lock:
        yield


def _finished_runs(
    root: Path, asked_for: Sequence[Path], left_out: Collection[Path]
) -> list[Member]:
    """Returns the runs that have results. Another job's run that cannot be read is passed over."""
    found = [path.parent for path in files.find(root, "results.json")]
    others = [path for path in found if RUN_FOLDER.fullmatch(path.name) and path not in asked_for]
    runs = [grouping.read_run(path) for path in asked_for if path not in left_out]
    for path in others:
        try:
            runs.append(grouping.read_run(path))
        except UserError as error:
            log.warning("The summary lacks %s. %s", path, error)
    distinct = grouping.without_copies(reversed(runs))  # Of several copies, the last one stays.
    kept = {run.workdir.root for run in distinct}
    return [run for run in runs if run.workdir.root in kept]


def _by_seed(runs: Sequence[Member]) -> list[Member]:
    return sorted(runs, key=lambda run: run.results.seed)


def _named_groups(root: Path, runs: Sequence[Member]) -> list[Group]:
    """Returns the seeds of each config as a group, under a name that no other group has."""
    by_config: dict[tuple[Path, str], list[Member]] = {}
    for run in runs:
        by_config.setdefault((run.workdir.root.parent, repr(run.shared_keys)), []).append(run)
    values = distinct_values([seeds[0].settings.values() for seeds in by_config.values()])
    names = [
        _name(root, seeds[0], shown)
        for seeds, shown in zip(by_config.values(), values, strict=True)
    ]
    totals, so_far = Counter(names), Counter[str]()
    found = []
    for name, seeds in zip(names, by_config.values(), strict=True):
        so_far[name] += 1
        numbered = f"{name} ({so_far[name]})" if totals[name] > 1 else name
        try:
            found.append(grouping.read_group(numbered, _by_seed(seeds)))
        except UserError as error:
            log.warning("The page lacks %s. %s", numbered, error)
    return found


def _name(root: Path, run: Member, values: Mapping[str, Any]) -> str:
    """Returns a config's name, which has its `values` of the keys that its folder is named for."""
    relative = run.workdir.root.parent.relative_to(root)
    if not relative.parts:
        return run.results.info.method
    if "=" not in relative.name:  # A row of a named sweep.
        return " ".join([relative.parts[0], run.results.info.model, run.results.info.method])
    names = [part.partition("=")[0] for part in relative.name.split(",")]
    return " ".join(f"{key}={format_value(key, values[key])}" for key in names if key in values)


def _page_parts(all_groups: Sequence[Group]) -> dict[str, Any]:
    """Sets each group against the first one that was attacked alike, on the same images."""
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
