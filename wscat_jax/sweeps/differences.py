"""The difference in accuracy between two groups of runs, with an interval over images and seeds.

An outcome is a mean, plus an effect of its seed, one of its image, and one of both. The variance of
the mean then follows from the spread of the runs' means and of the images' means, as in studies of
several readers and cases (Obuchowski and Rockette 1995).
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from wscat_jax.attacks.registry import bounded
from wscat_jax.data.hashes import image_ids
from wscat_jax.evaluation.scores import epsilon_curve, percent
from wscat_jax.report.text import titles
from wscat_jax.results import EpsilonCurve, Results
from wscat_jax.sweeps.groups import Comparison, Difference, Group
from wscat_jax.utils.errors import UserError

LEVEL = 0.975  # The quantile at the upper end of a 95% interval.


def compare(first: Group, second: Group) -> Comparison:
    """Compares the groups image by image, in every column that all their runs have."""
    runs, paired = [*first.results, *second.results], first.seeds == second.seeds
    ours, *others = (run.identity.threat for run in runs)
    for theirs in others:
        if ours.norm != theirs.norm or not math.isclose(ours.epsilon, theirs.epsilon, rel_tol=1e-5):
            raise UserError(
                f"{first.name} was attacked at epsilon {ours.describe()}, and {second.name} at "
                f"{theirs.describe()}. Run `evaluate --epsilon=E` on each run, and then add that "
                "flag here."
            )
    names = [name for name in runs[0].outcomes if all(name in run.outcomes for run in runs)]
    indices = {name: shared_images(runs, name) for name in titles(names)}
    if not all(rows.size for rows in indices.values()):
        raise UserError(f"{first.name} and {second.name} were not tested on the same images.")

    shapes = {run.image_set.shape for run in runs if run.image_set}
    is_alike = ours.norm == "linf" or len(set(map(math.prod, shapes))) == 1

    def difference(name: str, rows: np.ndarray) -> Difference:
        correct = np.array([run.outcomes[name][row] for run, row in zip(runs, rows, strict=True)])
        a, b = np.split(correct, [len(first.results)])
        accuracies = percent(a.ravel()), percent(b.ravel())
        ends = interval(a, b, paired=paired)
        return Difference(name, rows.shape[1], *accuracies, *ends, is_alike or name == "natural")

    # As in one run's table, a column is only ever shown beside others on the same images.
    fewest = min(indices.values(), key=np.size)
    found = [difference(name, rows) for name, rows in indices.items() if rows.size > fewest.size]
    found += [difference(name, fewest) for name in indices]
    if robust := _robust_difference(first, second):
        found.insert(0, robust._replace(is_comparable=is_alike))
    pair = first.results[0], second.results[0]
    rows = shared_images(pair, "natural")
    return Comparison(first, second, paired, found, rows, _curves(pair, rows))


def _robust_difference(first: Group, second: Group) -> Difference | None:
    """Of the headline figures. Upper bounds are compared only if they rest on the same attacks."""
    runs = [_with_robust(run) for run in (*first.results, *second.results)]
    if not all("robust" in run.outcomes for run in runs):
        return None
    is_bound = any(run.robust_kind == "upper bound" for run in runs)
    attacks = {
        frozenset(run.headline["attacks"] if run.headline else bounded(run.accuracy))
        for run in runs
    }
    if (is_bound and len(attacks) > 1) or not (rows := shared_images(runs, "robust")).size:
        return None
    chances = np.array([run.outcomes["robust"][row] for run, row in zip(runs, rows, strict=True)])
    a, b = np.split(chances, [len(first.results)])
    low, high = interval(a, b, paired=first.seeds == second.seeds)
    # Each run's sample for AutoAttack adds its own error. Those of a group's runs share images.
    margins = [run.headline["sample_margins"] if run.headline else (0, 0) for run in runs]
    of_a, of_b = (part.mean(axis=0) for part in np.split(np.array(margins), [len(a)]))
    centre = 100 * (b.mean() - a.mean())
    low = centre - math.hypot(centre - low, of_b[0], of_a[1])
    high = centre + math.hypot(high - centre, of_b[1], of_a[0])
    ends = float(max(low, -100)), float(min(high, 100))
    return Difference("robust", rows.shape[1], 100 * a.mean(), 100 * b.mean(), *ends)


def _with_robust(run: Results) -> Results:
    """Without each image's chance, it goes by the images that every attack took."""
    robust, columns = run.robust, [run.outcomes[name] for name in bounded(run.outcomes)]
    if robust is None and run.worst_case:
        robust = np.all([column[: run.worst_case.size] for column in columns], axis=0)
    return run if robust is None else dataclasses.replace(run, outcomes={"robust": robust})


