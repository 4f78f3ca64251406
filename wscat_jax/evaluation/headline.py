"""The one figure of robustness, from attacks on all the images and AutoAttack on a sample of them.

It is the share that survives every attack which ran on all the images, times the share of those
survivors, within the sample, that survive the other attacks too. That is two-phase sampling, whose
variance is that of a share of all the images, plus that of the second factor among the survivors.
The interval adds the two in quadrature, each by its Wilson interval (Zou and Donner 2008).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wscat_jax.evaluation.scores import percent, score
from wscat_jax.results import Headline, accuracy_interval

# By attack: whether each of the first images survived it. An ensemble's members may be among them.
Columns = Mapping[str, np.ndarray]


def unbroken(natural: np.ndarray, columns: Columns) -> np.ndarray:
    """The images that are classified correctly, and that no attack has broken so far."""
    alive = natural.copy()
    for column in columns.values():
        alive[: len(column)] &= column[: len(alive)]
    return alive


def survivors(natural: np.ndarray, columns: Columns) -> np.ndarray:
    """Those that survive every attack which ran on all the images."""
    return unbroken(natural, {k: v for k, v in columns.items() if len(v) >= len(natural)})


def estimate(natural: np.ndarray, columns: Columns, sample_size: int) -> dict[str, Any]:
    """The fields of `Results` that hold the figure.

    AutoAttack's sample is the first `sample_size` images, a number that was fixed beforehand. What
    it found beyond them only caps the figure, since a gate stops where it does for a reason.
    """
    alive, first, size = unbroken(natural, columns), survivors(natural, columns), len(natural)
    kind, sample_size = _kind_and_sample(alive, first, columns, sample_size)
    in_sample = alive[:sample_size][first[:sample_size]]
    second = percent(in_sample) if len(in_sample) else 100.0
    robust = percent(alive)
    if kind != "measured":
        robust = min(first.sum() * second / size, robust)
    margins = np.zeros(2)
    if len(in_sample):
        unseen = 1 - len(in_sample) / first.sum()
        ends = accuracy_interval(second, len(in_sample))
        margins = np.abs(np.subtract(ends, second)) * first.mean() * np.sqrt(unseen)
    below, above = np.hypot(np.subtract(accuracy_interval(robust, size), robust), margins)
    worst_case = score({"natural": natural, "robust": alive})
    worst_case.accuracy["robust"] = float(robust)
    if margins.any():
        worst_case.interval["robust"] = [max(robust - below, 0.0), min(robust + above, 100.0)]
    chances = alive.astype(float)  # They add up to the figure.
    if (num_unknown := alive[sample_size:].sum()) > 0:
        chances[sample_size:] *= (robust * size / 100 - in_sample.sum()) / num_unknown
    attacks = [name for name, column in columns.items() if ": " not in name and len(column)]
    headline = Headline(
        kind=kind,
        attacks=attacks,
        num_survivors=int(first.sum()),
        num_in_sample=len(in_sample),
        sample_margins=margins.tolist(),
    )
    return {"worst_case": worst_case, "headline": headline, "robust": chances}


def _kind_and_sample(
    alive: np.ndarray, first: np.ndarray, columns: Columns, sample_size: int
) -> tuple[str, int]:
    """Where AutoAttack saw no survivor, the sample is that of the other attacks."""
    num_attacked = len(columns.get("autoattack", ()))
    if not alive[num_attacked:].any():
        return "measured", len(alive)
    if first[: min(sample_size, num_attacked)].any():
        return "estimate", min(sample_size, num_attacked)
    sizes = (len(column) for name, column in columns.items() if not name.startswith("autoattack"))
    return "upper bound", max((size for size in sizes if size < len(alive)), default=0)
