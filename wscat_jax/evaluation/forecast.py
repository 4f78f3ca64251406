"""Says how long an evaluation may take, before it begins."""

import logging
import time
from collections.abc import Sequence

import jax
import numpy as np

from wscat_jax.attacks.registry import ATTACKS
from wscat_jax.evaluation.evaluator import Evaluator, column_names, measure_gradients

MIN_SECONDS = 60  # A shorter evaluation is not announced.

log = logging.getLogger(__name__)


def announce(
    evaluator: Evaluator,
    names: Sequence[str],
    num_slow_images: int | None,
    num_curve_images: int,
    scales: Sequence[float],
) -> None:
    jobs = [(name, num_slow_images if ATTACKS[name].slow else None, 1.0) for name in names]
    jobs += [("pgd", num_curve_images, x) for x in scales if x and ("pgd", None, x) not in jobs]
    quick, slow = (
        sum(_gradients_left(evaluator, *job) for job in jobs if ATTACKS[job[0]].slow == is_slow)
        for is_slow in (False, True)
    )
    quick += len(evaluator.natural[:num_curve_images]) * ATTACKS["pgd"].num_gradients  # Pictures.
    seconds = _seconds_per_gradient(evaluator) if quick + slow else 0
    if (quick + slow) * seconds > MIN_SECONDS:
        shortest, longest = (_duration(count * seconds) for count in (quick, quick + slow))
        span = f"from {shortest}, if the model is easily fooled, to {longest}, if it never is"
        log.info(
            "The attacks at epsilon %s may take %s. Fewer test images shorten that, and a stopped "
            "evaluation resumes.",
            evaluator.threat.describe(),
            span if slow else f"about {longest}",
        )


def _gradients_left(evaluator: Evaluator, name: str, size: int | None, scale: float) -> float:
    """If every image that is classified correctly survives."""
    correct, columns = evaluator.natural[:size], column_names(name, scale).items()
    left = {member: correct[evaluator.cache.length(column) :].sum() for member, column in columns}
    return sum(count * ATTACKS[member].num_gradients for member, count in left.items())


def _seconds_per_gradient(evaluator: Evaluator) -> float:
    """Of one image. The identity has compiled this program already."""
    batcher, count = evaluator.batcher, evaluator.batcher.capacity
    batch = evaluator.batch(slice(count))
    rows = np.arange(count) % len(batch.labels)
    inputs = batch.images[rows], batch.labels[rows]
    start = time.perf_counter()
    measure_gradients(batcher)(inputs)
    return (time.perf_counter() - start) / count / jax.process_count()


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{max(seconds / 60, 1):.0f} min"
