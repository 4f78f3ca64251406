"""Identifies the columns in which the cache keeps each attack's outcomes.

A column says for each of the first n images whether it has withstood an attack. The program
identifies a column by a `ColumnKey`, and the cache file by a name. Only this module turns one into
the other. Existing caches have these names, so they must not change:

| name                                   | column                                       |
|----------------------------------------|----------------------------------------------|
| `pgd`                                  | an attack of the table `ATTACKS`             |
| `pgd at 0.5 epsilon`                   | that attack at a multiple of ε               |
| `autoattack: square`                   | one member of an ensemble                    |
| `attack cw(num_steps=5)`               | any attack that is not in the table          |
| `attack ensemble(num_steps=5): square` | one member of such an attack                 |
| `attack mine: earlier 1`               | a user's attack, as it was in an earlier run |
| `20 draws of pgd`                      | any of these, on a random model              |
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from wscat_jax.attacks import variants
from wscat_jax.attacks.registry import ATTACKS

CUSTOM_PREFIX = "attack "  # Begins the stored name of an attack that is not in `ATTACKS`.
_EARLIER_RUN = re.compile(r"(?P<attack>.*): earlier (?P<number>\d+)")


class ColumnKey(NamedTuple):
    """Identifies one column of outcomes.

    Attributes:
        attack: the attack's name, with any parameters.
        member: the member of an ensemble whose survivors the column holds. With None, the column
            is that of the whole attack.
        scale: the multiple of ε at which the attack ran.
        earlier_run: numbers the outcomes that a user's attack had in an earlier evaluation, when
            its code may have been different. It is None for the present outcomes.
        num_draws: how many draws of a random model each gradient averaged, or 0 for a fixed model.
    """

    attack: str
    member: str | None = None
    scale: float = 1
    earlier_run: int | None = None
    num_draws: int = 0

    @property
    def is_whole_attack(self) -> bool:
        """Whether these are the attack's present outcomes, and not a member's or earlier ones."""
        return self.member is None and self.earlier_run is None

    @property
    def title(self) -> str:
        """The attack's name, followed by its radius if that is not ε."""
        return self.attack if self.scale == 1 else f"{self.attack} at {self.scale:g} epsilon"

    @property
    def stored_name(self) -> str:
        """The column's name in the cache."""
        name = self.title if self.attack in ATTACKS else CUSTOM_PREFIX + self.title
        if self.member is not None:
            name += f": {self.member}"
        if self.earlier_run is not None:
            name += f": earlier {self.earlier_run}"
        return f"{self.num_draws} draws of {name}" if self.num_draws else name


Columns = Mapping[ColumnKey, np.ndarray]


def custom_key(stored_name: str) -> ColumnKey:
    """Returns the key of a column whose stored name begins with `CUSTOM_PREFIX`.

    Such attacks run only at ε itself. Only an ensemble has members, so a colon anywhere else
    belongs to the name that a user chose.
    """
    name = stored_name.removeprefix(CUSTOM_PREFIX)
    earlier = _EARLIER_RUN.fullmatch(name)
    if earlier:
        return ColumnKey(earlier["attack"], earlier_run=int(earlier["number"]))
    if variants.family(name) == "ensemble":
        attack, _, member = name.partition(": ")
        return ColumnKey(attack, member)
    return ColumnKey(name)


def by_attack(columns: Columns) -> dict[str, np.ndarray]:
    """Returns the column of each whole attack under its name, without members and earlier runs."""
    return {key.attack: column for key, column in columns.items() if key.is_whole_attack}
