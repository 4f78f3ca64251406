"""The --config flag, and a --config.KEY flag for each key of the config that it names."""

import argparse
import runpy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from wscat_jax import config
from wscat_jax.settings import KEYS, THREAT_KEYS, shapes_training
from wscat_jax.utils import files, keys, numbers
from wscat_jax.utils.errors import UserError, check_choice

PACKAGED = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("configs/[!_]*.py"))}
PREFIX = "--config."


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, which later flags would break, and reports mistakes in one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See --help.")


def load_config(spec: str) -> config.Config:
    """Returns the config of FILE.py[:CHOICES] or NAME[:CHOICES].

    It states the method after the colon, and the keys that a user's own file assigns. Those hold
    over the presets.
    """
    name, _, choices = spec.partition(":")
    if not name.endswith(".py"):
        check_choice("config", name, PACKAGED)
    file = PACKAGED.get(name, files.user_path(name))
    values, assigned, applied = _run_config_file(file, choices)
    loaded = config.from_stored(values)
    loaded.choices.extend(dict.fromkeys([*applied, *keys.split_names(choices)]))

    is_packaged = file.resolve() in map(Path.resolve, PACKAGED.values())
    stated = {} if is_packaged else _without_copied_lines(assigned, config.flatten(loaded))
    method = config.named_method(keys.split_names(choices))
    if method:
        stated["method"] = method
    loaded.norm = KEYS["norm"].default  # A file that states only its norm gets that norm's radius.
    loaded.stated.clear()
    return config.update(loaded, stated)


def _without_copied_lines(assigned: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a user's file assigns, less what it has merely copied from a packaged config.

    A file is a copy if it repeats most of the lines of its data set's config, or imports them. It
    should take presets as the original does. But it still states what an evaluation measures.

    Args:
        assigned: what the file assigns.
        values: every key's value once the presets have been applied.
    """
    _, packaged, _ = _run_config_file(PACKAGED.get(values["data.name"], PACKAGED["custom"]), "")
    shared = packaged.keys() & assigned.keys()
    repeated = {key for key in shared if np.array_equal(assigned[key], packaged[key])}
    if 2 * len(repeated) <= len(packaged):
        return dict(assigned)
    stated = {key: value for key, value in assigned.items() if key not in repeated}
    for key in repeated:
        if (key in THREAT_KEYS or not shapes_training(key)) and values[key] == packaged[key]:
            stated[key] = values[key]
    return stated


def _run_config_file(file: Path, choices: str) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """Returns every value of a config file, those that it assigns itself, and its choices."""
    try:
        get_config = runpy.run_path(str(file))["get_config"]
        loaded = get_config(choices) if choices else get_config()
        values = config.flatten(loaded)
    except UserError:
        raise
    except (Exception, SystemExit) as error:  # The file is the user's, and may fail in any way.
        raise UserError(f"Cannot load the config {file}: {error!r}") from error
    if isinstance(loaded, config.Config):
        return values, config.stated_values(loaded), loaded.choices
    return values, values, []  # A plain ConfigDict holds only what the file has put there.


def add_keys(command: argparse.ArgumentParser) -> None:
    """Adds a flag for each key, such as --config.train.epochs=10."""
    group = command.add_argument_group(
        "config keys",
        "The defaults are what a config starts from. A method of your own adds "
        f"{PREFIX}{keys.METHOD_SECTION}.NAME.",
    )
    command.set_defaults(takes_keys=True)
    usage = command.format_usage().removeprefix("usage: ").rstrip()
    command.usage = f"{usage} [{PREFIX}KEY=VALUE ...]"  # In place of every one of them.
    for name, kind, default, valid, meaning in config.describe_keys():
        notes = "; ".join(filter(None, [default and f"default: {default}", valid]))
        group.add_argument(
            PREFIX + name,
            dest=PREFIX + name,
            type=keys.PARSERS[kind],
            default=argparse.SUPPRESS,
            metavar=kind.__name__.upper(),
            help=f"{meaning} ({notes})" if notes else meaning,
        )


def overrides(args: argparse.Namespace, unknown: Sequence[str]) -> dict[str, Any]:
    """The keys that flags set. Of the `unknown` arguments, only a method's own settings pass."""
    parser, method_prefix = Parser(add_help=False), f"{PREFIX}{keys.METHOD_SECTION}."
    flags = dict.fromkeys(argument.partition("=")[0] for argument in unknown)
    for flag in flags if "takes_keys" in args else ():
        if flag.startswith(method_prefix):
            parser.add_argument(flag, dest=flag)  # As text: only the method knows the type.
        elif flag.startswith(PREFIX):
            check_choice("config key", flag.removeprefix(PREFIX), KEYS)
    texts, rest = parser.parse_known_args(unknown)
    if rest:
        parser.error(f"unknown argument {rest[0]!r}")
    given = vars(args) | vars(texts)
    return {flag.removeprefix(PREFIX): given[flag] for flag in given if flag.startswith(PREFIX)}


def path(text: str, convert: Callable[[str], Path] = files.user_path) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("invalid path: it is empty")
    try:
        return convert(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from error


def run_path(text: str) -> Path:
    return path(text, files.run_path)


def radius(text: str) -> float:
    return numbers.number(text) + 0.0  # Never -0.


def radii(text: str) -> list[float]:
    return sorted(set(map(radius, text.split(","))))


def percentage(text: str) -> float:
    if not 0 <= (value := float(text.removesuffix("%"))) <= 100:
        raise argparse.ArgumentTypeError(f"{text} is no percentage from 0 to 100")
    return value


def integers(text: str) -> list[int]:
    return list(dict.fromkeys(int(part) for part in text.split(",")))


def seeds(args: argparse.Namespace) -> list[int]:
    """The seeds of a sweep. --config.seed makes it one of that seed alone."""
    chosen = [args.overrides["seed"]] if "seed" in args.overrides else args.seeds
    for seed in chosen:
        KEYS["seed"].check(seed)
    return chosen


def grid(texts: Sequence[str], fixed: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The values of each KEY=A,B,C. Semicolons separate values that hold commas."""
    found: dict[str, list[Any]] = {}
    for text in texts:
        name, _, listed = text.partition("=")
        name = name.strip().removeprefix("config.")
        if not name.startswith(f"{keys.METHOD_SECTION}."):  # Only the method knows those.
            check_choice("config key", name, KEYS)
        if not listed:
            raise UserError(f"--grid={text} has no values. Write --grid={name}=A,B.")
        if name == "seed":
            raise UserError("The seeds are not part of the grid. Give --seeds=1,2,3.")
        if name in found or name in fixed:
            raise UserError(f"{name} is given twice. Put all its values in one --grid.")
        values = [part.strip() for part in listed.split(";" if ";" in listed else ",")]
        found[name] = list(map(KEYS[name].parse, values)) if name in KEYS else values
    return found
