"""The commands. Each one takes the parsed flags, calls the library, and returns the text to print.

Besides the flags that `arguments.py` declares, the namespace has `overrides`: the values of the
--config.KEY flags, by key.
"""

import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wscat_jax.inference import export as exporting
from wscat_jax.inference import predict as predicting
from wscat_jax.pipeline import dry_run
from wscat_jax.pipeline.evaluate import evaluate_threats
from wscat_jax.pipeline.request import Request, for_evaluation, to_settings
from wscat_jax.pipeline.train import train_and_evaluate
from wscat_jax.report import radii, summary
from wscat_jax.results import Results
from wscat_jax.runtime import hosts
from wscat_jax.sweeps import comparison, differences, grouping, named_sweeps, runner, variations
from wscat_jax.sweeps import evaluation as sweep_evaluation
from wscat_jax.sweeps import tables as sweep_tables
from wscat_jax.utils import own_files
from wscat_jax.utils.errors import BelowThreshold, UserError
from wscat_jax.workdir.paths import Workdir

from . import checks, flags, model_choice, process


def train(args: Namespace) -> str:
    """Trains or resumes a run, evaluates its model, and returns the summary of the results.

    With --dry-run, it trains nothing, and returns a description of the run.
    """
    request = _request(args.config, args.overrides)
    process.prepare_for([request], args.workdir)
    settings = to_settings(request, args.workdir)
    if args.dry_run:
        return dry_run.describe({args.workdir: settings})
    return _summary(train_and_evaluate(settings, args.workdir), args.workdir)


def evaluate(args: Namespace) -> str:
    """Attacks a run's model or an external one, and returns the summary of each radius.

    If --workdir is a folder of runs, it attacks the model of each, and returns their table.

    Raises:
        BelowThreshold: if the model fails --fail-under at any radius. The error holds the text.
    """
    request = _evaluation_request(args)
    is_audit = bool(args.model or args.checkpoint)
    run_folders = [] if is_audit else sweep_evaluation.find_runs(args.workdir)
    if run_folders:
        return _evaluate_runs(args, request, run_folders)
    root = _model_folder(args.workdir, args.last_epoch)
    process.prepare_for([request], root)
    settings, threats = for_evaluation(request, root, args.epsilon, is_audit=is_audit)
    checks.check_curve(settings, threats)
    if args.save_adversarial:
        checks.check_adversarial_file(
            args.save_adversarial, settings, threats, root, [args.checkpoint, args.transfer]
        )
    model = model_choice.model_to_evaluate(settings, root, args.model, args.checkpoint)
    evaluations = evaluate_threats(
        model, threats, args.save_adversarial, args.fail_under, args.transfer
    )

    sections = [_summary(results, workdir.results_dir) for workdir, results in evaluations]
    results_by_radius = [results for _, results in evaluations]
    if len(results_by_radius) > 1 and hosts.is_leader():
        table = radii.as_text(results_by_radius, "markdown")
        sections.append(f"\n{table}\n\nThe curve is {model.run.workdir.curve_page}")
    for results in results_by_radius:
        if not results.gate:
            continue
        if not results.gate["passed"]:
            raise BelowThreshold(summary.describe_gate(results), "\n".join(sections))
        if hosts.is_leader():
            sections.append(summary.describe_gate(results))
    return "\n".join(sections)


def predict(args: Namespace) -> str:
    """Classifies image files with a run's model, and returns the predictions as CSV."""
    paths = predicting.find_images(args.images)
    root = _model_folder(args.workdir, args.last_epoch)
    return predicting.predict(model_choice.trained_model(root, args.model), paths)


def export(args: Namespace) -> str:
    """Writes a run's model in the chosen format, and returns a line that says where."""
    if args.format != "pytorch":  # That export is a folder, which the exporter checks itself.
        checks.check_output(args.out, "--out", own_files.is_model)
    root = _model_folder(args.workdir, args.last_epoch)
    exporting.export(model_choice.trained_model(root, args.model), args.format, args.out)
    return f"Wrote {args.out}"


def sweep(args: Namespace) -> str:
    """Runs every combination of the --grid values for each seed, and returns the table."""
    grid = flags.grid(args.grid, args.overrides)
    request = _request(args.config, args.overrides)
    return _run_sweep(args, variations.from_grid(grid, request, len(flags.seeds(args))))


