"""Turns the text of flags into values: a config, its keys, paths, radii, seeds and grids.

argparse puts the name of a converter into its message, as in "invalid radius value". So each
converter is named for its result.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from wscat_jax import config
from wscat_jax.settings import KEYS
from wscat_jax.utils import files, keys, numbers
from wscat_jax.utils.errors import UserError, check_choice

from . import config_files
from .config_files import PACKAGED

PREFIX = "--config."


class Parser(argparse.ArgumentParser):
    """A parser that reports a mistake in one line, and takes no abbreviations of flags.

    An abbreviation would stop working once a later release added a flag that begins alike.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        """Raises the message as a `UserError`, where argparse would print its usage and exit."""
        raise UserError(f"{message[0].upper()}{message[1:]}. See --help.")


def load_config(text: str) -> config.Config:
    """Returns the config that the value of --config names.

    Args:
        text: FILE.py or the NAME of a packaged config. A colon may follow, and then a method and
            presets, which are separated by commas.
    """
    name, _, choices = text.partition(":")
    if not name.endswith(".py"):
        check_choice("config", name, PACKAGED)
    return config_files.load(PACKAGED.get(name, files.user_path(name)), choices)


def add_keys(command: argparse.ArgumentParser) -> None:
    """Adds a flag for each config key, such as --config.train.epochs=10.

    Add the command's other flags first, since this function fixes the usage line.
    """
    group = command.add_argument_group(
        "config keys",
        "The defaults are what a config starts from. A method of your own adds "
        f"{PREFIX}{keys.METHOD_SECTION}.NAME.",
    )
    command.set_defaults(takes_keys=True)
    usage = command.format_usage().removeprefix("usage: ").rstrip()
    command.usage = f"{usage} [{PREFIX}KEY=VALUE ...]"  # In place of a list of all the keys.
    for key in config.describe_keys():
        notes = []
        if key.default:
            notes.append(f"default: {key.default}")
        if key.valid:
            notes.append(key.valid)
        text = f"{key.meaning} ({'; '.join(notes)})" if notes else key.meaning
        group.add_argument(
            PREFIX + key.name,
            dest=PREFIX + key.name,
            type=keys.PARSERS[key.kind],
            default=argparse.SUPPRESS,
            metavar=key.kind.__name__.upper(),
            help=text.replace("%", "%%"),  # argparse takes a lone % for a placeholder.
        )


def overrides(args: argparse.Namespace, unknown: Sequence[str]) -> dict[str, Any]:
    """Returns the values of the --config.KEY flags, by key, and refuses any unknown argument.

    Args:
        args: the flags that the command's parser knows.
        unknown: the arguments that it has left. Only a method's own settings may be among them.
    """
    method_args = _parse_method_settings(unknown, takes_keys="takes_keys" in args)
    values = {}
    for namespace in (args, method_args):
        for flag, value in vars(namespace).items():
            if flag.startswith(PREFIX):
                values[flag.removeprefix(PREFIX)] = value
    return values


def _parse_method_settings(arguments: Sequence[str], takes_keys: bool) -> argparse.Namespace:
    """Parses --config.method_settings.NAME flags, and refuses every other argument.

    The values stay text, since only the method knows their types. A command that takes no config
    keys refuses these flags too.
    """
    parser = Parser(add_help=False)
    if takes_keys:
        for flag in dict.fromkeys(argument.partition("=")[0] for argument in arguments):
            if flag.startswith(f"{PREFIX}{keys.METHOD_SECTION}."):
                parser.add_argument(flag, dest=flag)
            elif flag.startswith(PREFIX):  # A misspelt key gets a suggestion.
                check_choice("config key", flag.removeprefix(PREFIX), KEYS)
    method_args, rest = parser.parse_known_args(arguments)
    if rest:
        parser.error(f"unknown argument {rest[0]!r}")
    return method_args


def path(text: str) -> Path:
    """Returns the local path that the text names."""
    return _convert_path(text, files.user_path)


def run_path(text: str) -> Path:
    """Returns the path of a work directory, which may lie in a bucket."""
    return _convert_path(text, files.run_path)


def _convert_path(text: str, convert: Callable[[str], Path]) -> Path:
    """Returns `convert(text)`. It reports an empty or refused path in the way argparse expects."""
    if not text:
        raise argparse.ArgumentTypeError("invalid path: it is empty")
    try:
        return convert(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from error


def radius(text: str) -> float:
    """Returns the value of a decimal, or of a fraction such as 8/255."""
    return numbers.number(text) + 0.0  # Adding 0 turns -0 into 0.


def radii(text: str) -> list[float]:
    """Returns the distinct radii of a list with commas, the smallest first."""
    return sorted({radius(part) for part in text.split(",")})


def percentage(text: str) -> float:
    """Returns a number from 0 to 100, which may be written with a percent sign."""
    value = float(text.removesuffix("%"))
    if not 0 <= value <= 100:
        raise argparse.ArgumentTypeError(f"{text} is no percentage from 0 to 100")
    return value


def integers(text: str) -> list[int]:
    """Returns the distinct integers of a list with commas, in their order."""
    return list(dict.fromkeys(int(part) for part in text.split(",")))


def seeds(args: argparse.Namespace) -> list[int]:
    """Returns the checked seeds of a sweep: that of --config.seed alone, or else --seeds."""
    chosen = [args.overrides["seed"]] if "seed" in args.overrides else args.seeds
    for seed in chosen:
        KEYS["seed"].check(seed)
    return chosen


def grid(texts: Sequence[str], fixed: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Returns the values that the --grid flags list, by config key.

    Args:
        texts: the value of each flag, as KEY=A,B,C. Semicolons separate values that hold commas.
        fixed: the keys that --config.KEY flags set. The grid may not vary them as well.
    """
    values_by_key: dict[str, list[Any]] = {}
    for text in texts:
        name, _, listed = text.partition("=")
        name = name.strip().removeprefix("config.")
        # Only a method knows the names and types of its own settings, so their values stay text.
        is_method_setting = name.startswith(f"{keys.METHOD_SECTION}.")
        if not is_method_setting:
            check_choice("config key", name, KEYS)
        if not listed:
            raise UserError(f"--grid={text} has no values. Write --grid={name}=A,B.")
        if name == "seed":
            raise UserError("The seeds are not part of the grid. Give --seeds=1,2,3.")
        if name in values_by_key or name in fixed:
            raise UserError(f"{name} is given twice. Put all its values in one --grid.")
        separator = ";" if ";" in listed else ","
        values: list[Any] = [part.strip() for part in listed.split(separator)]
        if not is_method_setting:
            values = [KEYS[name].parse(value) for value in values]
        values_by_key[name] = values
    return values_by_key
