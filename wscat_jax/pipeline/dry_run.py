"""Checks runs as `train` would, and describes them. It writes nothing to their work directories."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wscat_jax.data import sources
from wscat_jax.pipeline import unread_keys
from wscat_jax.pipeline.train import plan_training
from wscat_jax.presets import AUTO
from wscat_jax.report.text import printable
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import keys
from wscat_jax.workdir.paths import Workdir


def describe(runs: Mapping[Path, ExperimentSettings]) -> str:
    """The first config in full, how the others differ from it, and the list of the runs.

    Of the new runs that differ only in their seed, the first stands for all.
    """
    lines, first, checked = [], dict[str, Any](), set()
    for root, given in runs.items():
        Workdir(root).check_usable()
        signature = repr(given.values() | {"seed": 0})
        if signature in checked and not Workdir(root).config.exists():
            continue
        settings, plan = _resolved(given, root)
        if signature not in checked:
            if not Workdir(root).model.exists():
                unread_keys.mention(settings, settings.stated)
            values = settings.values()
            changed = {k: v for k, v in values.items() if k not in first or first[k] != v}
            heading = f"{root} differs from that in:" if first else f"The config of {root}:"
            lines += [heading, *(f"  {k} = {_show(k, v)}" for k, v in changed.items()), *plan, ""]
            first = first or values
        checked.add(signature)
    lines.append(f"{len(runs)} run{'s' * (len(runs) > 1)}. Nothing has been trained or written.")
    lines += [f"  {root}: {_state(Workdir(root))}" for root in runs]
    return "\n".join(map(printable, lines))


def _resolved(settings: ExperimentSettings, root: Path) -> tuple[ExperimentSettings, list[str]]:
    """Returns the settings with every key chosen, and lines that describe the data and the plan."""
    if sources.needs_download(settings.data):
        return settings, [f"{settings.data.name} is yet to be downloaded, so it was not checked."]
    run, plan = plan_training(settings, root)
    lines = run.data.describe().splitlines()
    if plan:
        lines += [*plan.describe(), plan.describe_length()]
    return run.settings, lines


def _show(name: str, value: Any) -> str:
    if value is AUTO:
        return "chosen from the data"
    return repr(value) if isinstance(value, str) else keys.format_value(name, value)


def _state(workdir: Workdir) -> str:
    if workdir.model.exists():
        return "trained already"
    return "resumes" if workdir.config.exists() else "new"