def shared_images(runs: Sequence[Results], column: str) -> np.ndarray:
    """[runs, images]: where each run has the images that all have in `column`, labelled alike.

    Models that resize in their own ways see other pixels, but share the originals. They may also
    number the same classes otherwise.
    """
    sets = [run.image_set for run in runs if run.image_set]
    size = min(len(images.labels) for images in sets)
    versions = [[images.ids for images in sets]]
    if all(images.originals is not None for images in sets):
        versions.append([image_ids(images.originals) for images in sets])  # type: ignore[arg-type]
    elif len({images.shape for images in sets}) > 1 and all(
        np.array_equal(images.labels[:size], sets[0].labels[:size]) for images in sets
    ):  # Their pixels differ, but the same labels in the same random order are the same images.
        versions.append([np.arange(len(images.labels)) for images in sets])
    numbers = [images.labels.tolist() for images in sets]
    labelings = [numbers]
    if all(run.class_names for run in runs):
        pairs = zip(runs, numbers, strict=True)
        labelings.append([[run.class_names[label] for label in labels] for run, labels in pairs])
    sizes = [len(run.outcomes[column]) for run in runs]
    found = (_rows(ids, labels, sizes) for ids in versions for labels in labelings)
    return max(found, key=np.size)


def _rows(ids: Sequence[np.ndarray], labels: Sequence[list], sizes: Sequence[int]) -> np.ndarray:
    indices = [
        dict(zip(zip(images.tolist(), classes, strict=True), range(size), strict=False))
        for images, classes, size in zip(ids, labels, sizes, strict=True)
    ]
    common = [image for image in indices[0] if all(image in other for other in indices)]
    return np.array([[index[image] for image in common] for index in indices], int)


def _curves(pair: Sequence[Results], rows: np.ndarray) -> list[EpsilonCurve]:
    """Each run's curve over ε, on the images that both curves have."""
    curves = [
        (run.epsilon_curve, run.profile.robust) for run in pair if run.epsilon_curve and run.profile
    ]
    if len(curves) < len(pair):
        return []
    rows = rows[:, np.all([robust.shape[1] for _, robust in curves] > rows.T, axis=1)]
    return [
        epsilon_curve(curve["epsilon"], robust[:, shared])
        for (curve, robust), shared in zip(curves, rows, strict=True)
        if len(shared)
    ]


def interval(first: np.ndarray, second: np.ndarray, *, paired: bool) -> tuple[float, float]:
    """The 95% interval of the accuracy of `second` less that of `first`, in points.

    Args:
        first: whether each run got each image right, [runs, images].
        second: the same for the other group, on the same images.
        paired: whether the two have the same seeds, row by row.
    """
    from scipy import stats  # It takes a second to import, which `predict` need not wait for.

    first, second = first.astype(float), second.astype(float)
    by_image = second.mean(axis=0) - first.mean(axis=0)
    size = len(by_image)
    image_variance, seed_term = by_image.var(ddof=1) / size if size > 1 else 1.0, 0.0
    for part in [second - first] if paired else [first, second]:
        if (runs := len(part)) > 1 and size > 1:
            # Few seeds say little of their own spread, so it takes Student's wider quantile.
            seed_term += stats.t.ppf(LEVEL, runs - 1) ** 2 * part.mean(axis=1).var(ddof=1) / runs
            interaction = part - part.mean(axis=0) - part.mean(axis=1, keepdims=True) + part.mean()
            counted_twice = np.sum(interaction**2) / ((runs - 1) * (size - 1) * runs * size)
            image_variance -= counted_twice
    # As if one more image had gone each way (Bonett and Price 2012): runs that agree on every
    # image of a sample need not agree on all.
    image_variance = max(image_variance, 0) + 2 / size**2
    half_width = np.sqrt(seed_term + stats.norm.ppf(LEVEL) ** 2 * image_variance)
    low, high = 100 * np.clip(by_image.mean() + np.array([-half_width, half_width]), -1, 1)
    return float(low), float(high)
