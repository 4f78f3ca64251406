"""The --config flag, and a --config.KEY flag for each key of the config that it names."""

import argparse
import runpy
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NoReturn

from ml_collections import ConfigDict

from wscat_jax import config as configuration
from wscat_jax import files
from wscat_jax.errors import UserError, check_choice

PACKAGED = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("configs/[!_]*.py"))}


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, which later flags would break, and reports mistakes in one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See --help.")


def load_config(spec: str) -> ConfigDict:
    """The config of FILE.py[:CHOICES] or NAME[:CHOICES]."""
    name, _, choices = spec.partition(":")
    if not name.endswith(".py"):
        check_choice("config", name, PACKAGED)
    file = PACKAGED.get(name, files.user_path(name))
    try:
        config = runpy.run_path(str(file))["get_config"](*filter(None, [choices]))
        return configuration.from_stored(config.to_dict())
    except UserError:
        raise
    except Exception as error:  # The file is the user's, and may fail in any way.
        raise UserError(f"Cannot load the config {file}: {error!r}") from error


def override(config: ConfigDict, arguments: Sequence[str]) -> ConfigDict:
    """Applies flags such as --config.train.epochs=10."""
    keys = configuration.types()
    parser = Parser(add_help=False, argument_default=argparse.SUPPRESS)
    for key, kind in keys.items():
        parser.add_argument(f"--config.{key}", dest=key, type=_TYPES[kind])
    values, unknown = parser.parse_known_args(arguments)
    if unknown:
        flag = unknown[0].partition("=")[0]
        if flag.startswith("--config."):
            check_choice("config key", flag.removeprefix("--config."), keys)
        parser.error(f"unknown argument {unknown[0]!r}")
    return configuration.update(config, vars(values))


def path(text: str) -> Path:
    if not text:
        raise ValueError(text)
    try:
        return files.user_path(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from error


def number(text: str) -> float:
    """A decimal, or a fraction such as 8/255."""
    try:
        return float(Fraction(text))
    except ArithmeticError as error:
        raise ValueError(text) from error


def numbers(text: str) -> tuple[float, ...]:
    return tuple(map(number, text.strip("()[]").replace(",", " ").split()))


def integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def boolean(text: str) -> bool:
    return bool(["false", "true", "0", "1"].index(text.lower()) % 2)


_TYPES: dict[type, Callable[[str], Any]] = {
    bool: boolean,
    int: int,
    float: number,
    str: str,
    tuple: numbers,
}
