"""Reads the names of a model's classes, in the forms in which people keep them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wscat_jax.utils.errors import UserError

MAX_CLASSES = 10**6  # A larger number in a dict is taken for an identifier, and not for a logit.


def by_logit(names: Any, origin: str) -> tuple[str, ...]:
    """Returns the class names in the order of the logits, or an empty tuple for None.

    Args:
        names: a list or an array in the order of the logits, a dict from numbers to names, or a
            dict from names to numbers. A number that a dict leaves out is its own name.
        origin: says where the names come from, for the message that refuses them.
    """
    if names is None:
        return ()
    if isinstance(names, Mapping):
        return _from_dict(names, origin)
    if hasattr(names, "tolist"):
        names = names.tolist()
    if not isinstance(names, Sequence) or any(np.ndim(name) for name in names):
        raise UserError(
            f"{origin} must be a list of names in the order of the logits, or a dict between "
            "their numbers and the names."
        )
    return tuple(name.decode() if isinstance(name, bytes) else str(name) for name in names)


def _from_dict(names: Mapping[Any, Any], origin: str) -> tuple[str, ...]:
    """Returns the names in the order of the logits, whose numbers are a dict's keys or values."""
    pairs = [(str(key), str(value)) for key, value in names.items()]
    has_number_keys = all(key.isdecimal() for key, _ in pairs)
    # If the names are digits too, as in {"7": 0}, only the types show which side has the numbers.
    maps_text_to_numbers = all(
        isinstance(key, str) and not isinstance(value, str) for key, value in names.items()
    )
    if maps_text_to_numbers or not has_number_keys:
        pairs = [(value, key) for key, value in pairs]
    names_by_number = {int(number): name for number, name in pairs if number.isdecimal()}
    if len(names_by_number) != len(names) or max(names_by_number, default=0) >= MAX_CLASSES:
        raise UserError(f"{origin} must give each name a number of its own, counted from 0.")
    num_logits = max(names_by_number, default=-1) + 1
    return tuple(names_by_number.get(number, str(number)) for number in range(num_logits))
