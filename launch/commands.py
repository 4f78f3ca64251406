"""What each command does with its flags. Each returns what it prints."""

import copy
import logging
import math
import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from wscat_jax import config, presets
from wscat_jax.evaluation import differences
from wscat_jax.experiment import groups, reading, run, sweeps
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.inference import export as exporting
from wscat_jax.inference import predict as predicting
from wscat_jax.models import Classifier
from wscat_jax.report import comparison, summary
from wscat_jax.report import tables as tabulating
from wscat_jax.results import Results
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import files, hosts, plugins
from wscat_jax.utils.errors import UserError

from . import cores, flags

log = logging.getLogger("wscat_jax")


def train(args: Namespace) -> str:
    return _summary(run.train(_settings(args), args.workdir), args.workdir)


def evaluate(args: Namespace) -> str:
    settings = _settings(args)
    root, options = args.workdir, (args.epsilon, args.save_adversarial)
    if target := args.save_adversarial:
        inputs = args.checkpoint, settings.data.path, settings.teacher.pseudo_labels
        if target.resolve() in (files.absolute(files.run_path(path)) for path in inputs if path):
            raise UserError(f"{target} is an input. Give --save-adversarial another name.")
        if root.exists() or target.parent != root:  # An audit has yet to make its folder.
            _check_out(target, "--save-adversarial")
    if args.checkpoint:
        architecture = args.overrides.get("model")
        results = run.evaluate_checkpoint(settings, root, args.checkpoint, architecture, *options)
    else:
        results = run.evaluate(settings, root, *options)
    return _summary(results, Workdir(root).at(args.epsilon).results_dir)


def predict(args: Namespace) -> str:
    paths = predicting.find_images(args.images)
    return predicting.predict(_model(args), paths)


def export(args: Namespace) -> str:
    _check_out(args.out, "--out")
    exporting.export(_model(args), args.format, args.out)
    return f"Wrote {args.out}"


def sweep(args: Namespace) -> str:
    grid = flags.grid(args.grid, args.overrides)
    base, seeds = flags.load_config(args.config), flags.seeds(args)
    choices = sweeps.combinations(grid, len(seeds))
    configs = [config.update(copy.deepcopy(base), args.overrides | values) for values in choices]
    frozen = _frozen(configs, [config.flatten(keys) for keys in configs])
    sweep_configs = map(sweeps.of_grid, choices, frozen)
    return sweeps.run_all(sweep_configs, seeds, args.workdir, args.format)


def reproduce(args: Namespace) -> str:
    configs = []
    for row in sweeps.rows(args.table, args.dataset):
        keys = flags.load_config(f"{row.dataset}:{row.method}")
        if row.supervised:
            presets.supervised(keys)
        configs.append(config.update(keys, {"model": row.model, **args.overrides}))
    frozen = _frozen(configs, [args.overrides])
    sweep_configs = map(sweeps.of_row, frozen)
    return sweeps.run_all(sweep_configs, flags.seeds(args), args.workdir, args.format)


def tables(args: Namespace) -> str:
    return tabulating.render(groups.table_rows(groups.read_runs(args.directories)), args.format)


def compare(args: Namespace) -> str:
    both = [
        groups.read_group(str(path), groups.read_runs([path], args.epsilon))
        for path in (args.a, args.b)
    ]
    _check_out(args.out, "--out")
    found = differences.compare(*both)
    files.write_bytes(args.out, comparison.render(both, [found]).encode())
    log.info("The page is %s", args.out)
    return comparison.as_text(found, args.format)


def _settings(args: Namespace) -> ExperimentSettings:
    """Plugins that a config file or a flag names are trusted. Those of a stored config are not."""
    if args.config:
        keys = config.update(flags.load_config(args.config), args.overrides)
    else:
        source, parent = Workdir(args.workdir), args.overrides.get("train.start_from")
        if parent and not source.config.exists():
            source = Workdir(files.run_path(parent))
        keys = config.update(config.from_stored(reading.read_config(source).config), args.overrides)
    return _frozen([keys], [config.flatten(keys) if args.config else args.overrides])[0]


def _frozen(
    configs: Sequence[ConfigDict], given: Iterable[Mapping[str, Any]]
) -> list[ExperimentSettings]:
    """Also makes the CPU's devices. Only plugins among the `given` values may be imported."""
    for keys in configs:
        config.check(keys)
    batch_size = math.gcd(*(keys.train.batch_size or cores.MAX_DEVICES for keys in configs))
    cores.split(configs[0].cpu_devices, batch_size)
    _trust([name for values in given for name in config.plugin_names(values)])
    return list(map(config.freeze, configs))


def _check_out(path: Path, flag: str) -> None:
    files.check_target(path, flag)
    workdir = Workdir.of_results(path.resolve().parent)
    if files.is_workdir(workdir.root) and path.resolve() in workdir.paths():
        raise UserError(f"{path} is one of the run's own files. Give {flag} another name.")


def _model(args: Namespace) -> Classifier:
    _trust([args.model])
    return reading.read_model(Workdir(args.workdir), args.model)


def _trust(names: Sequence[Any]) -> None:
    """A module that is named may also lie in the current folder, as it may for `python -m`."""
    plugins.trust(names)
    if any(map(plugins.is_plugin, names)) and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _summary(results: Results, root: Path) -> str:
    if not hosts.is_leader():
        return ""
    return f"\n{summary.as_text(results)}\n\nresults.json and report.html are in {root}"
