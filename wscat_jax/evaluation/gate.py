"""Decides whether the accuracy under AutoAttack, on all the test images, reaches a threshold.

The images come in random order, and AutoAttack takes them until the answer is known. The gate fails
as soon as too many are broken. It passes early by a sequential test for sampling without
replacement (Waudby-Smith and Ramdas 2020). If too many could be broken, the likelihood ratio below
is a supermartingale, so it reaches 1 / `RISK` with a chance of at most `RISK`, over all its looks.
"""

import logging
import math

import numpy as np

from wscat_jax.evaluation import forecast, headline
from wscat_jax.evaluation.evaluator import Evaluator
from wscat_jax.results import Gate

RISK = 0.0009  # Of a wrong pass.
MIN_STEP = 8  # Survivors between two looks.

log = logging.getLogger(__name__)


def decide(evaluator: Evaluator, threshold: float, *, beats_baseline: bool) -> Gate:
    """Returns the decision. The `evaluator` has all the images, and `threshold` is in percent."""
    if not beats_baseline:
        reason = "the model is not clearly better than always answering the commonest class"
        return Gate(threshold=threshold, passed=False, reason=reason)
    natural, size = evaluator.natural, len(evaluator.natural)
    needed, is_announced = math.ceil(threshold * size / 100 - 1e-9), False
    if natural.sum() >= needed > 0:
        evaluator.robust("apgd_short")
    # AutoAttack's own members get ahead of it, and must not change which images count.
    quick = {k: v for k, v in evaluator.columns().items() if not k.startswith("autoattack")}
    rows = np.flatnonzero(headline.survivors(natural, quick))
    while (alive := headline.unbroken(natural, columns := evaluator.columns())).sum() >= needed:
        outcomes = alive[rows[rows < len(columns["autoattack"])]]
        num_seen, num_broken = len(outcomes), int(np.sum(~outcomes))
        if not (count := num_to_pass(len(rows), needed, num_seen, num_broken)):
            reason = (
                f"AutoAttack broke {num_broken} of the first {num_seen} of the {len(rows)} images "
                "that quicker attacks left"
            )
            return Gate(threshold=threshold, passed=True, reason=reason)
        if not is_announced:
            least, most = (forecast.autoattack(evaluator, n) for n in (count, len(rows) - num_seen))
            log.info(
                "The gate needs %s more if AutoAttack breaks nothing, and at most %s.", least, most
            )
            is_announced = True
        end = num_seen + max(min(count, evaluator.shared_capacity()), MIN_STEP)
        evaluator.robust("autoattack", int(rows[end]) if end < len(rows) else size)
    reason = f"at most {100 * alive.mean():.2f}% of the {size} test images withstand the attacks"
    return Gate(threshold=threshold, passed=False, reason=reason)


def num_to_pass(total: int, needed: int, num_seen: int, num_broken: int) -> int:
    """How many more images must survive in a row, to show that `needed` of the `total` would."""
    low, high = 0, max(needed - (num_seen - num_broken), 0)  # The latter is certain.
    while low < high:
        middle = (low + high) // 2
        if _log_ratio(total, total - needed + 1, num_seen + middle, num_broken) >= -math.log(RISK):
            high = middle
        else:
            low = middle + 1
    return low


def _log_ratio(total: int, too_many: int, num_seen: int, num_broken: int) -> float:
    """Of the likelihood that fewer than `too_many` can be broken, to that of exactly so many.

    The smaller counts weigh more, since the short attack seldom misses an image.
    """
    from scipy import special, stats  # They take a second to import.

    counts = np.arange(too_many + 1)
    likelihoods = stats.hypergeom.logpmf(num_broken, total, counts, num_seen)
    weights = 1 / (counts[:-1] + 1) ** 1.5
    return special.logsumexp(likelihoods[:-1], b=weights / weights.sum()) - likelihoods[-1]
