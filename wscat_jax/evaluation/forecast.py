"""Says how long an evaluation may take, before it begins."""

import logging
import time
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from wscat_jax.attacks.registry import ATTACKS
from wscat_jax.evaluation.evaluator import Evaluator, measure_gradients

MIN_SECONDS = 60  # A shorter evaluation is not announced.

log = logging.getLogger(__name__)


def announce(
    evaluator: Evaluator,
    sizes: Mapping[str, int | None],
    num_curve_images: int,
    scales: Sequence[float],
) -> None:
    """`sizes` limit the images of each attack."""
    jobs = [(name, size, 1.0) for name, size in sizes.items()]
    jobs += [("pgd", num_curve_images, x) for x in scales if x and (x != 1 or "pgd" not in sizes)]
    quick, slow = (
        sum(
            _gradients_left(evaluator, *job)
            for job in jobs
            if evaluator.attack(job[0]).slow == is_slow
        )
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


def autoattack(evaluator: Evaluator, num_survivors: int) -> str:
    """Its time for so many images that it cannot break."""
    work = sum(ATTACKS[member].num_gradients for member in ATTACKS["autoattack"].members)
    return _duration(num_survivors * work * _seconds_per_gradient(evaluator))


def _gradients_left(evaluator: Evaluator, name: str, size: int | None, scale: float) -> float:
    """If every image that is classified correctly survives."""
    correct, columns = evaluator.natural[:size], evaluator.column_names(name, scale).items()
    left = {member: correct[evaluator.cache.length(column) :].sum() for member, column in columns}
    return sum(count * evaluator.attack(member).num_gradients for member, count in left.items())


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
