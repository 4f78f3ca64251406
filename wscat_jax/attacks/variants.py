"""Finds attacks by name: built-in ones, built-in ones with other parameters, and a user's own.

A name may state parameters, as in `pgd(num_restarts=10, num_steps=100)`. The whole name is then
the heading of the attack's column.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from wscat_jax import attacks as library
from wscat_jax.attacks import apgd, fab, gradient, squares
from wscat_jax.attacks.registry import ATTACKS, OTHER_COLUMNS, Attack, from_function, from_search
from wscat_jax.attacks.search import AttackBatch
from wscat_jax.attacks.threat import Threat
from wscat_jax.attacks.transfer import TransferAttack
from wscat_jax.attacks.user_attack import UserAttack
from wscat_jax.runtime.batching import Batcher, take
from wscat_jax.runtime.tracing import AnyArray
from wscat_jax.utils import numbers, plugins
from wscat_jax.utils.errors import UserError, check_choice

Source = str | Callable[..., Any] | ArrayLike  # Names, a user's function, or attacked images.
Requested = str | Mapping[str, Source] | Sequence[str | Mapping[str, Source]]

MAX_COUNT = 10**6  # The largest value of a built-in attack's parameter.
# The parameters that the name of a built-in attack may state.
PARAMETERS = {
    "pgd": ("num_steps", "step_size", "num_restarts"),
    "cw": ("num_steps", "step_size", "num_restarts"),
    "apgd_ce": ("num_steps", "num_restarts"),
    "apgd_targeted": ("num_steps", "num_targets", "num_restarts"),
    "fab_targeted": ("num_steps", "num_targets"),
    "square": ("num_queries", "num_restarts"),
    "ensemble": ("num_steps", "num_targets", "num_queries"),  # For AutoAttack's four members.
}
_SEARCHES: dict[str, Callable[..., Any]] = {
    "apgd_ce": apgd.search,
    "apgd_targeted": functools.partial(apgd.search, num_targets=9),
    "fab_targeted": fab.search,
    "square": squares.search,
}
_GRADIENT_ATTACKS = {"pgd": gradient.pgd, "cw": gradient.cw}

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^()]*\))")
_NAME = re.compile(r"(?P<family>[^()]+?)\s*(?:\((?P<parameters>[^()]*)\))?")


def attack_names(text: str) -> list[str]:
    """Returns the attacks' names in a text that joins them by commas, or refuses a wrong one.

    Each name comes in its standard spelling, with its parameters sorted. "natural" is dropped,
    since natural accuracy is always measured.
    """
    names = []
    for part in _COMMA_OUTSIDE_BRACKETS.split(text):
        name = part.strip()
        if name not in ("", "natural"):
            family_name, parameters = _parse(name)
            names.append(_standard_name(family_name, parameters))
    return names


def family(name: str) -> str:
    """Returns an attack's name without its parameters: "pgd" for "pgd(num_steps=100)"."""
    return name.partition("(")[0]


def find(requested: Requested, threat: Threat) -> dict[str, Attack]:
    """Returns the attacks that the `attacks` argument of `evaluate` asks for, by their names.

    An attack that is named as package.module:name is imported.
    """
    attacks: dict[str, Attack] = {}
    for label, attack in _labeled(requested):
        if label in library.__all__ and attack is getattr(library, label):
            attack = label  # As in {"pgd": attacks.pgd}, which is just the built-in attack.
        if isinstance(attack, str):
            for name in attack_names(attack):
                attacks[name] = by_name(name, threat)
        elif isinstance(attack, AnyArray):
            _check_user_name(label)
            attacks[label] = TransferAttack(label, attack).as_attack()
        else:
            user_attack = UserAttack(label, attack, threat)
            _check_user_name(label)
            attacks[label] = user_attack.as_attack()
    return attacks


def by_name(name: str, threat: Threat) -> Attack:
    """Returns the attack of one name, which may state parameters or be package.module:name."""
    if name in ATTACKS:
        return ATTACKS[name]
    family_name, parameters = _parse(name)
    if plugins.is_plugin(family_name):
        with plugins.scope():
            plugins.trust([family_name])
            function = plugins.load("attack", family_name)
        return UserAttack(name, function, threat, parameters).as_attack()
    if family_name == "ensemble":
        return Attack(name, members=_ensemble_members(parameters), slow=True)

    num_restarts = parameters.pop("num_restarts", 1)
    if family_name in _SEARCHES:
        attack = from_search(name, "", _SEARCHES[family_name](**parameters))
    else:
        parameters.setdefault("num_steps", gradient.NUM_STEPS)
        attack = from_function(name, "", _GRADIENT_ATTACKS[family_name], unroll=False, **parameters)
    run = functools.partial(_run_with_restarts, attack.run, num_restarts)
    return attack._replace(run=run, num_gradients=num_restarts * attack.num_gradients)


