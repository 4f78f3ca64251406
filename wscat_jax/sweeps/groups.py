"""What a comparison of runs is made of."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wscat_jax.report.text import TITLES
from wscat_jax.results import EpsilonCurve, Results


class Group(NamedTuple):
    """Runs that differ only in their seed, in its order."""

    name: str
    keys: Mapping[str, Any]  # Their config.
    results: Sequence[Results]
    histories: Sequence[Sequence[Mapping[str, Any]]] = ()

    @property
    def seeds(self) -> list[int]:
        return [results.seed for results in self.results]

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for results in self.results for text in results.warnings))


def varying_keys(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """A config that lacks a key does not read it, and so agrees with any value."""
    values: dict[str, list[Any]] = {}
    for name, value in (item for keys in configs for item in keys.items()):
        values.setdefault(name, []).append(value)
    return [name for name, (first, *others) in values.items() if any(v != first for v in others)]


class Difference(NamedTuple):
    """Two groups' accuracies in one column, and the interval of the second less the first."""

    column: str
    num_images: int
    first: float
    second: float
    low: float
    high: float
    is_comparable: bool = True  # Whether both were attacked alike.

    @property
    def title(self) -> str:
        return TITLES.get(self.column, self.column)

    @property
    def sign(self) -> int:
        """0 where the interval holds 0, or says nothing."""
        return ((self.low > 0) - (self.high < 0)) * self.is_comparable


class Comparison(NamedTuple):
    first: Group
    second: Group
    paired: bool  # Whether they have the same seeds.
    differences: Sequence[Difference]  # Sample by sample, the largest first.
    rows: np.ndarray  # [2, images]: where each group's first run has the images that both have.
    curves: Sequence[EpsilonCurve]  # Of those two runs, on the same images, if they have any.

    def on_most_images(self) -> list[Difference]:
        """One difference for each column."""
        found: dict[str, Difference] = {}
        for difference in self.differences:
            found.setdefault(difference.column, difference)
        return list(found.values())
