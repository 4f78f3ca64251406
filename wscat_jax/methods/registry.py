"""Lists the built-in methods, finds a method by its name, and checks what a method declares."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from wscat_jax import objectives
from wscat_jax.methods import natural, robust, schedules
from wscat_jax.methods.interface import READABLE, Method
from wscat_jax.utils import keys, plugins
from wscat_jax.utils.errors import UserError, check_choice

_PGD_AT = Method(robust.pgd_at_loss, adversarial=True, reads=robust.PGD_AT_READS)
_TRADES = Method(robust.trades_loss, adversarial=True, reads=robust.TRADES_READS)

METHODS = {
    "standard": Method(natural.standard_loss, reads=natural.STANDARD_READS),
    "cutmix": Method(natural.cutmix_loss, reads=natural.CUTMIX_READS),
    "pgd_at": _PGD_AT,
    "trades": _TRADES,
    "wscat_sup": robust.wscat(teacher=None),
    "mean_teacher": Method(
        natural.mean_teacher_loss,
        uses_unlabeled=True,
        schedule=schedules.mean_teacher_cosine,
        reads=natural.MEAN_TEACHER_READS,
    ),
    "fixmatch": Method(natural.fixmatch_loss, uses_unlabeled=True, reads=natural.FIXMATCH_READS),
    "rst": _TRADES._replace(teacher="standard"),
    "uat": _PGD_AT._replace(teacher="standard"),
    "wscat": robust.wscat(),
    "wscat_fixed": robust.wscat(objectives.stored_label),
    "wscat_self": robust.wscat(objectives.other_view),
    "wscat_std": robust.wscat(teacher="standard"),
}
"""The built-in methods, by the names that the config key `method` takes."""
DEFINED_BY_TEACHER = ("rst", "wscat_std")  # With another teacher, each would be another method.


def find(name: str) -> Method:
    """Returns the built-in method of this name, or imports a user's `package.module:name`.

    Raises:
        UserError: if the user's object is no `Method`, or its `reads` are not valid.
    """
    if not plugins.is_plugin(name):
        return METHODS[name]
    method = plugins.load("method", name)
    if not isinstance(method, Method):
        raise UserError(
            f"The method {name} is a {type(method).__name__}, but must be a "
            "wscat_jax.methods.Method(loss, ...)."
        )
    if method.reads is None:
        return method
    return method._replace(reads=_checked_reads(name, method.reads))


def _checked_reads(method_name: str, reads: Any) -> frozenset[str]:
    """Returns a method's `reads` as a frozen set, and refuses a name that no loss can read.

    A user may have written a list or a set, but the compiled step needs a hashable method.
    """
    is_collection = isinstance(reads, Collection) and not isinstance(reads, str)
    if not is_collection or not all(isinstance(name, str) for name in reads):
        raise UserError(
            f"The method {method_name} has reads={reads!r}, but needs a set of names there, such "
            'as reads={"epsilon", "norm"}.'
        )
    for name in sorted(reads):
        if name not in READABLE:
            raise UserError(
                f"The method {method_name} has the unknown name {name!r} in its reads. Choose "
                f"from: {', '.join(sorted(READABLE))}."
            )
    return frozenset(reads)


def method_settings(name: str, method: Method, stated: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the checked value of each of a method's own keys: the stated one, or its default.

    Args:
        name: the method's name, for messages.
        method: declares the keys in its `settings` class, if it has one.
        stated: the user's values by their full names, such as "method_settings.weight". Text is
            parsed as the key's type.

    Raises:
        UserError: if a stated key is unknown, or a value has the wrong type or is out of range.
    """
    declared = _declared_keys(name, method.settings) if method.settings else {}
    values = {key.name: key.default for key in declared.values()}
    for key_name, value in stated.items():
        if not declared:
            raise UserError(f"{key_name} is given, but {name} has no settings of its own.")
        check_choice("config key", key_name, declared)
        key = declared[key_name]
        values[key_name] = key.parse(value) if isinstance(value, str) else key.convert(value)
    for key_name, value in values.items():
        declared[key_name].check(value)
    return values


def _declared_keys(method_name: str, settings_class: Any) -> dict[str, keys.Key]:
    """Returns the config keys that a method's settings class declares, by their full names.

    It refuses anything but a frozen dataclass whose defaults all have a type that flags can give.
    """
    if isinstance(settings_class, type) and dataclasses.is_dataclass(settings_class):
        declared = keys.declared(settings_class)
        usable = [key for key in declared.values() if key.kind in keys.PARSERS]
        is_frozen = settings_class.__dataclass_params__.frozen  # type: ignore[attr-defined]
        if is_frozen and len(usable) == len(dataclasses.fields(settings_class)):
            return declared
    raise UserError(
        f"The settings of {method_name} must be a class under @dataclass(frozen=True), whose "
        "fields each have a bool, an int, a float, a string or a tuple of numbers as their default."
    )
