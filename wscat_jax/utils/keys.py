"""Declares a config key as a field of a frozen dataclass, and parses and checks its values."""

import dataclasses
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from wscat_jax.utils.errors import UserError, check_choice
from wscat_jax.utils.files import public_name
from wscat_jax.utils.numbers import format_epsilon, number, number_list

METHOD_SECTION = "method_settings"  # Holds the keys that a user's method declares.


def format_value(name: str, value: Any) -> str:
    """The value of the config key `name`, for people to read."""
    return format_epsilon(value) if name == "epsilon" else public_name(str(value))


def distinct_values(configs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Returns the configs with each path as its `public_name`, but still told apart.

    Where a key has several paths that end alike, they are numbered in alphabetical order.
    """
    paths = defaultdict(set)
    for values in configs:
        for name, value in values.items():
            if isinstance(value, str):
                paths[name, public_name(value)].add(value)

    def shown(name: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        alike = sorted(paths[name, public_name(value)])
        number = f" ({alike.index(value) + 1})" if len(alike) > 1 else ""
        return public_name(value) + number

    return [{name: shown(name, value) for name, value in values.items()} for values in configs]


def split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def boolean(text: str) -> bool:
    return bool(["false", "true", "0", "1"].index(text.lower()) % 2)


PARSERS: dict[type, Callable[[str], Any]] = {
    bool: boolean,
    int: int,
    float: number,
    str: str,
    tuple: number_list,
}
_ACCEPTED: dict[type, Any] = {
    int: numbers.Integral,
    float: numbers.Real,
    tuple: tuple | list | np.ndarray,
}


@dataclasses.dataclass(frozen=True)
class Key:
    """One config key. Its type is that of its default, and its bounds hold for each number in it.

    Attributes:
        automatic: it may be None, and is then chosen from the data.
        may_change: it may change within a run, since it does not shape the training.
    """

    default: Any
    help: str
    at_least: float | None = 0
    above: float | None = None
    below: float | None = None
    at_most: float | None = None
    choices: tuple[str, ...] = ()
    automatic: bool = False
    may_change: bool = False
    section: str = ""
    field: str = ""

    @property
    def name(self) -> str:
        return f"{self.section}.{self.field}" if self.section else self.field

    @property
    def kind(self) -> type:
        return type(self.default)

    def rules(self) -> dict[str, Callable[[float], bool]]:
        """What a number must be, in words and as a test."""
        at_least, above, below, at_most = self.at_least, self.above, self.below, self.at_most
        rules: dict[str, Callable[[float], bool]] = {}
        if above is not None:
            rules[f"above {above}"] = lambda x: x > above
        elif at_least is not None:
            rules[f"at least {at_least}" if at_least else "not negative"] = lambda x: x >= at_least
        if below is not None:
            rules[f"below {below}"] = lambda x: x < below
        if at_most is not None:
            rules[f"at most {at_most}"] = lambda x: x <= at_most
        return {} if self.kind in (str, bool) else rules

    def convert(self, value: Any) -> Any:
        """`value` in the key's own type, which JSON can hold."""
        if not isinstance(value, _ACCEPTED.get(self.kind, self.kind)):
            raise UserError(f"{self.name} is {value!r}, but must be of type {self.kind.__name__}.")
        return self.kind(np.asarray(value).tolist())

    def parse(self, text: str) -> Any:
        try:
            return PARSERS[self.kind](text)
        except ValueError:
            return self.convert(text)  # It names the type that was wanted.

    def check(self, value: Any) -> None:
        if self.choices:
            check_choice(self.name, value, self.choices)
        if self.kind is str:
            return
        rules = {"finite": lambda x: isinstance(x, int | float) and abs(x) < math.inf}
        for rule, holds in (rules | self.rules()).items():
            if not all(map(holds, value if isinstance(value, tuple) else [value])):
                raise UserError(f"{self.name} is {value}, but must be {rule}.")


def key(default: Any, help: str, **options: Any) -> Any:
    """A dataclass field that is a config key. The `options` are `Key`'s."""
    return dataclasses.field(default=default, metadata={"key": Key(default, help, **options)})


def setting(
    default: Any,
    help: str = "",
    *,
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    choices: tuple[str, ...] = (),
) -> Any:
    """A field of a method's own settings, which is then set by --config.method_settings.FIELD.

    Its type is that of `default`: a bool, an int, a float, a string or a tuple of numbers. A value
    outside the bounds or the `choices` is refused before training starts.
    """
    bounds = {"at_least": at_least, "above": above, "below": below, "at_most": at_most}
    return key(default, help, choices=tuple(choices), **bounds)


def declared(settings_class: type, section: str = METHOD_SECTION) -> dict[str, Key]:
    """The keys of a dataclass, by name. In a method's, a bare default makes a `setting` too."""
    keys = []
    for field in dataclasses.fields(settings_class):
        if "key" in field.metadata or (section == METHOD_SECTION and field.default is not None):
            key = field.metadata.get("key", Key(field.default, "", at_least=None))
            is_float = field.type in (float, "float") and key.kind is int  # As in `x: float = 6`.
            default = float(key.default) if is_float else key.default
            keys.append(
                dataclasses.replace(key, default=default, section=section, field=field.name)
            )
    return {key.name: key for key in keys}


def build(settings_class: type, values: Mapping[str, Any], section: str = METHOD_SECTION) -> Any:
    """A `settings_class` of its own keys among `values`."""
    keys = declared(settings_class, section)
    return settings_class(**{key.field: values[name] for name, key in keys.items()})
