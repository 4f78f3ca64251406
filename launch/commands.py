"""What each command does with its flags. Each returns what it prints."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from wscat_jax import experiment, presets, sweeps
from wscat_jax import export as exporting
from wscat_jax import predict as predicting
from wscat_jax.errors import UserError
from wscat_jax.report import summary
from wscat_jax.workdir import Workdir

from . import flags


def train(args: Namespace) -> str:
    results = experiment.train(_config(args), args.workdir)
    return _summary(results, args.workdir) if results else ""


def evaluate(args: Namespace) -> str:
    if args.checkpoint:
        results = experiment.audit(_config(args), args.workdir, args.checkpoint)
    else:
        results = experiment.evaluate(_config(args), args.workdir)
    return _summary(results, args.workdir)


def predict(args: Namespace) -> str:
    paths = predicting.find_images(args.images)
    return predicting.predict(experiment.stored_model(args.workdir), paths)


def export(args: Namespace) -> str:
    if args.out.resolve() in Workdir(args.workdir.resolve()).own_files():
        raise UserError(f"{args.out} is one of the run's own files. Give --out another name.")
    exporting.export(experiment.stored_model(args.workdir), args.format, args.out)
    return f"Wrote {args.out}"


def reproduce(args: Namespace) -> str:
    configs = []
    for seed in args.seeds:
        for row in sweeps.rows(args.table, args.dataset):
            config = flags.load_config(f"{row.dataset}:{row.method}")
            if row.supervised:
                presets.supervised(config)
            config.model, config.seed = row.model, seed
            configs.append(flags.override(config, args.overrides))
    return sweeps.tabulate(sweeps.run_all(configs, args.workdir), args.format)


def tables(args: Namespace) -> str:
    return sweeps.tabulate(args.directories, args.format)


def _config(args: Namespace) -> ConfigDict:
    if args.config:
        return flags.override(flags.load_config(args.config), args.overrides)
    if not Workdir(args.workdir).config.exists():
        raise UserError(f"{args.workdir} holds no run. Start one with `train` and --config.")
    return flags.override(experiment.stored_config(args.workdir), args.overrides)


def _summary(results: Mapping[str, Any], root: Path) -> str:
    return f"\n{summary.as_text(results)}\n\nresults.json and report.html are in {root}"
