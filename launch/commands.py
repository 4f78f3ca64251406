"""What each command does with its flags. Each returns what it prints."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from wscat_jax import config, presets
from wscat_jax.experiment import run, sweeps
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.inference import export as exporting
from wscat_jax.inference import predict as predicting
from wscat_jax.models import Classifier
from wscat_jax.report import summary
from wscat_jax.settings import Settings
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.plugins import Plugins

from . import cores, flags


def train(args: Namespace) -> str:
    settings, plugins = _settings(args)
    return _summary(run.train(settings, args.workdir, plugins), args.workdir)


def evaluate(args: Namespace) -> str:
    settings, plugins = _settings(args)
    if args.checkpoint:
        results = run.audit(settings, args.workdir, plugins, args.checkpoint)
    else:
        results = run.evaluate(settings, args.workdir, plugins)
    return _summary(results, args.workdir)


def predict(args: Namespace) -> str:
    paths = predicting.find_images(args.images)
    return predicting.predict(_model(args), paths)


def export(args: Namespace) -> str:
    if args.out.resolve() in Workdir(files.absolute(args.workdir)).own_files():
        raise UserError(f"{args.out} is one of the run's own files. Give --out another name.")
    exporting.export(_model(args), args.format, args.out)
    return f"Wrote {args.out}"


def reproduce(args: Namespace) -> str:
    plugins, configs = _plugins(config.named_in(args.overrides)), []
    for seed in args.seeds:
        for row in sweeps.rows(args.table, args.dataset):
            keys = flags.load_config(f"{row.dataset}:{row.method}")
            if row.supervised:
                presets.supervised(keys)
            keys.model, keys.seed = row.model, seed
            configs.append(config.freeze(config.update(keys, args.overrides), plugins))
    return sweeps.tabulate(sweeps.run_all(configs, args.workdir, plugins), args.format)


def tables(args: Namespace) -> str:
    return sweeps.tabulate(args.directories, args.format)


def _settings(args: Namespace) -> tuple[Settings, Plugins]:
    """A config file and flags are the caller's own words. A stored config is not."""
    if args.config:
        keys = config.update(flags.load_config(args.config), args.overrides)
    else:
        source, earlier = Workdir(args.workdir), args.overrides.get("train.start_from")
        if earlier and not source.config.exists():
            source = Workdir(files.run_path(earlier))
        keys = config.update(config.from_stored(source.read_config()["config"]), args.overrides)
    config.check(keys)
    cores.split(keys.cpu_devices, keys.train.batch_size)
    plugins = _plugins(config.named_in(config.flatten(keys) if args.config else args.overrides))
    return config.freeze(keys, plugins), plugins


def _model(args: Namespace) -> Classifier:
    _plugins([args.model])
    return run.stored_model(args.workdir, args.model)


def _plugins(names: Iterable[Any]) -> Plugins:
    """A module that is named may also lie in the current folder, as it may for `python -m`."""
    plugins = Plugins(names)
    if plugins.names and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return plugins


def _summary(results: Mapping[str, Any] | None, root: Path) -> str:
    if results is None:  # Only the leading host has them.
        return ""
    return f"\n{summary.as_text(results)}\n\nresults.json and report.html are in {root}"
