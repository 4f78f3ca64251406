"""How often the 95% interval of `wscat compare` holds the true difference, on simulated runs.

    python benchmarks/coverage.py

A run gets an image right if a sum of normal effects is above 0: the group's skill, the image's
ease, how the image suits the group, the seed's luck, the run's own luck, and noise. So the true
difference has a closed form.
"""

import argparse
from typing import NamedTuple

import numpy as np
from scipy import stats
from tabulate import tabulate

from wscat_jax.sweeps import differences

EASE, SUITING, SHARED_LUCK, NOISE = 1.0, 0.15, 0.1, 0.3  # Standard deviations.


class Case(NamedTuple):
    """One kind of simulated comparison between two groups of runs."""

    seeds: int
    images: int
    luck: float  # A run's own. 0.08 moves its accuracy by about 2.5 points.
    gain: float  # In skill, of the second group.
    paired: bool


CASES = [
    Case(seeds, images, luck, gain, paired)
    for seeds in (1, 2, 3, 10)
    for images, luck, gain, paired in (
        (64, 0.0, 0.0, True),
        (700, 0.0, 0.1, True),
        (700, 0.08, 0.1, True),
        (700, 0.08, 0.0, False),
        (700, 0.02, 0.0, True),
    )
    if seeds > 1 or not luck  # One run cannot show its luck, and `compare` says so.
]


def simulate(case: Case, trials: int) -> dict[str, float]:
    """Simulates the case, and returns how often the interval covers the truth, in percent.

    The result also has that coverage for an interval over the images alone, and the mean width.
    """
    rng, skills = np.random.default_rng(0), np.array([0.5, 0.5 + case.gain])
    spread = np.linalg.norm([EASE, SUITING, SHARED_LUCK, case.luck, NOISE])
    truth, rows = 100 * np.diff(stats.norm.cdf(skills / spread)).item(), []
    for _ in range(trials):
        effects = (
            rng.normal(0, EASE, case.images),
            rng.normal(0, SUITING, (2, 1, case.images)),
            rng.normal(0, SHARED_LUCK, (1 if case.paired else 2, case.seeds, 1)),
            rng.normal(0, case.luck, (2, case.seeds, 1)),
            rng.normal(0, NOISE, (2, case.seeds, case.images)),
        )
        first, second = sum(effects, skills[:, None, None]) > 0
        low, high = differences.interval(first, second, paired=case.paired)
        by_image = 100 * (second.mean(axis=0) - first.mean(axis=0))
        alone = abs(by_image.mean() - truth) <= 1.96 * by_image.std(ddof=1) / case.images**0.5
        rows.append((100 * (low <= truth <= high), 100 * alone, high - low))
    return dict(zip(("covered", "images_alone", "width"), np.mean(rows, axis=0), strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4000)
    trials = parser.parse_args().trials
    print(tabulate([case._asdict() | simulate(case, trials) for case in CASES], "keys", "github"))
