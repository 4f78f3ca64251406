"""What each command does with its flags. Each returns what it prints."""

import copy
import logging
import math
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from wscat_jax import config, presets
from wscat_jax.attacks import checks
from wscat_jax.attacks.registry import bounded
from wscat_jax.attacks.threat import NORMS, Threat
from wscat_jax.attacks.variants import attack_names
from wscat_jax.experiment import audit, dry_run, groups, resolve, run, sweeps
from wscat_jax.experiment.migration import open_run
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.experiment.write_results import Subject
from wscat_jax.inference import export as exporting
from wscat_jax.inference import predict as predicting
from wscat_jax.models import Classifier
from wscat_jax.models.external import Normalisation
from wscat_jax.report import comparison, radii, summary
from wscat_jax.report import tables as tabulating
from wscat_jax.results import Results
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import files, gpus, hosts, plugins
from wscat_jax.utils.errors import BelowThreshold, UserError, check_choice

from . import cores, flags

log = logging.getLogger("wscat_jax")


def train(args: Namespace) -> str:
    settings = _settings(args)
    normalisation = _stated_normalisation(args, settings)
    if args.dry_run:
        return dry_run.describe({args.workdir: settings}, args.overrides, normalisation)
    results = run.train(
        settings, args.workdir, normalisation=normalisation, explicit=args.overrides
    )
    return _summary(results, args.workdir)


def evaluate(args: Namespace) -> str:
    settings, threats = _settings_and_threats(args)
    _check_evaluation(args, settings, threats)
    subject = _subject(args, settings)
    done = run.evaluate(subject, threats, args.save_adversarial, args.fail_under)
    parts = [_summary(results, workdir.results_dir) for workdir, results in done]
    found, curve_page = [results for _, results in done], subject.run.workdir.curve_page
    if len(found) > 1 and hosts.is_leader():
        parts += [f"\n{radii.as_text(found, 'markdown')}\n\nThe curve is {curve_page}"]
    for results in found:
        if gate := results.gate:
            outcome, epsilon = (
                "passes" if gate["passed"] else "fails",
                results.identity.threat.describe(),
            )
            text = f"At epsilon {epsilon}, the gate at {gate['threshold']:g}% {outcome}: "
            text += f"{gate['reason']}."
            if not gate["passed"]:
                raise BelowThreshold(text, "\n".join(parts))
            parts += [text] * hosts.is_leader()
    return "\n".join(parts)


def predict(args: Namespace) -> str:
    paths = predicting.find_images(args.images)
    return predicting.predict(_model(args), paths)


def export(args: Namespace) -> str:
    if args.format != "pytorch":
        _check_out(args.out, "--out")
    exporting.export(_model(args), args.format, args.out)
    return f"Wrote {args.out}"


def sweep(args: Namespace) -> str:
    grid = flags.grid(args.grid, args.overrides)
    base, seeds = flags.load_config(args.config), flags.seeds(args)
    choices = sweeps.combinations(grid, len(seeds))
    configs = [config.update(copy.deepcopy(base), args.overrides | values) for values in choices]
    frozen = _frozen(configs, [config.flatten(keys) for keys in configs])
    explicit = flags.explicit_keys(args.config, args.overrides | grid)
    return _run_all(args, map(sweeps.of_grid, choices, frozen), explicit)


def reproduce(args: Namespace) -> str:
    configs = []
    for row in sweeps.rows(args.table, args.dataset):
        keys = flags.load_config(f"{row.dataset}:{row.method}")
        if row.supervised:
            presets.supervised(keys)
        configs.append(config.update(keys, {"model": row.model, **args.overrides}))
    frozen = _frozen(configs, [args.overrides])
    return _run_all(args, map(sweeps.of_row, frozen), config.explicit_keys("", args.overrides))


def tables(args: Namespace) -> str:
    return tabulating.render(groups.table_rows(groups.read_runs(args.directories)), args.format)


def compare(args: Namespace) -> str:
    both = [
        groups.read_group(name, groups.read_runs([path], args.epsilon))
        for name, path in zip(_short_names([args.a, args.b]), (args.a, args.b), strict=True)
    ]
    _check_out(args.out, "--out")
    return comparison.as_text(sweeps.compare(*both, page=args.out), args.format)


def _run_all(args: Namespace, configs: Iterable[sweeps.SweepConfig], explicit: set[str]) -> str:
    seeds = flags.seeds(args)
    return sweeps.run_all(
        configs, explicit, seeds, args.workdir, args.format, is_dry_run=args.dry_run
    )


def _short_names(paths: Sequence[Path]) -> list[str]:
    """For a page that may be shared, absolute paths lose the folders that they have in common."""
    common = os.path.commonpath([os.path.abspath(path.parent) for path in paths])  # noqa: PTH100
    return [os.path.relpath(path, common) if os.path.isabs(path) else str(path) for path in paths]  # noqa: PTH117


