"""The ConfigDict that config files and flags edit, and how it is checked and frozen.

The keys themselves are declared in `settings`.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from flax import traverse_util
from ml_collections import ConfigDict, FieldReference

from wscat_jax import presets
from wscat_jax.attacks import checks, variants
from wscat_jax.attacks.registry import ATTACKS
from wscat_jax.attacks.threat import NORMS, Threat
from wscat_jax.methods import METHODS, registry
from wscat_jax.models import resizing, source
from wscat_jax.models.architectures import find_trunk
from wscat_jax.settings import KEYS, SECTIONS, ExperimentSettings
from wscat_jax.teachers import TEACHERS
from wscat_jax.utils import keys, plugins
from wscat_jax.utils.errors import UserError, check_choice
from wscat_jax.utils.plugins import is_plugin

PLUGIN_KEYS = ("method", "model", "teacher.model", "eval.attacks")  # They may name a user's code.
_REGISTRIES: dict[str, Collection[str]] = {
    "method": METHODS,
    "teacher.method": TEACHERS,
    "eval.attacks": ATTACKS,
}


class KeyHelp(NamedTuple):
    """One config key as `--help` and the manual show it. `valid` lists the values that it takes."""

    name: str
    kind: type
    default: str
    valid: str
    meaning: str


class Config(ConfigDict):
    """A ConfigDict that records which keys are assigned, so that a stated default is known too.

    Attributes:
        stated: the last value that was assigned to each key, by its name with dots. What a preset
            assigns is left out. A config shares this dictionary with its sections.
        choices: the presets and the method that `choose` has applied.
    """

    stated: dict[str, Any]
    choices: list[str]

    def __init__(self, prefix: str = "", stated: dict[str, Any] | None = None) -> None:
        super().__init__()
        # ConfigDict would take plain attributes for keys.
        self.__dict__.update(_prefix=prefix, stated={} if stated is None else stated, choices=[])

    def __setitem__(self, key: str, value: Any) -> None:
        """Assigns a key, and records it as stated unless it is left to be chosen from the data."""
        super().__setitem__(key, value)
        if value is presets.AUTO or isinstance(value, ConfigDict):
            self.stated.pop(self._prefix + key, None)
        else:
            self.stated[self._prefix + key] = value

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a copy. ConfigDict would assign every key, and so state them all."""
        self.__dict__.update(state)


def defaults() -> Config:
    """Returns every key at the paper's setting for CIFAR-10. None of them is stated."""
    config = Config()
    for section in (*SECTIONS, keys.METHOD_SECTION):
        if section:  # The section without a name is the config itself.
            config[section] = Config(f"{section}.", config.stated)
    for key in KEYS.values():
        holder = config[key.section] if key.section else config
        holder[key.field] = key.default
    config.stated.clear()
    config.lock()
    config[keys.METHOD_SECTION].unlock()  # Only the method knows its keys.
    return config


def choose(config: Config, choices: str, **own_presets: presets.Preset) -> Config:
    """Applies what follows the colon in --config to the config, and returns the same config.

    Args:
        config: the config to change.
        choices: presets and at most one method, separated by commas. The presets are applied in
            their order. The method holds wherever it stands among them.
        **own_presets: further presets by name, which may replace those that every config has.
    """
    shared = (presets.supervised, presets.fast, presets.pretrained, presets.finetune)
    preset_by_name = {preset.__name__: preset for preset in shared} | own_presets
    names = keys.split_names(choices)
    for name in names:
        if not is_plugin(name):
            check_choice("method or preset", name, [*METHODS, *preset_by_name])
    methods = list(dict.fromkeys(name for name in names if name not in preset_by_name))
    if len(methods) > 1:
        raise UserError(f"The config names two methods, {methods[0]} and {methods[1]}. Keep one.")

    stated_before = dict(config.stated)
    teacher_before = config.teacher.method
    for name in names:
        if name in preset_by_name:
            preset_by_name[name](config)
    method = methods[0] if methods else config.method
    if method in registry.DEFINED_BY_TEACHER:  # No preset may change such a method's teacher.
        config.teacher.method = teacher_before
    config.stated.clear()  # What a preset assigns does not count as stated.
    config.stated.update(stated_before)
    if methods:
        config.method = methods[0]
    config.choices.extend(names)
    return config


def stated_values(config: Config) -> dict[str, Any]:
    """Returns the value of each stated key, with any reference to another key resolved."""
    return {
        name: value.get() if isinstance(value, FieldReference) else value
        for name, value in config.stated.items()
    }


def named_method(choices: Iterable[str]) -> str | None:
    """Returns the method among what followed the colon in --config, if there is one."""
    methods = [name for name in choices if name in METHODS or is_plugin(name)]
    return methods[-1] if methods else None


def flatten(config: ConfigDict) -> dict[str, Any]:
    """Returns every key's value, by its name with dots."""
    return with_dots(config.to_dict())


