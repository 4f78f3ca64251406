"""The ConfigDict that config files and flags edit, and how it is checked and frozen.

The keys themselves are declared in `settings`.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from flax import traverse_util
from ml_collections import ConfigDict

from wscat_jax import presets
from wscat_jax.attacks import checks, variants
from wscat_jax.attacks.registry import ATTACKS
from wscat_jax.attacks.threat import NORMS, Threat
from wscat_jax.methods import METHODS, registry
from wscat_jax.models import source
from wscat_jax.models.architectures import find_trunk
from wscat_jax.settings import KEYS, ExperimentSettings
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
    name: str
    kind: type
    default: str
    valid: str
    meaning: str


def defaults() -> ConfigDict:
    """Every key, at the paper's setting for CIFAR-10."""
    values = {name: key.default for name, key in KEYS.items()}
    nested = traverse_util.unflatten_dict(values, ".")
    config = ConfigDict({**nested, keys.METHOD_SECTION: {}}).lock()
    config[keys.METHOD_SECTION].unlock()  # Only the method knows its keys.
    return config


def choose(config: ConfigDict, choices: str, **own: presets.Preset) -> ConfigDict:
    """Applies what follows the colon in --config: a method or presets, separated by commas."""
    shared = (presets.supervised, presets.fast, presets.pretrained, presets.finetune)
    known = {preset.__name__: preset for preset in shared} | own
    teacher = config.teacher.method
    for choice in keys.split_names(choices):
        if not is_plugin(choice):
            check_choice("method or preset", choice, [*METHODS, *known])
        if choice in known:
            known[choice](config)
        else:
            config.method = choice
    if config.method in registry.DEFINED_BY_TEACHER:
        config.teacher.method = teacher  # Whatever a preset has made of it.
    return config


def flatten(config: ConfigDict) -> dict[str, Any]:
    return traverse_util.flatten_dict(config.to_dict(), sep=".")


def update(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """Sets keys, given nested or with dots. It refuses unknown keys, and values of a wrong type."""
    flat = traverse_util.flatten_dict(dict(values), sep=".")
    if config.method != flat.get("method") and flat.get("method") in registry.DEFINED_BY_TEACHER:
        flat = {"teacher.method": "", **flat}  # Its own, unless one is named along with it.
    if flat.get("norm", config.norm) != config.norm:  # A radius means nothing in another norm.
        check_choice("norm", flat["norm"], NORMS)
        flat = {"epsilon": NORMS[flat["norm"]].usual_epsilon, **flat}
    for name, value in flat.items():
        section, _, field = name.partition(".")
        if section == keys.METHOD_SECTION and field.isidentifier():
            with config[section].ignore_type():  # `freeze` checks these, once it has the method.
                config[section][field] = tuple(value) if isinstance(value, list) else value
        else:
            check_choice("config key", name, KEYS)
            converted = value if value is presets.AUTO else KEYS[name].convert(value)
            config.update_from_flattened_dict({name: converted})
    return config


def from_stored(stored: Mapping[str, Any]) -> ConfigDict:
    """The config that `to_dict` gave. Keys that are newer than it keep their defaults."""
    return update(defaults(), stored)


def explicit_keys(choices: str, flags: Mapping[str, Any]) -> set[str]:
    """What a command states itself: its flags, its data set, and a method after the colon."""
    names_method = any(name in METHODS or is_plugin(name) for name in keys.split_names(choices))
    flat = traverse_util.flatten_dict(dict(flags), sep=".")
    return {*flat, "data.name", *["method"] * names_method}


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
        elif name == "eval.attacks":
            variants.attack_names(value)
        elif name in _REGISTRIES:
            check_choice(name, value, _REGISTRIES[name])
        elif name == "epsilon":
            # It knows the usual mistake, of giving grey levels.
            checks.check_epsilon(Threat(value, norm=values["norm"]))
        else:
            key.check(value)


def plugin_names(values: Mapping[str, Any]) -> list[Any]:
    """The names that may be plugins among the `values` that a caller has given."""
    return [values.get(name) for name in PLUGIN_KEYS]


def freeze(config: ConfigDict) -> ExperimentSettings:
    """The checked config as frozen values. A method that may be imported fills in its own keys."""
    check(config)
    frozen = ExperimentSettings().updated(flatten(config))
    name = frozen.method
    if not plugins.is_untrusted(frozen.eval.attacks):  # One that cannot be imported fails now.
        variants.find(frozen.eval.attacks, Threat(frozen.epsilon, norm=frozen.norm))
    if plugins.is_untrusted(name):
        return frozen
    values = registry.method_settings(name, registry.find(name), frozen.method_settings)
    return frozen.updated(values)


def as_stored(frozen: ExperimentSettings) -> dict[str, Any]:
    """The nested keys that `from_stored` reads."""
    return traverse_util.unflatten_dict(dict(sorted(frozen.values().items())), ".")


def describe_keys() -> list[KeyHelp]:
    """Every key as `--help` and the manual list it, section by section."""
    entries = []
    for name, key in KEYS.items():
        default = "" if key.default == () else keys.format_value(name, key.default).lower()
        valid = ", ".join(_REGISTRIES.get(name) or key.choices or key.rules())
        entries.append(KeyHelp(name, key.kind, default, valid, key.help))
    return entries
