"""Finds a method by its name, and the values of the settings that it declares."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from wscat_jax import objectives
from wscat_jax.methods import natural, robust, schedules
from wscat_jax.methods.interface import Method
from wscat_jax.utils import keys, plugins
from wscat_jax.utils.errors import UserError, check_choice
from wscat_jax.utils.plugins import is_plugin

METHODS = {
    "standard": Method(natural.standard_loss),
    "cutmix": Method(natural.cutmix_loss),
    "pgd_at": Method(robust.pgd_at_loss, adversarial=True),
    "trades": Method(robust.trades_loss, adversarial=True),
    "wscat_sup": robust.wscat(teacher=None),
    "mean_teacher": Method(
        natural.mean_teacher_loss, uses_unlabeled=True, schedule=schedules.mean_teacher_cosine
    ),
    "fixmatch": Method(natural.fixmatch_loss, uses_unlabeled=True),
    "rst": Method(robust.trades_loss, adversarial=True, teacher="standard"),
    "uat": Method(robust.pgd_at_loss, adversarial=True, teacher="standard"),
    "wscat": robust.wscat(),
    "wscat_fixed": robust.wscat(objectives.stored_label),
    "wscat_self": robust.wscat(objectives.other_view),
    "wscat_std": robust.wscat(teacher="standard"),
}
DEFINED_BY_TEACHER = ("rst", "wscat_std")  # With another teacher, each would be another method.


def find(name: str) -> Method:
    method = plugins.load("method", name) if is_plugin(name) else METHODS[name]
    if not isinstance(method, Method):
        raise UserError(
            f"The method {name} is a {type(method).__name__}, but must be a "
            "wscat_jax.methods.Method(loss, ...)."
        )
    return method


def method_settings(name: str, method: Method, given: Mapping[str, Any]) -> dict[str, Any]:
    """All of the method's own keys, checked: the `given` values or text, and else the defaults."""
    declared = _declared_keys(name, method.settings) if method.settings else {}
    values = {key.name: key.default for key in declared.values()}
    for key_name, value in given.items():
        if not declared:
            raise UserError(f"{key_name} is given, but {name} has no settings of its own.")
        check_choice("config key", key_name, declared)
        key = declared[key_name]
        values[key_name] = key.parse(value) if isinstance(value, str) else key.convert(value)
    for key_name, value in values.items():
        declared[key_name].check(value)
    return values


def _declared_keys(name: str, settings_class: Any) -> dict[str, keys.Key]:
    if isinstance(settings_class, type) and dataclasses.is_dataclass(settings_class):
        declared = keys.declared(settings_class)
        usable = [key for key in declared.values() if key.kind in keys.PARSERS]
        is_frozen = settings_class.__dataclass_params__.frozen  # type: ignore[attr-defined]
        if is_frozen and len(usable) == len(dataclasses.fields(settings_class)):
            return declared
    raise UserError(
        f"The settings of {name} must be a class under @dataclass(frozen=True), whose fields each "
        "have a bool, an int, a float, a string or a tuple of numbers as their default."
    )
