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
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def format_value(name: str, value: Any) -> str:
    """Returns the value of the config key `name` as text: ε as 8/255, a path by its last part."""
    return format_epsilon(value) if name == "epsilon" else public_name(str(value))


def with_short_paths(configs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Returns the configs with each absolute path cut to its last part, but still told apart.

    Where a key has several paths that end alike, they are numbered in alphabetical order, as in
    "labels.npz (1)" and "labels.npz (2)".
    """
    full_texts = defaultdict(set)  # By the key's name and the shortened text.
    for values in configs:
        for name, value in values.items():
            if isinstance(value, str):
                full_texts[name, public_name(value)].add(value)

    shortened_configs = []
    for values in configs:
        shortened = dict(values)
        for name, value in values.items():
            if isinstance(value, str):
                shortened[name] = public_name(value)
                alike = sorted(full_texts[name, public_name(value)])
                if len(alike) > 1:
                    shortened[name] += f" ({alike.index(value) + 1})"
        shortened_configs.append(shortened)
    return shortened_configs


def split_names(text: str) -> list[str]:
    """Returns the names in a comma-separated list, without spaces around them or empty names."""
    return [name.strip() for name in text.split(",") if name.strip()]


def boolean(text: str) -> bool:
    """Returns the value of "true", "false", "1" or "0", in any case, or raises `ValueError`."""
    if text.lower() not in BOOLEANS:
        raise ValueError(f"{text!r} is neither true nor false")
    return BOOLEANS[text.lower()]


# By a key's type, the function that parses its value from a flag's text.
PARSERS: dict[type, Callable[[str], Any]] = {
    bool: boolean,
    int: int,
    float: number,
    str: str,
    tuple: number_list,
}
# By a key's type, the other types that `Key.convert` takes for it.
_ACCEPTED_TYPES: dict[type, Any] = {
    int: numbers.Integral,
    float: numbers.Real,
    tuple: tuple | list | np.ndarray,
}


@dataclasses.dataclass(frozen=True)
class Key:
    """One config key. Its type is that of its default, and its bounds hold for each number in it.

    Attributes:
        default: the value that the key has unless a config or a user sets another.
        help: describes the key, for --help and the documentation.
        at_least: the smallest value allowed, or None. It is ignored if `above` is set.
        above: a value that the key must exceed, or None.
        below: a value that the key must stay under, or None.
        at_most: the largest value allowed, or None.
        choices: the only values allowed, if there are any.
        automatic: whether the key may be None, and is then chosen from the data.
        may_change: whether it may change within a run, since it does not shape the training.
        section: the part of its name before the dot, or "" for a key at the top level.
        field: the name of its field in the dataclass. `declared` sets this and `section`.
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
        """The key's full name, such as `train.epochs`."""
        return f"{self.section}.{self.field}" if self.section else self.field

    @property
    def kind(self) -> type:
        """The type of the key's values, which is that of its default."""
        return type(self.default)

    def rules(self) -> dict[str, Callable[[float], bool]]:
        """Returns a test of a number for each of the key's bounds, under the bound in words.

        A key for text or for a bool has no bounds.
        """
        if self.kind in (str, bool):
            return {}
        at_least = self.at_least
        above = self.above
        below = self.below
        at_most = self.at_most
        rules: dict[str, Callable[[float], bool]] = {}
        if above is not None:
            rules[f"above {above}"] = lambda value: value > above
        elif at_least is not None:
            words = "not negative" if at_least == 0 else f"at least {at_least}"
            rules[words] = lambda value: value >= at_least
        if below is not None:
            rules[f"below {below}"] = lambda value: value < below
        if at_most is not None:
            rules[f"at most {at_most}"] = lambda value: value <= at_most
        return rules

    def convert(self, value: Any) -> Any:
        """Returns the value in the key's own plain type, or refuses a value of another kind.

        NumPy's numbers and arrays become Python's, so that JSON can hold them.
        """
        if not isinstance(value, _ACCEPTED_TYPES.get(self.kind, self.kind)):
            raise UserError(f"{self.name} is {value!r}, but must be of type {self.kind.__name__}.")
        return self.kind(np.asarray(value).tolist())

    def parse(self, text: str) -> Any:
        """Returns the value that a flag's text gives the key, or refuses text of another type."""
        try:
            return PARSERS[self.kind](text)
        except ValueError:
            return self.convert(text)  # This refuses the text, and names the type that is wanted.

    def check(self, value: Any) -> None:
        """Refuses a value that is not among the key's choices, not finite, or out of bounds."""
        if self.choices:
            check_choice(self.name, value, self.choices)
        if self.kind is str:
            return
        values = value if isinstance(value, tuple) else (value,)
        rules = {"finite": _is_finite_number, **self.rules()}
        for words, holds in rules.items():
            if not all(holds(one_value) for one_value in values):
                raise UserError(f"{self.name} is {value}, but must be {words}.")


def _is_finite_number(value: Any) -> bool:
    """Returns whether the value is an int or a float, and neither NaN nor infinite."""
    return isinstance(value, int | float) and abs(value) < math.inf


def key(default: Any, help: str, **options: Any) -> Any:
    """Returns a dataclass field that is a config key. The `options` are attributes of `Key`."""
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
    """Returns a field for a method's own settings, which --config.method_settings.FIELD sets.

    Its type is that of `default`: a bool, an int, a float, a string or a tuple of numbers. A value
    outside the bounds or the `choices` is refused before training starts.
    """
    return key(
        default,
        help,
        at_least=at_least,
        above=above,
        below=below,
        at_most=at_most,
        choices=tuple(choices),
    )


def declared(settings_class: type, section: str = METHOD_SECTION) -> dict[str, Key]:
    """Returns the config keys that a dataclass declares, by their full names.

    Args:
        settings_class: a dataclass, whose fields are keys if `key` or `setting` made them. In a
            method's own settings, so is any other field unless its default is None.
        section: the section of the config that holds these keys.
    """
    keys = {}
    for field in dataclasses.fields(settings_class):
        if "key" in field.metadata:
            key = field.metadata["key"]
        elif section == METHOD_SECTION and field.default is not None:
            key = Key(field.default, "", at_least=None)
        else:
            continue
        default = key.default
        if field.type in (float, "float") and key.kind is int:  # As in `x: float = 6`.
            default = float(default)
        key = dataclasses.replace(key, default=default, section=section, field=field.name)
        keys[key.name] = key
    return keys


def build(settings_class: type, values: Mapping[str, Any], section: str = METHOD_SECTION) -> Any:
    """Returns an instance of the dataclass, with each of its keys taken from `values`.

    Args:
        settings_class: as for `declared`.
        values: the values of config keys by their full names. Those of other sections are ignored.
        section: the section of the config that holds the dataclass's keys.
    """
    keys = declared(settings_class, section)
    return settings_class(**{key.field: values[name] for name, key in keys.items()})