def with_dots(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `values`, which may be nested by section, as a flat dict with dotted names."""
    return traverse_util.flatten_dict(dict(values), sep=".")


def update(config: Config, values: Mapping[str, Any]) -> Config:
    """Assigns the `values` as stated keys, and returns the same config.

    The values may be nested, or have names with dots. Unknown keys and wrong types are refused.

    Two keys bring another with them, unless that one is stated: a method that is defined by its
    teacher brings that teacher, and another norm brings its usual radius.
    """
    flat = with_dots(values)
    stated = config.stated
    implied: dict[str, Any] = {}
    method = flat.get("method", config.method)
    brings_teacher = method != config.method and method in registry.DEFINED_BY_TEACHER
    if brings_teacher and "teacher.method" not in stated:
        implied["teacher.method"] = ""
    if flat.get("norm", config.norm) != config.norm:
        check_choice("norm", flat["norm"], NORMS)
        if "epsilon" not in stated or "norm" in stated:  # A radius means nothing in another norm.
            implied["epsilon"] = NORMS[flat["norm"]].usual_epsilon
    _assign(config, implied | flat)
    for name in implied.keys() - flat.keys():
        del stated[name]
    return config


def from_stored(stored: Mapping[str, Any], stated: Collection[str] = ()) -> Config:
    """Returns the config that `to_dict` gave, in which only the keys `stated` count as stated.

    Keys that `stored` lacks keep their defaults.
    """
    config = defaults()
    _assign(config, with_dots(stored))
    for name in config.stated.keys() - set(stated):
        del config.stated[name]
    return config


def _assign(config: Config, values: Mapping[str, Any]) -> None:
    """Assigns keys that go by their names with dots, each in its own type."""
    for name, value in values.items():
        section, _, field = name.partition(".")
        if section == keys.METHOD_SECTION and field.isidentifier():
            with config[section].ignore_type():  # `freeze` checks these, once it has the method.
                config[section][field] = tuple(value) if isinstance(value, list) else value
        else:
            check_choice("config key", name, KEYS)
            key = KEYS[name]
            holder = config[key.section] if key.section else config
            holder[key.field] = value if value is presets.AUTO else key.convert(value)


def check(config: ConfigDict) -> None:
    """Refuses values that are wrong whatever the data. It imports no plugin."""
    values = flatten(config)
    for name, key in KEYS.items():
        value = values[name]
        if value is presets.AUTO:
            if not key.automatic:
                raise UserError(f"{name} is None, but is not chosen from the data. Give a value.")
        elif value == key.default or (name == "method" and is_plugin(value)):
            continue
        elif name in ("model", "teacher.model"):
            is_encoder = name == "teacher.model" and values["teacher.method"] == "frozen"
            if source.parse(value, is_trained=is_encoder).kind is source.Kind.BUILT_IN:
                find_trunk(value)
        elif name == "data.resize" and value != resizing.OWN:
            resizing.parse(value, channels=3)
        elif name == "eval.attacks":
            variants.attack_names(value)
        elif name in _REGISTRIES:
            check_choice(name, value, _REGISTRIES[name])
        elif name == "epsilon":
            # This check recognises the usual mistake of giving grey levels.
            checks.check_epsilon(Threat(value, norm=values["norm"]))
        else:
            key.check(value)


def plugin_names(values: Mapping[str, Any]) -> list[Any]:
    """Returns the values of those keys that may name code of the user's own."""
    return [values.get(name) for name in PLUGIN_KEYS]


def freeze(config: Config) -> ExperimentSettings:
    """Checks the config, and returns it as frozen settings.

    If the method is built in or trusted, its own keys are checked and get their defaults too.
    """
    check(config)
    frozen = dataclasses.replace(
        ExperimentSettings().updated(flatten(config)),
        stated=frozenset(config.stated),
        choices=tuple(config.choices),
    )
    name = frozen.method
    if not plugins.is_untrusted(frozen.eval.attacks):  # One that cannot be imported fails now.
        variants.find(frozen.eval.attacks, Threat(frozen.epsilon, norm=frozen.norm))
    if plugins.is_untrusted(name):
        return frozen
    values = registry.method_settings(name, registry.find(name), frozen.method_settings)
    return frozen.updated(values)


def as_stored(frozen: ExperimentSettings) -> dict[str, Any]:
    """Returns the settings as nested dicts, which `config.json` stores and `from_stored` reads."""
    return traverse_util.unflatten_dict(dict(sorted(frozen.values().items())), ".")


def describe_keys() -> list[KeyHelp]:
    """Returns every key as `--help` and the manual list it, section by section."""
    entries = []
    for name, key in KEYS.items():
        default = "" if key.default == () else keys.format_value(name, key.default).lower()
        valid = ", ".join(_REGISTRIES.get(name) or key.choices or key.rules())
        entries.append(KeyHelp(name, key.kind, default, valid, key.help))
    return entries