def _labeled(requested: Requested) -> list[tuple[str, Any]]:
    """Returns a (label, attack) pair for each request. Outside a dict, the label is empty."""
    items = [requested] if isinstance(requested, str | Mapping) else requested
    pairs: list[tuple[str, Any]] = []
    for item in items:
        if isinstance(item, Mapping):
            pairs.extend(item.items())
        else:
            pairs.append(("", item))
    return pairs


def _ensemble_members(parameters: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the names of AutoAttack's members, each with those `parameters` that it takes."""
    names = []
    for member in ATTACKS["autoattack"].members:
        taken = {key: value for key, value in parameters.items() if key in PARAMETERS[member]}
        names.append(_standard_name(member, taken))
    return tuple(names)


def _parse(name: str) -> tuple[str, dict[str, Any]]:
    """Splits an attack's name into its family and its parameters, or refuses a wrong name."""
    match = _NAME.fullmatch(name)
    if not match:
        raise UserError(f"Cannot read the attack {name!r}. Write it as pgd(num_steps=100).")
    family_name = match["family"]
    texts = {}
    for assignment in (match["parameters"] or "").split(","):
        key, _, text = assignment.partition("=")
        if key.strip():
            texts[key.strip()] = text.strip()

    if family_name == "autoattack" and texts:
        raise UserError(
            "AutoAttack's budgets are fixed. To run its four attacks with other budgets, write "
            f"ensemble({match['parameters']})."
        )
    if not plugins.is_plugin(family_name):
        if texts:
            check_choice("attack with parameters", family_name, PARAMETERS)
        else:
            check_choice("attack", family_name, ATTACKS)
        for key in texts:
            check_choice(f"parameter of {family_name}", key, PARAMETERS[family_name])
    return family_name, {key: _parse_value(name, key, text) for key, text in texts.items()}


def _parse_value(name: str, key: str, text: str) -> float:
    """Returns the number that `text` gives for the parameter `key` of an attack, or refuses it.

    A count must be whole. Only the parameters of built-in attacks have a range.
    """
    is_count = key.startswith("num_")
    is_built_in = not plugins.is_plugin(name)
    with contextlib.suppress(ValueError):
        value = int(text) if is_count or text.isdigit() else numbers.number(text)
        if not is_built_in or 0 < value <= MAX_COUNT:
            return value
    requirement = "a whole number" if is_count else "a number"
    if is_built_in:
        requirement += f" above 0, and at most {MAX_COUNT:,}"
    raise UserError(f"In the attack {name}, {key} must be {requirement}.")


def _standard_name(family_name: str, parameters: Mapping[str, Any]) -> str:
    """Returns the one spelling of an attack's name, such as "pgd(num_steps=9, step_size=2/255)"."""
    if not parameters:
        return family_name
    assignments = []
    for key, value in sorted(parameters.items()):
        text = numbers.format_epsilon(value) if isinstance(value, float) else str(value)
        assignments.append(f"{key}={text}")
    return f"{family_name}({', '.join(assignments)})"


def _check_user_name(name: str) -> None:
    """Refuses a name for a user's attack that is empty, or that a built-in column has.

    A user's attack must not pass for a built-in one, least of all for AutoAttack.
    """
    if not isinstance(name, str) or not name.strip():
        raise UserError('Give each attack of your own a name, as in attacks={"mine": attack}.')
    titles = [attack.title.lower() for attack in ATTACKS.values()]
    reserved = {*ATTACKS, *PARAMETERS, *OTHER_COLUMNS, *titles}
    if family(name).strip().lower() in reserved:
        raise UserError(
            f"The name {name!r} is that of a built-in column. Give your attack another name."
        )


def _run_with_restarts(
    run: Callable[..., Any],
    num_restarts: int,
    batcher: Batcher,
    batch: AttackBatch,
    on_progress: Callable[[float], object],
) -> tuple[np.ndarray, np.ndarray]:
    """Calls an attack's `run` this many times, with new randomness, on the images still correct.

    Returns:
        The attacked images, and whether each has withstood every restart.
    """

    def on_restart_progress(num_images: float) -> None:
        on_progress(num_images / num_restarts)

    points = batch.images.copy()
    robust = np.ones(len(batch.labels), bool)
    for restart in range(num_restarts):
        rows = np.flatnonzero(robust)
        if not len(rows):
            break
        survivors = take(batch.reseeded(restart), rows)
        points[rows], robust[rows] = run(batcher, survivors, on_restart_progress)
    return points, robust
