"""Measures the difference in accuracy between two groups of runs, with its 95% interval.

The interval covers both the test images and the seeds. An outcome is a mean, plus an effect of its
seed, one of its image, and one of both. The variance of the mean then follows from the spread of
the runs' means and of the images' means, as in studies of several readers and cases (Obuchowski
and Rockette 1995).
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wscat_jax.attacks.registry import bounded_names
from wscat_jax.evaluation.scores import epsilon_curve, percent
from wscat_jax.report.text import TITLES, titles
from wscat_jax.results import EpsilonCurve, Results
from wscat_jax.sweeps import shared_images
from wscat_jax.sweeps.grouping import Group
from wscat_jax.utils.errors import UserError

LEVEL = 0.975  # The quantile at the upper end of a 95% interval.
EPSILON_TOLERANCE = 1e-5  # Two radii whose relative difference is smaller count as the same.


class Difference(NamedTuple):
    """The accuracies of two groups in one column, and the interval of their difference.

    Attributes:
        column: "robust", "natural", or the name of an attack.
        num_images: the number of test images, which are the same for both groups.
        first: the accuracy of the first group, in percent.
        second: the accuracy of the second group, in percent.
        low: the lower end of the 95% interval of `second - first`, in points.
        high: the upper end of that interval.
        is_comparable: whether the attack was equally strong for both groups.
    """

    column: str
    num_images: int
    first: float
    second: float
    low: float
    high: float
    is_comparable: bool = True

    @property
    def title(self) -> str:
        """The column's title in a table."""
        return TITLES.get(self.column, self.column)

    @property
    def sign(self) -> int:
        """1 if the second group is better by more than noise, -1 if it is worse, and otherwise 0.

        It is also 0 if the groups are not comparable in this column.
        """
        if self.is_comparable and self.low > 0:
            return 1
        if self.is_comparable and self.high < 0:
            return -1
        return 0


class Comparison(NamedTuple):
    """Two groups of runs, and their differences.

    Attributes:
        first: the group that reports call A.
        second: the group that reports call B.
        paired: whether the two groups have the same seeds.
        differences: those on the larger samples of images first. A column may occur twice.
        rows: [2, images]: where the first run of each group has the test images that both have.
        curves: the curves over ε of those two runs on the same images, or none if either lacks one.
    """

    first: Group
    second: Group
    paired: bool
    differences: Sequence[Difference]
    rows: np.ndarray
    curves: Sequence[EpsilonCurve]

    @property
    def groups_by_letter(self) -> dict[str, Group]:
        """The two groups, under the letters by which reports name them."""
        return {"A": self.first, "B": self.second}

    def on_most_images(self) -> list[Difference]:
        """Returns one difference for each column: that on the column's largest sample."""
        by_column: dict[str, Difference] = {}
        for difference in self.differences:
            by_column.setdefault(difference.column, difference)
        return list(by_column.values())


def compare(first: Group, second: Group) -> Comparison:
    """Compares two groups image by image, in every column that all their runs have.

    It refuses groups that were attacked under different threats, or that share no test image.
    """
    _check_same_threat(first, second)
    runs = [*first.results, *second.results]
    common_columns = []
    for column in runs[0].outcomes:
        if column != "robust" and all(column in run.outcomes for run in runs):
            common_columns.append(column)
    rows_by_column = {column: shared_images.find(runs, column) for column in titles(common_columns)}
    if not all(rows.size for rows in rows_by_column.values()):
        raise UserError(f"{first.name} and {second.name} were not tested on the same images.")

    # As in one run's table, a column is only ever shown beside others on the same images.
    smallest_sample = min(rows_by_column.values(), key=np.size)
    differences = []
    for column, rows in rows_by_column.items():
        if rows.size > smallest_sample.size:
            differences.append(_difference(first, second, column, rows))
    for column in rows_by_column:
        differences.append(_difference(first, second, column, smallest_sample))
    robust = _robust_difference(first, second)
    if robust:
        differences.insert(0, robust)

    first_runs = (first.results[0], second.results[0])
    rows = shared_images.find(first_runs, "natural")
    return Comparison(
        first=first,
        second=second,
        paired=first.seeds == second.seeds,
        differences=differences,
        rows=rows,
        curves=_curves_on_shared_images(first_runs, rows),
    )


