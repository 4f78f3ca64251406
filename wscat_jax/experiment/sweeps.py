"""Many runs at once: the rows of the paper's tables, and finding finished runs to tabulate."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from wscat_jax import methods
from wscat_jax.experiment import run
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.report import paper, tables
from wscat_jax.settings import Settings, differences, shapes_training
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, check_choice
from wscat_jax.utils.plugins import Plugins

TABLES = {
    **paper.TABLES,
    "digits": [paper.Row("digits", "wrn-10-1", method) for method in methods.METHODS],
}

log = logging.getLogger(__name__)


def rows(table: str, dataset: str | None = None) -> list[paper.Row]:
    """The rows of a table, or only those of one `dataset`."""
    if dataset:
        check_choice("data set", dataset, sorted({row.dataset for row in TABLES[table]}))
    return [row for row in TABLES[table] if dataset in (None, row.dataset)]


def run_all(configs: Sequence[Settings], root: Path, plugins: Plugins) -> list[Path]:
    """Trains each config in its own directory under `root`, skipping those that are finished."""
    runs = {root / _name(settings): settings for settings in configs}
    for number, (directory, settings) in enumerate(runs.items(), 1):
        finished = _is_finished(settings, directory, plugins)
        log.info("Run %d of %d: %s%s", number, len(runs), directory, " is finished" * finished)
        if not finished:
            run.train(settings, directory, plugins)
    return list(runs)


def tabulate(directories: Sequence[Path], form: str) -> str:
    """The table of all runs in or below `directories`."""
    found: dict[Path, None] = {}
    for directory in directories:
        paths = files.find(directory, "results.json")
        if not paths:
            raise UserError(f"There is no results.json in or below {directory}.")
        found |= dict.fromkeys(files.absolute(path.parent) for path in paths)
    return tables.render([_read(directory) for directory in found], form)


def _name(settings: Settings) -> Path:
    data, known = settings.data, settings.run
    model, method = (name.replace(":", ".") for name in (known.model, known.method))
    return Path(f"{data.name}-{data.num_labeled or 'all'}", model, method, f"seed{known.seed}")


def _is_finished(settings: Settings, directory: Path, plugins: Plugins) -> bool:
    results = Workdir(directory).results
    if not results.exists():
        return False
    stored = run.stored_settings(directory, plugins)
    is_current = files.read_json(results)["eval"] == dataclasses.asdict(settings.eval)
    return is_current and not differences(stored.values(), settings.values())


def _read(directory: Path) -> tables.Run:
    settings = {
        name: value
        for name, value in sorted(run.stored_settings(directory).values().items())
        if name not in ("method", "seed", "model") and shapes_training(name)
    }
    settings["data.pseudo_labels"] = bool(settings["data.pseudo_labels"])  # Each seed has its own.
    workdir = Workdir(directory)
    settings["data"] = workdir.read_config()["data"]
    return tables.Run(files.read_json(workdir.results), settings)