def reproduce(args: Namespace) -> str:
    """Runs the rows of a named sweep for each seed, and returns the table."""
    row_variations = []
    for row in named_sweeps.rows(args.table, args.dataset):
        choices = f"supervised,{row.method}" if row.supervised else row.method
        request = _request(f"{row.dataset}:{choices}", {"model": row.model, **args.overrides})
        row_variations.append(variations.from_table_row(request))
    return _run_sweep(args, row_variations)


def tables(args: Namespace) -> str:
    """Returns the table of the finished runs in or below the directories."""
    runs = grouping.read_runs(args.directories, last_epoch=args.last_epoch)
    if args.per_run:
        return sweep_tables.render_runs(runs, args.format)
    return sweep_tables.render(grouping.table_rows(runs), args.format)


def compare(args: Namespace) -> str:
    """Compares two runs or groups of seeds, writes their page, and returns their differences."""
    first_name, second_name = _short_names([args.a, args.b])

    def read_group(name: str, folder: Path) -> grouping.Group:
        runs = grouping.read_runs([folder], args.epsilon, last_epoch=args.last_epoch)
        return grouping.read_group(f"{name} (last epoch)" if args.last_epoch else name, runs)

    first = read_group(first_name, args.a)
    second = read_group(second_name, args.b)
    checks.check_output(args.out, "--out", own_files.is_page)
    result = differences.compare(first, second)
    comparison.write_page(result, args.out)
    return comparison.as_text(result, args.format)


def _request(config_flag: str | None, overrides: Mapping[str, Any]) -> Request:
    """Returns the request that the value of --config and the --config.KEY flags make."""
    return Request(flags.load_config(config_flag) if config_flag else None, overrides)


def _model_folder(root: Path, last_epoch: bool) -> Path:
    """Returns a run's work directory or, with --last-epoch, the folder of its last epoch."""
    return Workdir(root).last_epoch.root if last_epoch else root


def _evaluate_runs(args: Namespace, request: Request, folders: Sequence[Path]) -> str:
    """Checks the request for each of the runs, then evaluates them all, and returns their table."""
    if args.save_adversarial:
        raise UserError(
            f"--save-adversarial writes the images of one run, but {args.workdir} is a folder of "
            f"runs. Give one of them, such as --workdir={folders[0]}."
        )
    process.prepare_for([request], folders[0])
    jobs = {}
    for folder in folders:
        root = _model_folder(folder, args.last_epoch)
        settings, threats = for_evaluation(request, root, args.epsilon, is_audit=False)
        checks.check_curve(settings, threats)
        jobs[root] = (settings, threats)
    return sweep_evaluation.evaluate_all(jobs, args.workdir, args.fail_under, args.transfer)


def _evaluation_request(args: Namespace) -> Request:
    """Returns the request of `evaluate`, with the defaults that an audit of --model has.

    Such an audit takes the config `custom` if its work directory is new or it names its data, since
    the flags then say all that is needed. A new work directory takes the largest --epsilon as its
    own radius.
    """
    config_flag = args.config
    overrides = args.overrides
    is_new = not Workdir(args.workdir).config.exists()
    if args.model and not config_flag and (is_new or "data.path" in overrides):
        config_flag = "custom"
    if args.model and is_new and args.epsilon:
        overrides = {"epsilon": args.epsilon[-1], **overrides}
    return _request(config_flag, overrides)


def _run_sweep(args: Namespace, sweep_variations: Sequence[variations.Variation]) -> str:
    """Runs each variation for each seed, and returns the table, or the text of a dry run."""
    process.prepare_for([variation.request for variation in sweep_variations], args.workdir)
    seeds = flags.seeds(args)
    return runner.run_all(
        sweep_variations, seeds, args.workdir, args.format, task=args.task, is_dry_run=args.dry_run
    )


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Returns a name for each path that is fit for a page that may be shared.

    An absolute path loses the folders that all the paths have in common. A relative one stays.
    """
    common = os.path.commonpath([os.path.abspath(path.parent) for path in paths])  # noqa: PTH100
    return [os.path.relpath(path, common) if os.path.isabs(path) else str(path) for path in paths]  # noqa: PTH117


def _summary(results: Results, folder: Path) -> str:
    """Returns the results as text, with the folder that holds them. Only the leader has a text."""
    if not hosts.is_leader():
        return ""
    return f"\n{summary.as_text(results)}\n\nresults.json and report.html are in {folder}"
