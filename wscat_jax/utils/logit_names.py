"""Reads the names of a model's classes, in the forms in which people keep them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wscat_jax.utils.errors import UserError

MAX_CLASSES = 10**6


def by_logit(names: Any, origin: str) -> tuple[str, ...]:
    """Returns a name for each logit, or none for None.

    Args:
        names: a list or an array in the order of the logits, a dict from numbers to names, or a
            dict from names to numbers. A number that a dict leaves out is its own name.
        origin: what a message calls them.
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
    """Returns the names of a dict, whichever of its sides holds the numbers of the logits."""
    pairs = [(str(key), str(value)) for key, value in names.items()]
    has_number_keys = all(key.isdecimal() for key, _ in pairs)
    # Names that are digits themselves leave only the types to go by, as in {"7": 0}.
    maps_text_to_numbers = all(
        isinstance(key, str) and not isinstance(value, str) for key, value in names.items()
    )
    if maps_text_to_numbers or not has_number_keys:
        pairs = [(value, key) for key, value in pairs]
    by_number = {int(number): name for number, name in pairs if number.isdecimal()}
    if len(by_number) != len(names) or max(by_number, default=0) >= MAX_CLASSES:
        raise UserError(f"{origin} must give each name a number of its own, counted from 0.")
    count = max(by_number, default=-1) + 1
    return tuple(by_number.get(number, str(number)) for number in range(count))
