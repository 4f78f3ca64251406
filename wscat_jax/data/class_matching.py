"""Finds the data's classes among those of a model that was trained elsewhere."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from wscat_jax.data.class_names import canonical
from wscat_jax.utils.errors import UserError, list_some

log = logging.getLogger(__name__)


class Matching(NamedTuple):
    logits: Sequence[int]  # For each of the data's classes, the number of its logit.
    names: tuple[str, ...]  # For each logit. A class that the data names has that name.
    description: str


def match(of_model: Sequence[str], of_data: Sequence[str], *, is_sorted: bool) -> Matching:
    """By name, else by number, else by order.

    `is_sorted` says that the data's order is only that of the alphabet, as for folders. It then
    counts only if there is nothing else to go by.
    """
    by_name, count = _by_name(of_model, of_data), len(of_model)
    has_names = list(of_model) != list(map(str, range(count)))
    numbers = [int(name) for name in of_data if name.isdecimal() and int(name) < count]
    if len(set(by_name.values())) == len(of_data):
        logits, rule = [by_name[name] for name in of_data], "by name" if has_names else "by number"
    elif len(set(numbers)) == len(of_data) and all(int(k) == n for k, n in by_name.items()):
        logits, rule = numbers, "by number"
    elif count == len(of_data) and not (is_sorted and (has_names or numbers)):
        logits = list(range(count))
        rule = "in alphabetical order, as the model names none" if is_sorted else "by their labels"
        if has_names:
            log.warning("The model's classes have other names than the data's. Check their order.")
    else:
        unmatched = [name for name in of_data if name not in by_name] or of_data
        raise UserError(
            f"The classes {list_some(unmatched)} of the data do not each match one of the model's "
            f"{count}, which are {list_some(of_model, '; ')}. Call each by the model's name for "
            "it, or by its number from 0."
        )
    named = {n: name for n, name in zip(logits, of_data, strict=True) if not name.isdecimal()}
    pairs = [
        f"{name} is {logit}" + f" ({of_model[logit]})" * (has_names and name != of_model[logit])
        for name, logit in zip(of_data, logits, strict=True)
    ]
    description = f"The classes are matched to the model's {count} {rule}: {list_some(pairs)}."
    return Matching(logits, tuple(named.get(*entry) for entry in enumerate(of_model)), description)


def _by_name(of_model: Sequence[str], of_data: Sequence[str]) -> dict[str, int]:
    """The names that fit one class: exactly, but for their spelling, or as a synonym."""

    def plain(name: str) -> str:
        return canonical(name.replace("_", " ").replace("-", " "))

    fitting = defaultdict(set)
    for logit, name in enumerate(of_model):
        fitting["exact", name].add(logit)
        fitting["plain", plain(name)].add(logit)
        for synonym in name.split(","):  # As in ImageNet's "tench, Tinca tinca".
            fitting["synonym", plain(synonym)].add(logit)
    found = {
        name: fitting["exact", name]
        or fitting["plain", plain(name)]
        or fitting["synonym", plain(name)]
        for name in of_data
    }
    return {name: min(logits) for name, logits in found.items() if len(logits) == 1}