def _check_same_threat(first: Group, second: Group) -> None:
    """Refuses groups whose runs were not all attacked in the same norm, at the same radius."""
    threat, *others = [run.identity.threat for run in (*first.results, *second.results)]
    for other in others:
        has_same_radius = math.isclose(threat.epsilon, other.epsilon, rel_tol=EPSILON_TOLERANCE)
        if threat.norm != other.norm or not has_same_radius:
            raise UserError(
                f"{first.name} was attacked at epsilon {threat.describe()}, and {second.name} at "
                f"{other.describe()}. Run `evaluate --epsilon=E` on each run, and then add that "
                "flag here."
            )


def _is_equally_attacked(runs: Sequence[Results]) -> bool:
    """Returns whether the runs' common threat is equally strong for all their models.

    One L2 radius changes each pixel of a larger image less, so it needs inputs of one size.
    """
    if runs[0].identity.threat.norm == "linf":
        return True
    input_sizes = {math.prod(run.image_set.shape) for run in runs if run.image_set}
    return len(input_sizes) == 1


def _difference(first: Group, second: Group, column: str, rows: np.ndarray) -> Difference:
    """Returns the groups' difference in one column, on the shared images in `rows` [runs, N]."""
    runs = [*first.results, *second.results]
    first_correct, second_correct = np.split(_outcomes(runs, column, rows), [len(first.results)])
    low, high = interval(first_correct, second_correct, paired=first.seeds == second.seeds)
    return Difference(
        column=column,
        num_images=rows.shape[1],
        first=percent(first_correct.ravel()),
        second=percent(second_correct.ravel()),
        low=low,
        high=high,
        is_comparable=column == "natural" or _is_equally_attacked(runs),
    )


def _outcomes(runs: Sequence[Results], column: str, rows: np.ndarray) -> np.ndarray:
    """Returns [runs, N]: each run's outcomes in `column`, at its own N indices in `rows`."""
    return np.array([run.outcomes[column][row] for run, row in zip(runs, rows, strict=True)])


def _robust_difference(first: Group, second: Group) -> Difference | None:
    """Returns the difference of the groups' robust accuracies, or None if there is no fair one.

    There is none if a run has no robust accuracy, if the runs share no image, or if one figure is
    an upper bound and the figures rest on different attacks.
    """
    runs = [_with_robust_column(run) for run in (*first.results, *second.results)]
    if not all("robust" in run.outcomes for run in runs):
        return None
    has_upper_bound = any(run.robust_kind == "upper bound" for run in runs)
    if has_upper_bound and len({_attacks_of_robust_figure(run) for run in runs}) > 1:
        return None
    rows = shared_images.find(runs, "robust")
    if not rows.size:
        return None

    first_chances, second_chances = np.split(_outcomes(runs, "robust", rows), [len(first.results)])
    low, high = interval(first_chances, second_chances, paired=first.seeds == second.seeds)
    # Each run's sample for AutoAttack adds its own error to the interval.
    first_below, first_above = _sample_margins(first)
    second_below, second_above = _sample_margins(second)
    centre = 100 * (second_chances.mean() - first_chances.mean())
    low = centre - math.hypot(centre - low, second_below, first_above)
    high = centre + math.hypot(high - centre, second_above, first_below)
    return Difference(
        column="robust",
        num_images=rows.shape[1],
        first=100 * first_chances.mean(),
        second=100 * second_chances.mean(),
        low=float(max(low, -100)),
        high=float(min(high, 100)),
        is_comparable=_is_equally_attacked(runs),
    )


def _with_robust_column(run: Results) -> Results:
    """Returns the results with one column of outcomes, "robust": each image's chance of that.

    If the results do not hold these chances, an image is robust if it withstood every attack, and
    only the images that every attack took count. Results without a robust figure stay as they are.
    """
    robust = run.robust
    if robust is None and run.worst_case:
        size = run.worst_case.size
        robust = np.all(
            [run.outcomes[attack][:size] for attack in bounded_names(run.outcomes)], axis=0
        )
    if robust is None:
        return run
    return dataclasses.replace(run, outcomes={"robust": robust})


