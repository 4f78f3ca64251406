"""Runs a config file, and works out which of its keys the user has stated."""

import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wscat_jax import config
from wscat_jax.settings import KEYS, THREAT_KEYS, shapes_training
from wscat_jax.utils import keys
from wscat_jax.utils.errors import UserError

# The configs that come with wscat-jax, by name.
PACKAGED = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("configs/[!_]*.py"))}


class _FileContent(NamedTuple):
    """The result of a config file's `get_config`.

    Attributes:
        values: the value of every key, by its name with dots, once the presets have been applied.
        assigned: the values that the file assigns itself.
        choices: the methods and presets that the file has applied.
    """

    values: dict[str, Any]
    assigned: dict[str, Any]
    choices: list[str]


def load(file: Path, choices: str) -> config.Config:
    """Returns the config of a file, with a record of the keys that count as stated.

    The stated keys are a method among the `choices`, and the keys that a user's own file assigns.
    They hold over the presets. A packaged file states nothing.

    Args:
        file: a Python file that has a function `get_config`.
        choices: the methods and presets to apply, separated by commas. It may be empty.
    """
    content = _run(file, choices)
    choice_names = keys.split_names(choices)
    loaded = config.from_stored(content.values)
    loaded.choices.extend(dict.fromkeys([*content.choices, *choice_names]))

    is_packaged = file.resolve() in [path.resolve() for path in PACKAGED.values()]
    stated = {}
    if not is_packaged:
        stated = _without_copied_lines(content.assigned, config.flatten(loaded))
    method = config.named_method(choice_names)
    if method:
        stated["method"] = method
    loaded.norm = KEYS["norm"].default  # A file that states only its norm gets that norm's radius.
    loaded.stated.clear()
    return config.update(loaded, stated)


def _without_copied_lines(assigned: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values that a user's file assigns, less those copied from a packaged config.

    A file is a copy if it repeats most of the lines of its data set's config, or imports them. A
    copy should take presets as the original does. But it still states the threat and the other keys
    of an evaluation.

    Args:
        assigned: the values that the file assigns.
        values: every key's value once the presets have been applied.
    """
    original = PACKAGED.get(values["data.name"], PACKAGED["custom"])
    packaged = _run(original, choices="").assigned
    shared = packaged.keys() & assigned.keys()
    repeated = {key for key in shared if np.array_equal(assigned[key], packaged[key])}
    is_copy = len(repeated) > len(packaged) / 2
    if not is_copy:
        return dict(assigned)
    stated = {key: value for key, value in assigned.items() if key not in repeated}
    for key in repeated:
        if (key in THREAT_KEYS or not shapes_training(key)) and values[key] == packaged[key]:
            stated[key] = values[key]
    return stated


def _run(file: Path, choices: str) -> _FileContent:
    """Runs a config file, and calls its `get_config`. Any failure becomes a `UserError`."""
    try:
        get_config = runpy.run_path(str(file))["get_config"]
        loaded = get_config(choices) if choices else get_config()
        values = config.flatten(loaded)
    except UserError:
        raise
    except (Exception, SystemExit) as error:  # The file is the user's, and may fail in any way.
        raise UserError(f"Cannot load the config {file}: {error!r}") from error
    if isinstance(loaded, config.Config):
        return _FileContent(values, assigned=config.stated_values(loaded), choices=loaded.choices)
    # A plain ConfigDict holds only the values that the file has put there.
    return _FileContent(values, assigned=values, choices=[])
