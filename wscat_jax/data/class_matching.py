"""Finds the logit of an external model that stands for each of the data's classes."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from wscat_jax.data.class_names import are_only_numbered, canonical, clean
from wscat_jax.utils import files, io_errors
from wscat_jax.utils.errors import UserError, list_some

SYNSET = re.compile(r"n\d{8}")  # ImageNet's id of a class, such as n01440764.

log = logging.getLogger(__name__)


class Matching(NamedTuple):
    """The correspondence between the data's classes and a model's logits.

    Attributes:
        logits: for each of the data's classes, the index of its logit.
        names: a name for each logit. It is the data's name for that class, unless the data lacks
            the class or only numbers it. Then it is the model's name.
        description: a sentence that tells the user how the classes were matched.
    """

    logits: Sequence[int]
    names: tuple[str, ...]
    description: str


def match(
    model_classes: Sequence[str], data_classes: Sequence[str], *, is_sorted: bool
) -> Matching:
    """Returns the model's logit for each of the data's classes, or refuses classes that do not fit.

    The classes are matched by name if possible. Otherwise a class whose name is a number takes the
    logit of that number. As a last resort, equally many classes are matched in their order.

    Args:
        model_classes: the model's name for each logit. A model without names has "0", "1", ...
        data_classes: the data's name for each label.
        is_sorted: whether the data's classes are merely in alphabetical order, as folders are.
            They are then matched in order only if the model names no classes and none is a number,
            or if they are ImageNet's synsets.
    """
    logits, rule = _choose_logits(model_classes, data_classes, is_sorted=is_sorted)
    has_names = not are_only_numbered(model_classes)
    logit_names = list(model_classes)
    pairs = []
    for name, logit in zip(data_classes, logits, strict=True):
        if not name.isdecimal():
            logit_names[logit] = name
        if has_names and name != model_classes[logit]:
            pairs.append(f"{name} is {logit} ({model_classes[logit]})")
        else:
            pairs.append(f"{name} is {logit}")
    description = (
        f"The classes are matched to the model's {len(model_classes)} {rule}: {list_some(pairs)}."
    )
    return Matching(logits, tuple(logit_names), description)


def all_match_by_name(model_classes: Sequence[str], data_classes: Sequence[str]) -> bool:
    """Returns whether each of the data's classes has the name of a different class of the model."""
    logits = set(_logits_by_name(model_classes, data_classes).values())
    return len(logits) == len(data_classes)


def stated_classes(text: str) -> tuple[str, ...]:
    """Returns the class names that the config's `data.classes` lists.

    Args:
        text: the path of a `.txt` file with a name in each line, or names joined by commas. Names
            that contain commas are joined by semicolons.
    """
    if text.endswith(".txt"):
        path = files.user_path(text)
        with io_errors.reading(path, "UTF-8 text"):
            names = path.read_text("utf-8-sig").splitlines()
    else:
        separator = ";" if ";" in text else ","
        names = text.split(separator)
    cleaned = [clean(name) for name in names]
    return tuple(name for name in cleaned if name)


def _choose_logits(
    model_classes: Sequence[str], data_classes: Sequence[str], *, is_sorted: bool
) -> tuple[list[int], str]:
    """Returns the logit of each of the data's classes, and a phrase for the rule that chose them.

    It tries names, then names and numbers, then the order, and refuses the classes if all fail.
    `match` describes the arguments.
    """
    num_logits = len(model_classes)
    has_names = not are_only_numbered(model_classes)
    by_name = _logits_by_name(model_classes, data_classes)
    if all_match_by_name(model_classes, data_classes):
        return [by_name[name] for name in data_classes], "by name" if has_names else "by number"

    by_number = {
        name: int(name) for name in data_classes if name.isdecimal() and int(name) < num_logits
    }
    by_either = by_name | by_number
    is_one_to_one = len(set(by_either.values())) == len(data_classes)
    rules_agree = all(by_either[name] == logit for name, logit in by_name.items())
    if is_one_to_one and rules_agree:
        rule = "by number" if by_either == by_number else "by name or number"
        return [by_either[name] for name in data_classes], rule

    # ImageNet's classes are in the alphabetical order of their synsets.
    are_synsets = all(SYNSET.fullmatch(name) for name in data_classes)
    has_only_order = not has_names and not by_number
    if num_logits == len(data_classes) and (are_synsets or not is_sorted or has_only_order):
        if has_names and not are_synsets:
            log.warning("The model's classes have other names than the data's. Check their order.")
        if not is_sorted:
            rule = "by their labels"
        elif has_names:
            rule = "in alphabetical order"
        else:
            rule = "in alphabetical order, as the model names none"
        return list(range(num_logits)), rule

    unmatched = [name for name in data_classes if name not in by_either]
    raise UserError(
        f"The classes {list_some(unmatched or data_classes)} of the data do not each match one of "
        f"the model's {num_logits}, which are {list_some(model_classes, '; ')}. Rename each class "
        "of the data to the model's whole name for it, or to its number from 0. Or list the "
        "model's classes as the data calls them, one in each line, and give "
        "--config.data.classes=FILE.txt."
    )


def _logits_by_name(model_classes: Sequence[str], data_classes: Sequence[str]) -> dict[str, int]:
    """Returns the logit of each of the data's classes whose name fits exactly one of the model's.

    A name may be spelt differently, or be one of the synonyms that the model lists. A logit that
    another class of the data names to the letter is left to that class, as where the data has both
    `a` and `A`.
    """
    logits_of_spelling = defaultdict(set)
    for logit, name in enumerate(model_classes):
        for synonym in _synonyms(name):
            logits_of_spelling[_loose_spelling(synonym)].add(logit)
    exact = _logits_by_exact_name(model_classes, data_classes)
    claimed = set(exact.values())
    logits = {}
    for name in data_classes:
        candidates = [
            logit
            for logit in logits_of_spelling[_loose_spelling(name)]
            if logit not in claimed or logit == exact.get(name)
        ]
        if len(candidates) == 1:
            logits[name] = candidates[0]
    return logits


def _logits_by_exact_name(
    model_classes: Sequence[str], data_classes: Sequence[str]
) -> dict[str, int]:
    """Returns the logit of each of the data's classes that names one of the model's to the letter.

    The whole name of a model's class wins over a synonym that another class lists.
    """
    logits_of_synonym = defaultdict(set)
    for logit, name in enumerate(model_classes):
        for synonym in _synonyms(name):
            logits_of_synonym[synonym.strip()].add(logit)
    logits = {}
    for name in data_classes:
        if len(logits_of_synonym[name]) == 1:
            (logits[name],) = logits_of_synonym[name]
    data_names = set(data_classes)
    occurrences = Counter(model_classes)
    for logit, name in enumerate(model_classes):
        if name in data_names and occurrences[name] == 1:
            logits[name] = logit
    return logits


def _synonyms(name: str) -> list[str]:
    """Returns a class's whole name and its parts between commas, as in "tench, Tinca tinca"."""
    return [name, *name.split(",")]


def _loose_spelling(name: str) -> str:
    """Returns the name's canonical spelling, with underscores and hyphens taken for spaces."""
    return canonical(name.replace("_", " ").replace("-", " "))
