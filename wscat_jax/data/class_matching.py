"""Finds the data's classes among those of a model that was trained elsewhere."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from wscat_jax.data.class_names import canonical, clean
from wscat_jax.utils import files, io_errors
from wscat_jax.utils.errors import UserError, list_some

SYNSET = re.compile(r"n\d{8}")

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
    numbers = {name: int(name) for name in of_data if name.isdecimal() and int(name) < count}
    is_synsets = all(map(SYNSET.fullmatch, of_data))  # ImageNet's classes are in their order.
    if is_by_name(of_model, of_data):
        logits, rule = [by_name[name] for name in of_data], "by name" if has_names else "by number"
    elif (
        len({*(both := by_name | numbers).values()}) == len(of_data)
        and by_name.items() <= both.items()
    ):
        logits = [both[name] for name in of_data]
        rule = "by number" if both == numbers else "by name or number"
    elif count == len(of_data) and (is_synsets or not (is_sorted and (has_names or numbers))):
        logits = list(range(count))
        rule = "by their labels"
        if is_sorted:
            rule = "in alphabetical order" + ", as the model names none" * (not has_names)
        if has_names and not is_synsets:
            log.warning("The model's classes have other names than the data's. Check their order.")
    else:
        unmatched = [name for name in of_data if name not in by_name | numbers] or of_data
        raise UserError(
            f"The classes {list_some(unmatched)} of the data do not each match one of the model's "
            f"{count}, which are {list_some(of_model, '; ')}. Call each by the model's whole name "
            "for it, or by its number from 0. Or list the model's classes as the data calls them, "
            "one in each line, and give --config.data.classes=FILE.txt."
        )
    named = {n: name for n, name in zip(logits, of_data, strict=True) if not name.isdecimal()}
    pairs = [
        f"{name} is {logit}" + f" ({of_model[logit]})" * (has_names and name != of_model[logit])
        for name, logit in zip(of_data, logits, strict=True)
    ]
    description = f"The classes are matched to the model's {count} {rule}: {list_some(pairs)}."
    return Matching(logits, tuple(named.get(*entry) for entry in enumerate(of_model)), description)


def is_by_name(of_model: Sequence[str], of_data: Sequence[str]) -> bool:
    """Says whether each of the data's classes has the name of one of the model's."""
    return len(set(_by_name(of_model, of_data).values())) == len(of_data)


def _by_name(of_model: Sequence[str], of_data: Sequence[str]) -> dict[str, int]:
    """The names that fit one class, but for their spelling or as a synonym.

    A class that the data also names to the letter is no rival, as where it has both `a` and `A`.
    """

    def plain(name: str) -> str:
        return canonical(name.replace("_", " ").replace("-", " "))

    fitting, literal = defaultdict(set), defaultdict(set)
    for logit, name in enumerate(of_model):
        for form in (name, *name.split(",")):  # As in ImageNet's "tench, Tinca tinca".
            fitting[plain(form)].add(logit)
            literal[form.strip()].add(logit)
    taken = {name: literal[name] for name in of_data if len(literal[name]) == 1}
    whole = set(of_data) & {name for name, count in Counter(of_model).items() if count == 1}
    taken |= {name: {logit} for logit, name in enumerate(of_model) if name in whole}
    claimed = set().union(*taken.values())
    found = {name: fitting[plain(name)] - (claimed - taken.get(name, set())) for name in of_data}
    return {name: min(logits) for name, logits in found.items() if len(logits) == 1}


def stated_classes(text: str) -> tuple[str, ...]:
    """The names that `data.classes` gives. Semicolons separate names that hold commas."""
    if text.endswith(".txt"):
        with io_errors.reading(path := files.user_path(text), "UTF-8 text"):
            names = path.read_text("utf-8-sig").splitlines()
    else:
        names = text.split(";" if ";" in text else ",")
    return tuple(filter(None, map(clean, names)))
