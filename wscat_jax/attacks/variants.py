"""Attacks beyond the table: built-in ones with other parameters, and a user's own.

A name states the parameters, as in `pgd(num_restarts=10, num_steps=100)`, and heads the column.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from wscat_jax import attacks as library
from wscat_jax.attacks import apgd, fab, gradient, squares
from wscat_jax.attacks.registry import ATTACKS, OTHER_COLUMNS, Attack, from_function, from_search
from wscat_jax.attacks.search import AttackBatch
from wscat_jax.attacks.threat import Threat
from wscat_jax.attacks.user_attack import UserAttack
from wscat_jax.runtime.batching import Batcher, take
from wscat_jax.utils import numbers, plugins
from wscat_jax.utils.errors import UserError, check_choice

Functions = Mapping[str, Callable[..., Any] | str]
Requested = str | Functions | Sequence[str | Functions]

MAX_COUNT = 10**6
PARAMETERS = {
    "pgd": ("num_steps", "step_size", "num_restarts"),
    "cw": ("num_steps", "step_size", "num_restarts"),
    "apgd_ce": ("num_steps", "num_restarts"),
    "apgd_targeted": ("num_steps", "num_targets", "num_restarts"),
    "fab_targeted": ("num_steps", "num_targets"),
    "square": ("num_queries", "num_restarts"),
    "ensemble": ("num_steps", "num_targets", "num_queries"),  # Of AutoAttack's four members.
}
_SEARCHES: dict[str, Callable[..., Any]] = {
    "apgd_ce": apgd.search,
    "apgd_targeted": functools.partial(apgd.search, num_targets=9),
    "fab_targeted": fab.search,
    "square": squares.search,
}


def attack_names(text: str) -> list[str]:
    """The checked names, each in one spelling. Natural accuracy is always measured, and dropped."""
    given = (name.strip() for name in re.split(r",(?![^()]*\))", text))
    return [_name(*_parse(name)) for name in given if name not in ("", "natural")]


def family(name: str) -> str:
    """The name without its parameters."""
    return name.partition("(")[0]


def find(requested: Requested, threat: Threat) -> dict[str, Attack]:
    """The attacks by their names. It imports those that are named as package.module:name."""
    found: dict[str, Attack] = {}
    for item in [requested] if isinstance(requested, str | Mapping) else requested:
        for label, given in item.items() if isinstance(item, Mapping) else [("", item)]:
            if label in library.__all__ and given is getattr(library, label):
                given = label
            if isinstance(given, str):
                found |= {name: by_name(name, threat) for name in attack_names(given)}
            else:
                found[_free_name(label)] = UserAttack(label, given, threat).as_attack()
    return found


def by_name(name: str, threat: Threat) -> Attack:
    if name in ATTACKS:
        return ATTACKS[name]
    base, values = _parse(name)
    if plugins.is_plugin(base):
        with plugins.scope():
            plugins.trust([base])
            function = plugins.load("attack", base)
        return UserAttack(name, function, threat, values).as_attack()
    if base == "ensemble":
        members = (
            _name(member, {k: v for k, v in values.items() if k in PARAMETERS[member]})
            for member in ATTACKS["autoattack"].members
        )
        return Attack(name, members=tuple(members), slow=True)
    num_restarts = values.pop("num_restarts", 1)
    if base in _SEARCHES:
        attack = from_search(name, "", _SEARCHES[base](**values))
    else:
        values = {"num_steps": gradient.NUM_STEPS, "unroll": False} | values
        attack = from_function(name, "", getattr(gradient, base), **values)
    run = functools.partial(_with_restarts, attack.run, num_restarts)
    return attack._replace(run=run, num_gradients=num_restarts * attack.num_gradients)


def _parse(name: str) -> tuple[str, dict[str, Any]]:
    if not (match := re.fullmatch(r"([^()]+?)\s*(?:\(([^()]*)\))?", name)):
        raise UserError(f"Cannot read the attack {name!r}. Write it as pgd(num_steps=100).")
    base, pairs = match[1], [pair.partition("=") for pair in (match[2] or "").split(",")]
    texts = {key.strip(): text.strip() for key, _, text in pairs if key.strip()}
    if base == "autoattack" and texts:
        raise UserError(
            "AutoAttack's budgets are fixed. For its four attacks with others, write "
            f"ensemble({match[2]})."
        )
    if not plugins.is_plugin(base):
        check_choice(
            "attack with parameters" if texts else "attack", base, PARAMETERS if texts else ATTACKS
        )
        for key in texts:
            check_choice(f"parameter of {base}", key, PARAMETERS[base])
    return base, {key: _value(name, key, text) for key, text in texts.items()}


def _value(name: str, key: str, text: str) -> float:
    is_count, is_own = key.startswith("num_"), plugins.is_plugin(name)
    try:
        value = int(text) if is_count or text.isdigit() else numbers.number(text)
        if is_own or 0 < value <= MAX_COUNT:
            return value
    except ValueError:
        pass
    kind = f"a {'whole ' * is_count}number" + f" above 0, and at most {MAX_COUNT:,}" * (not is_own)
    raise UserError(f"In the attack {name}, {key} must be {kind}.")


def _name(base: str, values: Mapping[str, Any]) -> str:
    def show(value: float) -> str:
        return numbers.format_epsilon(value) if isinstance(value, float) else str(value)

    listed = ", ".join(f"{key}={show(value)}" for key, value in sorted(values.items()))
    return f"{base}({listed})" if values else base


def _free_name(name: str) -> str:
    """A user's attack must not pass for a built-in one, least of all for AutoAttack."""
    taken = {*ATTACKS, *PARAMETERS, *OTHER_COLUMNS, *(a.title.lower() for a in ATTACKS.values())}
    if not isinstance(name, str) or not name.strip():
        raise UserError('Give each attack of your own a name, as in attacks={"mine": attack}.')
    if family(name).strip().lower() in taken:
        raise UserError(
            f"The name {name!r} is that of a built-in column. Give your attack another."
        )
    return name


def _with_restarts(
    run: Callable[..., Any],
    num_restarts: int,
    batcher: Batcher,
    batch: AttackBatch,
    on_progress: Callable[[float], object],
) -> tuple[np.ndarray, np.ndarray]:
    """Each restart has new randomness, and takes the images that are still correct."""
    points, robust = batch.images.copy(), np.ones(len(batch.labels), bool)
    for restart in range(num_restarts):
        if len(rows := np.flatnonzero(robust)):
            left = take(batch._replace(seeds=batch.seeds + np.array([restart, 0], np.uint32)), rows)
            points[rows], robust[rows] = run(batcher, left, lambda n: on_progress(n / num_restarts))
    return points, robust
