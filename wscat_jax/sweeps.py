"""Many runs at once: the rows of the paper's tables, and finding finished runs to tabulate."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from wscat_jax import config as configuration
from wscat_jax import experiment, files, methods
from wscat_jax.errors import UserError, check_choice
from wscat_jax.report import paper, tables
from wscat_jax.workdir import Workdir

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


def run_all(configs: Sequence[ConfigDict], root: Path) -> list[Path]:
    """Trains each config in its own directory under `root`, skipping those that are finished."""
    for config in configs:
        configuration.check(config)
    runs = {root / _name(config): config for config in configs}
    for number, (directory, config) in enumerate(runs.items(), 1):
        finished = _is_finished(config, directory)
        log.info("Run %d of %d: %s%s", number, len(runs), directory, " is finished" * finished)
        if not finished:
            experiment.train(config, directory)
    return list(runs)


def tabulate(directories: Sequence[Path], form: str) -> str:
    """The table of all runs in or below `directories`."""
    found: dict[Path, None] = {}
    for directory in directories:
        paths = sorted(directory.rglob("results.json"))
        if not paths:
            raise UserError(f"There is no results.json in or below {directory}.")
        found |= dict.fromkeys(path.parent.resolve() for path in paths)
    return tables.render([_read(directory) for directory in found], form)


def _name(config: ConfigDict) -> Path:
    labels = config.data.num_labeled or "all"
    return Path(f"{config.data.name}-{labels}", config.model, config.method, f"seed{config.seed}")


def _is_finished(config: ConfigDict, directory: Path) -> bool:
    results = Workdir(directory).results
    if not results.exists():
        return False
    stored = experiment.stored_config(directory)
    is_current = files.read_json(results)["eval"] == config.eval.to_dict()
    return is_current and not configuration.differences(stored, config)


def _read(directory: Path) -> tables.Run:
    settings = {
        key: value
        for key, value in configuration.flatten(experiment.stored_config(directory)).items()
        if key not in ("method", "seed", "model") and configuration.shapes_training(key)
    }
    settings["data.pseudo_labels"] = bool(settings["data.pseudo_labels"])  # Each seed has its own.
    workdir = Workdir(directory)
    settings["data"] = files.read_json(workdir.config)["data"]
    return tables.Run(files.read_json(workdir.results), settings)
