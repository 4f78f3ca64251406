"""How often the headline's 95% interval holds the truth, and how often the gate passes wrongly.

    python benchmarks/headline.py

Each simulated image survives the adaptive attack with a known chance, and AutoAttack breaks a known
share of those survivors. For the gate, one image too many can be broken, which is its worst case.
"""

import argparse
import itertools

import numpy as np
from tabulate import tabulate

from wscat_jax.evaluation import gate, headline

SIZES = (  # Of all the test images, and of AutoAttack's sample.
    (100, 4),
    (100, 16),
    (713, 8),
    (713, 32),
    (713, 512),
    (10_000, 4),
    (10_000, 32),
    (10_000, 512),
)
SURVIVING = 0.02, 0.05, 0.2, 0.5, 0.9  # The share of the images that the adaptive attack leaves.
MISSED = 0, 0.02, 0.1, 1 / 3, 0.5, 0.9  # The share of those that AutoAttack can break.
GATES = (400, 399), (400, 380), (400, 300), (400, 100), (5000, 4500)  # Survivors, and those needed.


def coverage(size: int, sample_size: int, surviving: float, missed: float, trials: int) -> dict:
    """Returns how often the interval holds the truth, and its mean width and bias in points."""
    rng = np.random.default_rng(0)
    truth = 100 * surviving * (1 - missed)
    rows = []
    for _ in range(trials):
        short = rng.random(size) < surviving
        robust = short[:sample_size] & (rng.random(sample_size) >= missed)
        columns = {"apgd_adaptive": short, "autoattack": robust}
        scores = headline.estimate(np.ones(size, bool), columns, sample_size)["worst_case"]
        low, high = scores.interval["robust"]
        rows.append((100 * (low <= truth <= high), high - low, scores.accuracy["robust"] - truth))
    return dict(zip(("covered %", "width", "bias"), np.mean(rows, axis=0), strict=True))


def wrong_passes(total: int, needed: int) -> float:
    """Returns the exact chance that the gate passes wrongly, if it looks after every image."""
    too_many, passed = total - needed + 1, 0.0
    waiting = np.zeros(total + 1)  # By the number of survivors so far.
    waiting[0] = 1
    for broken in range(too_many):
        limit, after = gate.num_to_pass(total, needed, broken, broken), np.zeros(total + 1)
        for survived in range(min(limit, total - too_many + 1)):
            chance = (too_many - broken) / (total - broken - survived)
            after[survived] = waiting[survived] * chance
            waiting[survived + 1] += waiting[survived] * (1 - chance)
        passed, waiting = passed + waiting[limit:].sum(), after
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    cases = [(*sizes, *rest) for sizes in SIZES for rest in itertools.product(SURVIVING, MISSED)]
    names = "images", "sample", "surviving", "missed"
    table = [dict(zip(names, case, strict=True)) | coverage(*case, trials) for case in cases]
    print(tabulate(table, "keys", "github", floatfmt=".3g"), end="\n\n")
    risks = [(*case, gate.num_to_pass(*case, 0, 0), wrong_passes(*case)) for case in GATES]
    print(tabulate(risks, ("survivors", "needed", "attacked at least", "wrong passes"), "github"))
