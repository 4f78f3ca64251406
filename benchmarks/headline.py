"""How often the headline's 95% interval holds the truth, and how often the gate passes wrongly.

    python benchmarks/headline.py

Each simulated image withstands AutoAttack with a known chance. Of the others, the short attack
misses a known share. For the gate, one image too many can be broken, which is its worst case.
"""

import argparse
import itertools

import numpy as np
from tabulate import tabulate

from wscat_jax.evaluation import gate, headline

SIZES = (100, 16), (713, 32), (10_000, 512)  # Of all the test images, and of AutoAttack's sample.
ACCURACIES = 0.1, 0.5, 0.9
MISSED = 0, 0.02, 0.1, 1 / 3
GATES = (400, 399), (400, 380), (400, 300), (400, 100), (5000, 4500)  # Survivors, and those needed.


def coverage(size: int, sample_size: int, accuracy: float, missed: float, trials: int) -> dict:
    rng, rows = np.random.default_rng(0), []
    for _ in range(trials):
        robust = rng.random(size) < accuracy
        short = robust | (rng.random(size) < missed)
        columns = {"apgd_short": short, "autoattack": robust[:sample_size]}
        scores = headline.estimate(np.ones(size, bool), columns, sample_size)["worst_case"]
        low, high = scores.interval["robust"]
        error = scores.accuracy["robust"] - 100 * accuracy
        rows.append((100 * (low <= 100 * accuracy <= high), high - low, error))
    return dict(zip(("covered %", "width", "bias"), np.mean(rows, axis=0), strict=True))


def wrong_passes(total: int, needed: int) -> float:
    """The exact chance, if the gate looks after every image."""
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
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    cases = [(*sizes, *rest) for sizes in SIZES for rest in itertools.product(ACCURACIES, MISSED)]
    names = "images", "sample", "accuracy", "missed"
    table = [dict(zip(names, case, strict=True)) | coverage(*case, trials) for case in cases]
    print(tabulate(table, "keys", "github", floatfmt=".3g"), end="\n\n")
    risks = [(*case, gate.num_to_pass(*case, 0, 0), wrong_passes(*case)) for case in GATES]
    print(tabulate(risks, ("survivors", "needed", "attacked at least", "wrong passes"), "github"))
