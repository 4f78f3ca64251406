"""Estimates the robust accuracy from attacks on all images and AutoAttack on a sample of them.

The figure is the share that survives every attack which ran on all images, times the share of those
survivors, within the sample, that survive the other attacks too. That is two-phase sampling, whose
variance is that of a share of all the images, plus that of the second factor among the survivors.
The interval adds the two in quadrature (Zou and Donner 2008). The first has its Wilson interval.
The second has Clopper and Pearson's, since a sample may hold so few survivors that Wilson's would
miss the truth far too often.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

import numpy as np

from wscat_jax.evaluation.columns import Columns
from wscat_jax.evaluation.scores import percent, score
from wscat_jax.results import Headline, Scores, accuracy_interval


class Robustness(TypedDict):
    """The robust accuracy, under the names that its parts have in `Results`.

    Attributes:
        worst_case: the accuracies "natural" and "robust", with their intervals.
        headline: how the robust accuracy came about.
        robust: each image's chance of being robust. Their mean is the robust accuracy.
        unbroken: whether each image has withstood all the attacks that have taken it.
    """

    worst_case: Scores
    headline: Headline
    robust: np.ndarray
    unbroken: np.ndarray


def unbroken(natural: np.ndarray, columns: Iterable[np.ndarray]) -> np.ndarray:
    """Returns whether each image is classified correctly, and no attack has broken it so far.

    Args:
        natural: whether each clean image is classified correctly.
        columns: for each attack, whether each of the first n images survived it.
    """
    alive = natural.copy()
    for column in columns:
        alive[: len(column)] &= column[: len(alive)]
    return alive


def survivors(natural: np.ndarray, columns: Iterable[np.ndarray]) -> np.ndarray:
    """Returns what `unbroken` does, but counts only the attacks that ran on all the images."""
    return unbroken(natural, [column for column in columns if len(column) >= len(natural)])


def estimate(
    natural: np.ndarray,
    columns: Mapping[str, np.ndarray],
    sample_size: int,
    further_columns: Sequence[np.ndarray] = (),
) -> Robustness:
    """Returns the robust accuracy under all the attacks together, with its interval.

    Only AutoAttack's sample is extrapolated. An image that any attack broke beyond the sample only
    caps the figure, since a gate stops where it does for a reason, and the report's PGD is there
    for its charts.

    Args:
        natural: whether each clean image is classified correctly.
        columns: under each attack's name, whether each of the first n images survived it.
        sample_size: the number of images in AutoAttack's sample. The number must have been
            fixed before any outcome was seen.
        further_columns: outcomes that count too, but are not listed as attacks, such as those of
            an ensemble's members.
    """
    num_images = len(natural)
    all_columns = [*columns.values(), *further_columns]
    alive = unbroken(natural, all_columns)
    is_survivor = survivors(natural, all_columns)
    num_survivors = int(is_survivor.sum())

    num_attacked = len(columns.get("autoattack", ()))
    has_seen_all_alive = not alive[num_attacked:].any()
    sample_size = num_images if has_seen_all_alive else min(sample_size, num_attacked)
    # For each survivor in the sample, whether it withstood the other attacks too.
    in_sample = alive[:sample_size][is_survivor[:sample_size]]

    accuracy = percent(alive)
    chances = alive.astype(float)
    margins = [0.0, 0.0]
    if has_seen_all_alive:
        kind = "measured"
    elif len(in_sample):
        kind = "estimate"
        accuracy = min(num_survivors * percent(in_sample) / num_images, accuracy)
        margins = sample_margins(int(in_sample.sum()), len(in_sample), num_survivors, num_images)
        # The unbroken images beyond the sample share equally the robustness that is expected there.
        num_expected = accuracy * num_images / 100 - in_sample.sum()
        chances[sample_size:] *= num_expected / alive[sample_size:].sum()
    else:
        kind = "upper bound"
        if sample_size:  # The sample held no survivor, so AutoAttack might break them all.
            margins = [accuracy, 0.0]

    worst_case = score({"natural": natural, "robust": alive})
    worst_case.accuracy["robust"] = accuracy
    if any(margins):
        worst_case.interval["robust"] = interval(accuracy, num_images, margins)
    headline = Headline(
        kind=kind,
        attacks=[name for name, column in columns.items() if len(column)],
        num_survivors=num_survivors,
        num_in_sample=len(in_sample),
        sample_margins=margins,
    )
    return Robustness(worst_case=worst_case, headline=headline, robust=chances, unbroken=alive)


def broken_in_sample(natural: np.ndarray, columns: Columns, sample_size: int) -> dict[str, int]:
    """Returns how many of the survivors in AutoAttack's sample each attack has broken, if any.

    An image counts for the first member of AutoAttack that broke it, and else for another attack.
    """
    alive = survivors(natural, columns.values())[:sample_size]
    members = [key for key in columns if key.attack == "autoattack" and key.member]
    others = [key for key in columns if key not in members]
    counts: Counter[str] = Counter()
    for key in members + others:
        left = unbroken(alive, [columns[key]])
        counts[key.member or key.attack] += int(alive.sum() - left.sum())
        alive = left
    return {name: count for name, count in counts.items() if count}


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
    share_unseen = 1 - num_in_sample / num_survivors
    points = 100 * num_survivors / num_images * math.sqrt(share_unseen)
    return [(share - low) * points, (high - share) * points]


def interval(robust: float, num_images: int, margins: Sequence[float]) -> list[float]:
    """Returns the 95% interval of the robust accuracy, in percent.

    It combines the uncertainty from `num_images` test images with the `sample_margins`.
    """
    low, high = accuracy_interval(robust, num_images)
    margin_below, margin_above = margins
    below = math.hypot(robust - low, margin_below)
    above = math.hypot(high - robust, margin_above)
    return [max(robust - below, 0.0), min(robust + above, 100.0)]


@functools.cache
def _clopper_pearson(count: int, total: int) -> tuple[float, float]:
    """Returns the exact 95% interval of a share, as fractions."""
    from scipy import stats  # It takes a second to import, which `predict` need not wait for.

    low, high = stats.binomtest(count, total).proportion_ci(method="exact")
    return float(low), float(high)