def _attacks_of_robust_figure(run: Results) -> frozenset[str]:
    """Returns the names of the attacks that the run's robust accuracy rests on."""
    return frozenset(run.headline["attacks"] if run.headline else bounded_names(run.accuracy))


def _sample_margins(group: Group) -> tuple[float, float]:
    """Returns the points that AutoAttack's samples add to a group's interval, below and above.

    The samples of a group's runs share their images, so more runs do not shrink this error. The
    group has the mean of its runs' margins.
    """
    margins = [run.headline["sample_margins"] if run.headline else (0, 0) for run in group.results]
    below, above = np.array(margins).mean(axis=0)
    return below, above


def _curves_on_shared_images(runs: Sequence[Results], rows: np.ndarray) -> list[EpsilonCurve]:
    """Returns each run's curve over ε, counted again on the images that all the curves have.

    The list is empty if a run has no curve, or if the curves share no image.

    Args:
        runs: the results, with their profiles.
        rows: [runs, shared images], as `shared_images.find` returns it.
    """
    radii_by_run = []
    survived_by_run = []  # Each is [radii, images].
    for run in runs:
        if not (run.epsilon_curve and run.profile):
            return []
        radii_by_run.append(run.epsilon_curve["epsilon"])
        survived_by_run.append(run.profile.robust)
    rows = shared_images.among_first(rows, [survived.shape[1] for survived in survived_by_run])
    if not rows.size:
        return []
    curves = []
    for radii, survived, run_rows in zip(radii_by_run, survived_by_run, rows, strict=True):
        curves.append(epsilon_curve(radii, survived[:, run_rows]))
    return curves


def interval(first: np.ndarray, second: np.ndarray, *, paired: bool) -> tuple[float, float]:
    """Returns the 95% interval of the accuracy of `second` less that of `first`, in points.

    Args:
        first: [runs, images]: whether each run got each image right, or its chance of that.
        second: the same for the other group, on the same images.
        paired: whether the two groups have the same seeds, row by row.
    """
    from scipy import stats  # It takes a second to import, which `predict` need not wait for.

    first = first.astype(float)
    second = second.astype(float)
    difference_by_image = second.mean(axis=0) - first.mean(axis=0)
    num_images = len(difference_by_image)
    image_variance = difference_by_image.var(ddof=1) / num_images if num_images > 1 else 1.0

    # Paired seeds vary together, so their differences are one source of noise. Else there are two.
    noise_sources = [second - first] if paired else [first, second]
    squared_seed_margin = 0.0
    for outcomes in noise_sources:
        num_runs = len(outcomes)
        if num_runs > 1 and num_images > 1:
            # Few seeds say little of their own spread, so Student's wider quantile is taken.
            quantile = stats.t.ppf(LEVEL, num_runs - 1)
            squared_seed_margin += quantile**2 * outcomes.mean(axis=1).var(ddof=1) / num_runs
            image_variance -= _interaction_variance(outcomes)  # The seeds' spread has counted it.

    # The variance is raised as if one more image had gone each way (Bonett and Price 2012), since
    # runs that agree on every image of a sample need not agree on all images.
    image_variance = max(image_variance, 0) + 2 / num_images**2
    half_width = np.sqrt(squared_seed_margin + stats.norm.ppf(LEVEL) ** 2 * image_variance)
    centre = difference_by_image.mean()
    low, high = 100 * np.clip([centre - half_width, centre + half_width], -1, 1)
    return float(low), float(high)


def _interaction_variance(outcomes: np.ndarray) -> float:
    """Returns the variance of the mean of `outcomes` that neither seeds nor images explain alone.

    Args:
        outcomes: [runs, images], with at least two of each.
    """
    num_runs, num_images = outcomes.shape
    image_means = outcomes.mean(axis=0)
    run_means = outcomes.mean(axis=1, keepdims=True)
    interaction = outcomes - image_means - run_means + outcomes.mean()
    return np.sum(interaction**2) / ((num_runs - 1) * (num_images - 1) * num_runs * num_images)
