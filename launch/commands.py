"""What each command does with its flags. Each returns what it prints."""

import functools
import logging
import math
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from wscat_jax import config
from wscat_jax.attacks.registry import bounded
from wscat_jax.attacks.threat import Threat
from wscat_jax.attacks.variants import attack_names
from wscat_jax.inference import export as exporting
from wscat_jax.inference import predict as predicting
from wscat_jax.models import Classifier
from wscat_jax.pipeline import audit, dry_run, resolve
from wscat_jax.pipeline.evaluate import evaluate_threats
from wscat_jax.pipeline.evaluated_model import EvaluatedModel
from wscat_jax.pipeline.request import Request, for_evaluation, to_config, to_settings
from wscat_jax.pipeline.train import train_and_evaluate
from wscat_jax.report import radii, summary
from wscat_jax.results import Results
from wscat_jax.runtime import gpus, hosts
from wscat_jax.settings import ExperimentSettings
from wscat_jax.sweeps import comparison, grids, grouping
from wscat_jax.sweeps import tables as tabulating
from wscat_jax.utils import files, own_files, plugins
from wscat_jax.utils.errors import BelowThreshold, UserError
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir

from . import cores, flags

log = logging.getLogger("wscat_jax")


def train(args: Namespace) -> str:
    request = _request(args.config, args.overrides)
    _set_up_process([request], args.workdir)
    settings = to_settings(request, args.workdir)
    if args.dry_run:
        return dry_run.describe({args.workdir: settings})
    return _summary(train_and_evaluate(settings, args.workdir), args.workdir)


def evaluate(args: Namespace) -> str:
    spec, overrides = args.config, args.overrides
    is_new = not Workdir(args.workdir).config.exists()
    if args.model and (is_new or "data.path" in overrides):  # The command says all there is to say.
        spec = spec or "custom"
    if args.model and is_new and args.epsilon:
        overrides = {"epsilon": args.epsilon[-1]} | overrides
    request = _request(spec, overrides)
    _set_up_process([request], args.workdir)
    is_audit = bool(args.model or args.checkpoint)
    settings, threats = for_evaluation(request, args.workdir, args.epsilon, is_audit=is_audit)
    _check_evaluation(args, settings, threats)
    model = _evaluated_model(args, settings)
    done = evaluate_threats(model, threats, args.save_adversarial, args.fail_under)
    parts = [_summary(results, workdir.results_dir) for workdir, results in done]
    found, curve_page = [results for _, results in done], model.run.workdir.curve_page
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
        _check_out(args.out, "--out", own_files.is_model)
    exporting.export(_model(args), args.format, args.out)
    return f"Wrote {args.out}"


def sweep(args: Namespace) -> str:
    grid = flags.grid(args.grid, args.overrides)
    request = _request(args.config, args.overrides)
    combinations = grids.combinations(grid, len(flags.seeds(args)))
    return _run_all(args, [grids.of_grid(values, request) for values in combinations])


def reproduce(args: Namespace) -> str:
    configs = []
    for row in grids.rows(args.table, args.dataset):
        choices = f"supervised,{row.method}" if row.supervised else row.method
        request = _request(f"{row.dataset}:{choices}", {"model": row.model, **args.overrides})
        configs.append(grids.of_row(request))
    return _run_all(args, configs)


def tables(args: Namespace) -> str:
    return tabulating.render(grouping.table_rows(grouping.read_runs(args.directories)), args.format)


def compare(args: Namespace) -> str:
    both = [
        grouping.read_group(name, grouping.read_runs([path], args.epsilon))
        for name, path in zip(_short_names([args.a, args.b]), (args.a, args.b), strict=True)
    ]
    _check_out(args.out, "--out", own_files.is_page)
    return comparison.as_text(grids.compare(*both, page=args.out), args.format)


def _request(spec: str | None, overrides: Mapping[str, Any]) -> Request:
    return Request(flags.load_config(spec) if spec else None, overrides)


def _run_all(args: Namespace, configs: Sequence[grids.SweepConfig]) -> str:
    _set_up_process([request for _, request in configs], args.workdir)
    seeds = flags.seeds(args)
    return grids.run_all(configs, seeds, args.workdir, args.format, is_dry_run=args.dry_run)


def _short_names(paths: Sequence[Path]) -> list[str]:
    """For a page that may be shared, absolute paths lose the folders that they have in common."""
    common = os.path.commonpath([os.path.abspath(path.parent) for path in paths])  # noqa: PTH100
    return [os.path.relpath(path, common) if os.path.isabs(path) else str(path) for path in paths]  # noqa: PTH117


def _check_evaluation(args: Namespace, settings: ExperimentSettings, threats: list[Threat]) -> None:
    if len(threats) > 1 and not bounded(attack_names(settings.eval.attacks)):
        raise UserError("A curve needs an attack. Name one in eval.attacks.")
    if target := args.save_adversarial:
        if len(threats) > 1:
            raise UserError("--save-adversarial writes the images of one radius. Give only one.")
        inputs = args.checkpoint, settings.data.path, settings.data.pseudo_labels
        if target.resolve() in (files.absolute(files.run_path(path)) for path in inputs if path):
            raise UserError(f"{target} is an input. Give --save-adversarial another name.")
        if args.workdir.exists() or target.parent != args.workdir:  # An audit has yet to make it.
            is_ours = functools.partial(own_files.holds_arrays, names=("clean", "epsilon"))
            _check_out(target, "--save-adversarial", is_ours)


def _evaluated_model(args: Namespace, settings: ExperimentSettings) -> EvaluatedModel:
    if args.model:
        _trust([args.model])
        return audit.of_model(settings, args.workdir, args.model)
    if args.checkpoint:
        return audit.of_checkpoint(settings, args.workdir, args.checkpoint)
    with hosts.together():
        return EvaluatedModel.of_finished_run(resolve.for_evaluation(settings, args.workdir))


def _set_up_process(requests: Sequence[Request], root: Path) -> None:
    """Makes the CPU's devices, and lets the requests' own code be found.

    This comes before any such code is imported, since an import may start JAX.
    """
    configs = [to_config(request, root) for request in requests]
    batch_size = math.gcd(*(keys.train.batch_size or cores.MAX_DEVICES for keys in configs))
    cores.keep_freed_memory()
    cores.split(configs[0].cpu_devices, batch_size)
    if jax.default_backend() == "cpu":
        gpus.warn_if_unused("JAX", "Install the `gpu` extra, and a driver for CUDA 13.")
    for keys in configs:
        _search_current_folder(config.plugin_names(config.flatten(keys)))


def _check_out(path: Path, flag: str, is_ours: Callable[[Path], bool]) -> None:
    """Refuses an output that would replace any file but an earlier output of its kind."""
    workdir = Workdir.of_results(path.resolve().parent)
    if files.is_workdir(workdir.root) and path.resolve() in workdir.paths():
        raise UserError(f"{path} is one of the run's own files. Give {flag} another name.")
    own_files.check_replaceable(path, flag, is_ours)


def _model(args: Namespace) -> Classifier:
    _trust([args.model])
    return open_run(Workdir(args.workdir)).model(args.model)


def _trust(names: Sequence[Any]) -> None:
    plugins.trust(names)
    _search_current_folder(names)


def _search_current_folder(names: Sequence[Any]) -> None:
    """Lets a module that is named lie in the current folder, as it may for `python -m`."""
    if any(map(plugins.is_plugin, names)) and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _summary(results: Results, root: Path) -> str:
    if not hosts.is_leader():
        return ""
    return f"\n{summary.as_text(results)}\n\nresults.json and report.html are in {root}"
