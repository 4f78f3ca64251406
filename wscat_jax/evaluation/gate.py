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

RISK = 0.0009  # The largest chance that the gate passes a model which should fail.
MIN_STEP = 8  # AutoAttack takes at least this many images between two looks of the test.
ROUNDING = 1e-9  # Keeps a float's error from raising the number of images that must be robust.

log = logging.getLogger(__name__)


def decide(evaluator: Evaluator, threshold: float) -> Gate:
    """Attacks images until it is known whether the robust accuracy reaches the threshold.

    Args:
        evaluator: has all the test images, in random order.
        threshold: the robust accuracy that passes, in percent.
    """
    natural = evaluator.natural
    num_images = len(natural)
    num_needed = math.ceil(threshold * num_images / 100 - ROUNDING)
    if natural.sum() >= num_needed > 0:
        evaluator.robust("apgd_adaptive")  # It spares AutoAttack most images that can be broken.
    candidates = _left_by_quicker_attacks(evaluator)

    is_announced = False
    while True:
        alive = headline.unbroken(natural, evaluator.columns().values())
        if alive.sum() < num_needed:
            reason = (
                f"at most {100 * alive.mean():.2f}% of the {num_images} test images withstand the "
                "attacks"
            )
            return Gate(threshold=threshold, passed=False, reason=reason)

        seen = candidates[candidates < evaluator.num_finished("autoattack")]
        num_broken = int(np.sum(~alive[seen]))
        num_missing = num_to_pass(len(candidates), num_needed, len(seen), num_broken)
        if not num_missing:
            reason = (
                f"AutoAttack broke {num_broken} of the first {len(seen)} of the {len(candidates)} "
                "images that quicker attacks left"
            )
            return Gate(threshold=threshold, passed=True, reason=reason)

        if not is_announced:
            _announce(evaluator, num_missing, num_unseen=len(candidates) - len(seen))
            is_announced = True
        step = max(min(num_missing, evaluator.shared_capacity()), MIN_STEP)
        end = len(seen) + step
        evaluator.robust(
            "autoattack", int(candidates[end]) if end < len(candidates) else num_images
        )


def _left_by_quicker_attacks(evaluator: Evaluator) -> np.ndarray:
    """Returns the places of the images that survived every other attack that ran on all images.

    AutoAttack's members are left out. The first of them gets ahead of the whole ensemble, and must
    not change which images the test counts.
    """
    columns = evaluator.columns()
    quicker = [column for key, column in columns.items() if key.attack != "autoattack"]
    return np.flatnonzero(headline.survivors(evaluator.natural, quicker))


def _announce(evaluator: Evaluator, num_missing: int, num_unseen: int) -> None:
    """Logs the time for the fewest images that would pass the gate, and for all that are left."""
    seconds = forecast.autoattack_seconds_per_image(evaluator)
    time = forecast.describe_time(num_missing * seconds, num_unseen * seconds)
    log.info("To decide the gate, AutoAttack needs more images, which may take %s.", time)


def num_to_pass(total: int, needed: int, num_seen: int, num_broken: int) -> int:
    """Returns how many further images must survive AutoAttack in a row for the gate to pass.

    Args:
        total: how many images AutoAttack could take.
        needed: how many of them must be robust.
        num_seen: how many it has taken so far.
        num_broken: how many of those it has broken.
    """
    too_many_broken = total - needed + 1
    # A binary search. At its upper end, enough images have survived for certain.
    low = 0
    high = max(needed - (num_seen - num_broken), 0)
    while low < high:
        middle = (low + high) // 2
        log_ratio = _log_likelihood_ratio(total, too_many_broken, num_seen + middle, num_broken)
        if log_ratio >= -math.log(RISK):
            high = middle
        else:
            low = middle + 1
    return low


def _log_likelihood_ratio(total: int, too_many: int, num_seen: int, num_broken: int) -> float:
    """Returns the log of the evidence that fewer than `too_many` of `total` images can be broken.

    The evidence is a ratio of likelihoods of breaking `num_broken` of `num_seen` images. It sets a
    weighted mean over all smaller counts of breakable images against exactly `too_many`. Smaller
    counts weigh more, since the quicker attacks seldom miss an image.
    """
    from scipy import special, stats  # They take a second to import.

    counts = np.arange(too_many + 1)
    log_likelihoods = stats.hypergeom.logpmf(num_broken, total, counts, num_seen)
    weights = 1 / (counts[:-1] + 1) ** 1.5
    log_mean = special.logsumexp(log_likelihoods[:-1], b=weights / weights.sum())
    return log_mean - log_likelihoods[-1]
