"""Checks runs as `train` would, and describes them. It writes nothing to their work directories."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wscat_jax.data import sources
from wscat_jax.pipeline import resolve, unread_keys
from wscat_jax.pipeline.train import plan_training
from wscat_jax.presets import AUTO
from wscat_jax.report.text import printable
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import keys
from wscat_jax.workdir.paths import Workdir


def describe(runs: Mapping[Path, ExperimentSettings]) -> str:
    """Checks the runs without training them, and returns a text that says what would be trained.

    The text has the first config in full, how the others differ from it, and the list of the runs.
    Of the new runs that differ only in their seed, only the first is checked.

    Args:
        runs: the settings of each run, by its work directory.
    """
    lines: list[str] = []
    first_values: dict[str, Any] = {}
    described = set()
    for root, requested in runs.items():
        workdir = Workdir(root)
        workdir.check_usable()
        config_without_seed = repr(requested.values() | {"seed": 0})
        if config_without_seed in described:
            if workdir.config.exists():  # Each run that has begun must match its stored config.
                _resolve(requested, root)
            continue
        described.add(config_without_seed)
        settings, plan_lines = _resolve(requested, root)
        if not workdir.model.exists():
            unread_keys.mention(settings)
        lines.append(f"{root} differs from that in:" if first_values else f"The config of {root}:")
        lines += [*_key_lines(settings.values(), first_values), *plan_lines, ""]
        first_values = first_values or settings.values()

    count = f"{len(runs)} runs" if len(runs) > 1 else "1 run"
    lines.append(f"{count}. Nothing has been trained or written.")
    lines += [f"  {root}: {_describe_progress(Workdir(root))}" for root in runs]
    return "\n".join(map(printable, lines))


def _resolve(settings: ExperimentSettings, root: Path) -> tuple[ExperimentSettings, list[str]]:
    """Returns the settings with every key chosen, and lines that describe the data and the plan."""
    if sources.needs_download(settings.data):
        return settings, [f"{settings.data.name} is yet to be downloaded, so it was not checked."]
    run, plan = plan_training(resolve.for_training(settings, root))
    lines = run.data.describe().splitlines()
    if plan:
        lines += [*plan.describe(), plan.describe_length()]
    return run.settings, lines


def _key_lines(values: Mapping[str, Any], baseline: Mapping[str, Any]) -> list[str]:
    """Returns a line `key = value` for each of the `values` that the `baseline` does not share."""
    return [
        f"  {name} = {_format_value(name, value)}"
        for name, value in values.items()
        if name not in baseline or baseline[name] != value
    ]


def _format_value(name: str, value: Any) -> str:
    """Returns the value of the config key `name` as text for the terminal."""
    if value is AUTO:
        return "chosen from the data"
    return repr(value) if isinstance(value, str) else keys.format_value(name, value)


def _describe_progress(workdir: Workdir) -> str:
    """Returns a word or two that say whether the run is new, would resume, or has finished."""
    if workdir.model.exists():
        return "trained already"
    return "resumes" if workdir.config.exists() else "new"