def _settings_and_threats(args: Namespace) -> tuple[ExperimentSettings, list[Threat]]:
    """The threats are those that were asked for in place of the config's."""
    workdir, overrides, given, norm = Workdir(args.workdir), args.overrides, args.epsilon, None
    if workdir.config.exists():
        own = open_run(workdir).config.settings.norm
        if overrides.get("norm", own) != own:
            check_choice("norm", norm := overrides.pop("norm"), NORMS)
            given = given or [overrides.pop("epsilon", NORMS[norm].usual_epsilon)]
    elif args.model:
        args.config = args.config or "custom"
        if given:
            overrides.setdefault("epsilon", given[-1])
    settings = _settings(args)
    return settings, [Threat(epsilon, norm=norm or settings.norm) for epsilon in given]


def _check_evaluation(args: Namespace, settings: ExperimentSettings, threats: list[Threat]) -> None:
    for threat in threats:
        checks.check_epsilon(threat)
    if len(threats) > 1 and not bounded(attack_names(settings.eval.attacks)):
        raise UserError("A curve needs an attack. Name one in eval.attacks.")
    if target := args.save_adversarial:
        if len(threats) > 1:
            raise UserError("--save-adversarial writes the images of one radius. Give only one.")
        inputs = args.checkpoint, settings.data.path, settings.data.pseudo_labels
        if target.resolve() in (files.absolute(files.run_path(path)) for path in inputs if path):
            raise UserError(f"{target} is an input. Give --save-adversarial another name.")
        if args.workdir.exists() or target.parent != args.workdir:  # An audit has yet to make it.
            _check_out(target, "--save-adversarial")


def _subject(args: Namespace, settings: ExperimentSettings) -> Subject:
    normalisation = _stated_normalisation(args, settings)
    if args.model:
        _trust([args.model])
        return audit.of_model(settings, args.workdir, args.model, normalisation)
    if args.checkpoint:
        architecture = args.overrides.get("model")
        return audit.of_checkpoint(
            settings, args.workdir, args.checkpoint, architecture, normalisation
        )
    with hosts.together():
        return Subject.of(resolve.for_evaluation(settings, args.workdir))


def _stated_normalisation(args: Namespace, settings: ExperimentSettings) -> Normalisation | None:
    """A packaged config's normalisation is that of its own networks, and says nothing of others."""
    data = settings.data
    packaged = flags.load_config(data.name if data.name in flags.PACKAGED else "custom").data
    is_stated = "data.mean" in args.overrides or (data.mean, data.std) != (
        packaged.mean,
        packaged.std,
    )
    return (data.mean, data.std) if data.mean and is_stated else None


def _settings(args: Namespace) -> ExperimentSettings:
    """Plugins that a config file or a flag names are trusted. Those of a stored config are not."""
    if args.config:
        keys = config.update(flags.load_config(args.config), args.overrides)
        (settings,) = _frozen([keys], [config.flatten(keys)])
        return resolve.resumed(
            settings, flags.explicit_keys(args.config, args.overrides), args.workdir
        )
    origin, parent = Workdir(args.workdir), args.overrides.get("train.start_from")
    if parent and not origin.config.exists():
        origin = Workdir(files.run_path(parent))
    keys = config.update(config.from_stored(open_run(origin).config.config), args.overrides)
    return _frozen([keys], [args.overrides])[0]


def _frozen(
    configs: Sequence[ConfigDict], given: Iterable[Mapping[str, Any]]
) -> list[ExperimentSettings]:
    """Also makes the CPU's devices. Only plugins among the `given` values may be imported."""
    for keys in configs:
        config.check(keys)
    batch_size = math.gcd(*(keys.train.batch_size or cores.MAX_DEVICES for keys in configs))
    cores.keep_freed_memory()
    cores.split(configs[0].cpu_devices, batch_size)
    if jax.default_backend() == "cpu":
        gpus.warn_if_unused("JAX", "Install the `gpu` extra, and a driver for CUDA 13.")
    _trust([name for values in given for name in config.plugin_names(values)])
    return list(map(config.freeze, configs))


def _check_out(path: Path, flag: str) -> None:
    files.check_target(path, flag)
    workdir = Workdir.of_results(path.resolve().parent)
    if files.is_workdir(workdir.root) and path.resolve() in workdir.paths():
        raise UserError(f"{path} is one of the run's own files. Give {flag} another name.")


def _model(args: Namespace) -> Classifier:
    _trust([args.model])
    return open_run(Workdir(args.workdir)).model(args.model)


def _trust(names: Sequence[Any]) -> None:
    """A module that is named may also lie in the current folder, as it may for `python -m`."""
    plugins.trust(names)
    if any(map(plugins.is_plugin, names)) and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _summary(results: Results, root: Path) -> str:
    if not hosts.is_leader():
        return ""
    return f"\n{summary.as_text(results)}\n\nresults.json and report.html are in {root}"
