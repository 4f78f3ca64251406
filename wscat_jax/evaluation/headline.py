"""The one figure of robustness, from attacks on all the images and AutoAttack on a sample of them.

It is the share that survives every attack which ran on all the images, times the share of those
survivors, within the sample, that survive the other attacks too. That is two-phase sampling, whose
variance is that of a share of all the images, plus that of the second factor among the survivors.
The interval adds the two in quadrature (Zou and Donner 2008). The first has its Wilson interval.
The second has Clopper and Pearson's, since a sample may hold so few survivors that Wilson's would
miss the truth far too often.
"""

import functools
import math
from collections.abc import Mapping, Sequence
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
    """Returns the fields of `Results` that hold the figure.

    AutoAttack's sample is the first `sample_size` images, a number that was fixed beforehand. Only
    that sample is extrapolated. What any attack broke beyond it only caps the figure, since a gate
    stops where it does for a reason, and the report's PGD is there for its charts.
    """
    size = len(natural)
    alive = unbroken(natural, columns)
    survived = survivors(natural, columns)
    num_survivors = int(survived.sum())
    num_attacked = len(columns.get("autoattack", ()))
    is_measured = not alive[num_attacked:].any()
    sample_size = size if is_measured else min(sample_size, num_attacked)
    in_sample = alive[:sample_size][survived[:sample_size]]

    robust = percent(alive)
    chances = alive.astype(float)  # They add up to the figure.
    margins = [0.0, 0.0]
    if is_measured:
        kind = "measured"
    elif len(in_sample):
        kind = "estimate"
        robust = min(num_survivors * percent(in_sample) / size, robust)
        margins = sample_margins(int(in_sample.sum()), len(in_sample), num_survivors, size)
        num_expected = robust * size / 100 - in_sample.sum()
        chances[sample_size:] *= num_expected / alive[sample_size:].sum()
    else:
        kind = "upper bound"
        if sample_size:  # The sample held no survivor, so AutoAttack might break them all.
            margins = [robust, 0.0]

    worst_case = score({"natural": natural, "robust": alive})
    worst_case.accuracy["robust"] = robust
    if any(margins):
        worst_case.interval["robust"] = interval(robust, size, margins)
    headline = Headline(
        kind=kind,
        attacks=[name for name, column in columns.items() if ": " not in name and len(column)],
        num_survivors=num_survivors,
        num_in_sample=len(in_sample),
        sample_margins=margins,
    )
    return {"worst_case": worst_case, "headline": headline, "robust": chances}


def sample_margins(
    num_robust: int, num_in_sample: int, num_survivors: int, num_images: int
) -> list[float]:
    """Returns what AutoAttack's sample adds to the interval, below and above, in points.

    Args:
        num_robust: how many of the survivors in the sample withstood every attack.
        num_in_sample: how many survivors the sample held.
        num_survivors: how many images withstood the attacks that ran on all of them.
        num_images: how many images there are.
    """
    share = num_robust / num_in_sample
    low, high = _clopper_pearson(num_robust, num_in_sample)
    unseen = 1 - num_in_sample / num_survivors
    points = 100 * num_survivors / num_images * math.sqrt(unseen)
    return [(share - low) * points, (high - share) * points]


def interval(robust: float, num_images: int, margins: Sequence[float]) -> list[float]:
    """Returns the figure's 95% interval, over the test images and AutoAttack's sample of them."""
    low, high = accuracy_interval(robust, num_images)
    below = math.hypot(robust - low, margins[0])
    above = math.hypot(high - robust, margins[1])
    return [max(robust - below, 0.0), min(robust + above, 100.0)]


@functools.cache
def _clopper_pearson(count: int, total: int) -> tuple[float, float]:
    """Returns the exact 95% interval of a share, as fractions."""
    from scipy import stats  # It takes a second to import, which `predict` need not wait for.

    low, high = stats.binomtest(count, total).proportion_ci(method="exact")
    return float(low), float(high)
