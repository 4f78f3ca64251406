"""The difference in accuracy between two groups of runs, with an interval over images and seeds.

An outcome is a mean, plus an effect of its seed, one of its image, and one of both. The variance of
the mean then follows from the spread of the runs' means and of the images' means, as in studies of
several readers and cases (Obuchowski and Rockette 1995).
"""

import math
from collections.abc import Sequence

import numpy as np

from wscat_jax.evaluation.scores import percent
from wscat_jax.report.groups import Comparison, Difference, Group
from wscat_jax.report.text import titles
from wscat_jax.results import Results
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.keys import format_epsilon

LEVEL = 0.975  # The quantile at the upper end of a 95% interval.


def compare(first: Group, second: Group) -> Comparison:
    """Compares the groups image by image, in every column that all their runs have."""
    runs, paired = [*first.results, *second.results], first.seeds == second.seeds
    if not all(math.isclose(run.epsilon, runs[0].epsilon, rel_tol=1e-5) for run in runs):
        raise UserError(
            f"{first.name} was attacked at epsilon {format_epsilon(runs[0].epsilon)}, and "
            f"{second.name} at {format_epsilon(runs[-1].epsilon)}. Run `evaluate --epsilon=E` on "
            "each run, and then add that flag here."
        )
    names = [name for name in runs[0].outcomes if all(name in run.outcomes for run in runs)]
    indices = {name: shared_images(runs, name) for name in titles(names)}
    if not all(rows.size for rows in indices.values()):
        raise UserError(f"{first.name} and {second.name} were not tested on the same images.")

    def difference(name: str, rows: np.ndarray) -> Difference:
        correct = np.array([run.outcomes[name][row] for run, row in zip(runs, rows, strict=True)])
        a, b = np.split(correct, [len(first.results)])
        accuracies = percent(a.ravel()), percent(b.ravel())
        return Difference(name, rows.shape[1], *accuracies, *interval(a, b, paired=paired))

    # As in one run's table, a column is only ever shown beside others on the same images.
    fewest = min(indices.values(), key=np.size)
    found = [difference(name, rows) for name, rows in indices.items() if rows.size > fewest.size]
    return Comparison(first, second, paired, found + [difference(name, fewest) for name in indices])


def shared_images(runs: Sequence[Results], column: str) -> np.ndarray:
    """[runs, images]: where each run has the images that all have in `column`, labelled alike."""
    sets = [run.image_set for run in runs if run.image_set]
    size = min(len(images.labels) for images in sets)
    is_resized = len({images.shape for images in sets}) > 1
    if is_resized and all(np.array_equal(s.labels[:size], sets[0].labels[:size]) for s in sets):
        # Their pixels differ, but the same labels in the same random order are the same images.
        sets = [images._replace(ids=np.arange(len(images.labels))) for images in sets]
    indices = []
    for run, images in zip(runs, sets, strict=True):
        pairs = zip(images.ids.tolist(), images.labels.tolist(), strict=True)
        indices.append(dict(zip(pairs, range(len(run.outcomes[column])), strict=False)))
    common = [image for image in indices[0] if all(image in other for other in indices)]
    return np.array([[index[image] for image in common] for index in indices], int)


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
