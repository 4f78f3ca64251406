"""Writes the table, the page and the plots of all the finished runs in a sweep's folder.

Several jobs may share that folder, as those of a Slurm array do. Each one summarises every run
that it finds, and they take turns. So the last job to end leaves a summary of them all.
"""

import contextlib
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from wscat_jax.sweeps import comparison, differences, grouping, tables
from wscat_jax.sweeps.grouping import FinishedRun, Group
from wscat_jax.utils import files, own_files
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.keys import format_value, with_short_paths
from wscat_jax.workdir.paths import Workdir

TABLE = "sweep.csv"
PAGE = "sweep.html"
LOCK = ".sweep"
RUN_FOLDER = re.compile(r"seed\d+")

log = logging.getLogger(__name__)


def check_own_files(root: Path) -> None:
    """Refuses a folder in which the summary would replace a file that no sweep wrote."""

    def is_plot_of_a_sweep(path: Path) -> bool:
        return (root / PAGE).exists()  # A plot is written only along with the page.

    recognisers: dict[Path, Callable[[Path], bool]] = {
        root / TABLE: own_files.is_table,
        root / PAGE: own_files.is_page,
    }
    for name in comparison.CHART_NAMES:
        recognisers[_plot_path(root, name)] = is_plot_of_a_sweep
    for path, is_ours in recognisers.items():
        if not own_files.may_replace(path, is_ours):
            raise UserError(
                f"No sweep wrote {path}, and this one would replace it. Choose another --workdir."
            )


def write(
    root: Path,
    order: Sequence[Path] = (),
    *,
    own: Collection[Path] = (),
    left_out: Collection[Path] = (),
) -> list[Group]:
    """Writes the table, the page and the plots of the sweep, and returns the rows of the table.

    Args:
        root: the sweep's folder.
        order: the work directories whose runs come first, and in this order, if they are finished.
            Any others follow in the order of their names.
        own: the work directories that this command has trained, whose results must be readable.
        left_out: those among them whose runs failed.
    """
    with _turn(root):
        runs = _finished_runs(root, order, own, left_out)
        rows = grouping.table_rows(grouping.sorted_by_seed(runs))
        files.write_bytes(root / TABLE, f"{tables.render(rows, 'csv')}\n".encode())
        _write_page_and_plots(root, _named_groups(root, runs))
    log.info("%s, %s and its plots as PDF are in %s", TABLE, PAGE, root)
    return rows


def _write_page_and_plots(root: Path, groups: Sequence[Group]) -> None:
    """Writes the page of the groups, and each of its charts as a PDF. Stale PDFs are removed."""
    content = comparison.page_content(groups, _compare_with_baselines(groups))
    files.write_bytes(root / PAGE, comparison.render(content).encode())
    for name, chart in content.charts().items():
        if chart:
            files.write_bytes(_plot_path(root, name), chart.pdf())
        else:
            _plot_path(root, name).unlink(missing_ok=True)


def _plot_path(root: Path, name: str) -> Path:
    """Returns the path of the PDF file for the chart of this name."""
    return root / f"sweep_{name}.pdf"


@contextlib.contextmanager
def _turn(root: Path) -> Iterator[None]:
    """Waits until no other job is writing the summary, and keeps the others out meanwhile.

    In a bucket, which has no locks, it does nothing.
    """
    lock = contextlib.nullcontext() if files.in_bucket(root) else filelock.FileLock(root / LOCK)
    with lock:
        yield


def _finished_runs(
    root: Path, order: Sequence[Path], own: Collection[Path], left_out: Collection[Path]
) -> list[FinishedRun]:
    """Returns the finished runs in `root`, less those of this command's that failed.

    Another command's run that cannot be read is passed over with a warning. Of several copies of a
    run, only the first is kept. The arguments are those of `write`.
    """
    found = [path.parent for path in files.find(root, "results.json")]
    runs = []
    for folder in dict.fromkeys([*order, *own, *found]):
        if folder in own:
            if folder not in left_out:
                runs.append(grouping.read_run(Workdir(folder)))
        elif RUN_FOLDER.fullmatch(folder.name) and Workdir(folder).results.exists():
            try:
                runs.append(grouping.read_run(Workdir(folder)))
            except UserError as error:
                log.warning("The summary lacks %s. %s", folder, error)
    distinct = grouping.without_copies(reversed(runs))  # That function keeps the last copy.
    kept_folders = {run.workdir.root for run in distinct}
    return [run for run in runs if run.workdir.root in kept_folders]


def _named_groups(root: Path, runs: Sequence[FinishedRun]) -> list[Group]:
    """Returns the seeds of each config as a group, under a name that no other group has.

    A group that cannot be compared is passed over with a warning.
    """
    runs_by_config: dict[tuple[Path, str], list[FinishedRun]] = {}
    for run in runs:
        config_folder = run.workdir.root.parent
        runs_by_config.setdefault((config_folder, repr(run.shared_keys)), []).append(run)

    first_runs = [seeds[0] for seeds in runs_by_config.values()]
    public_values = with_short_paths([run.settings.values() for run in first_runs])
    names = []
    for run, values in zip(first_runs, public_values, strict=True):
        names.append(_config_name(root, run, values))

    groups = []
    for name, seeds in zip(_number_repeats(names), runs_by_config.values(), strict=True):
        try:
            groups.append(grouping.read_group(name, grouping.sorted_by_seed(seeds)))
        except UserError as error:
            log.warning("The page lacks %s. %s", name, error)
    return groups


def _config_name(root: Path, run: FinishedRun, values: Mapping[str, Any]) -> str:
    """Returns the name under which a page shows the config of a run in the sweep `root`.

    A config of a grid is named for the keys in its folder's name, a row of a named sweep for its
    data, model and method, and the only config of a sweep without a grid for its method.

    Args:
        root: the sweep's folder.
        run: any seed of the config.
        values: the config's values by key, with paths shortened for the public.
    """
    folder = run.workdir.root.parent.relative_to(root)
    info = run.results.info
    if not folder.parts:
        return info.method
    if "=" not in folder.name:
        return f"{folder.parts[0]} {info.model} {info.method}"
    keys = [assignment.partition("=")[0] for assignment in folder.name.split(",")]
    return " ".join(f"{key}={format_value(key, values[key])}" for key in keys if key in values)


def _number_repeats(names: Sequence[str]) -> list[str]:
    """Returns the names, with (1), (2) and so on after each name that occurs more than once."""
    totals = Counter(names)
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(f"{name} ({seen[name]})" if totals[name] > 1 else name)
    return numbered


def _compare_with_baselines(groups: Sequence[Group]) -> list[differences.Comparison]:
    """Compares each group with the first group that had the same threat and test images.

    A group that matches no earlier one gets no comparison, and becomes a baseline for later ones.
    """
    baselines: list[Group] = []
    comparisons = []
    for group in groups:
        result = _compare_with_first_match(baselines, group)
        if result:
            comparisons.append(result)
        else:
            baselines.append(group)
    return comparisons


def _compare_with_first_match(
    baselines: Sequence[Group], group: Group
) -> differences.Comparison | None:
    """Returns the group's comparison with the first baseline that allows one, or else None."""
    for baseline in baselines:
        with contextlib.suppress(UserError):
            return differences.compare(baseline, group)
    return None
