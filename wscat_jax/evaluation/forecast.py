"""Estimates how long an evaluation may take, and says so before the attacks begin."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from wscat_jax.attacks.registry import ATTACKS
from wscat_jax.evaluation.evaluator import Evaluator, measure_gradients

MIN_SECONDS = 60  # A shorter evaluation is not announced.
MAX_MINUTES = 90  # A longer time is given in hours.

log = logging.getLogger(__name__)


class _Job(NamedTuple):
    """One attack to run, on the first `size` images (or all, with None), at `scale` times ε."""

    attack: str
    size: int | None
    scale: float


def announce(
    evaluator: Evaluator,
    limits: Mapping[str, int | None],
    num_curve_images: int,
    scales: Sequence[float],
) -> None:
    """Logs how long the attacks that are not cached may take, if that is over a minute.

    The slow attacks drop an image as soon as it breaks. So the shortest time counts only the quick
    attacks, and the longest assumes that no image breaks.

    Args:
        evaluator: has the model, the images and the cache.
        limits: for each attack to run, the most images that it takes, or None for all.
        num_curve_images: how many images the report's curve and pictures take.
        scales: the multiples of ε at which PGD measures that curve.
    """
    num_pictures = len(evaluator.natural[:num_curve_images])
    quick_gradients = num_pictures * ATTACKS["pgd"].num_gradients  # Pictures are never cached.
    slow_gradients = 0.0
    for job in _jobs(limits, num_curve_images, scales):
        if evaluator.attack(job.attack).slow:
            slow_gradients += _gradients_left(evaluator, job)
        else:
            quick_gradients += _gradients_left(evaluator, job)
    if not quick_gradients + slow_gradients:
        return

    seconds_per_gradient = _seconds_per_gradient(evaluator)
    shortest = quick_gradients * seconds_per_gradient
    longest = (quick_gradients + slow_gradients) * seconds_per_gradient
    if longest > MIN_SECONDS:
        log.info(
            "The attacks at epsilon %s may take %s. To shorten that, use fewer test images. A "
            "stopped evaluation resumes from its cache.",
            evaluator.threat.describe(),
            describe_time(shortest, longest),
        )


def autoattack_seconds_per_image(evaluator: Evaluator) -> float:
    """Returns the time that AutoAttack spends on one image that it cannot break."""
    num_gradients = sum(ATTACKS[member].num_gradients for member in ATTACKS["autoattack"].members)
    return num_gradients * _seconds_per_gradient(evaluator)


def describe_time(shortest: float, longest: float) -> str:
    """Returns a phrase such as "between 2 min and 3.0 hours", for two times in seconds.

    If both round to the same time, the phrase is such as "about 2 min".
    """
    low, high = _format_duration(shortest), _format_duration(longest)
    if low == high:
        return f"about {high}"
    return f"between {low} and {high}, depending on how robust the model is"


def _jobs(
    limits: Mapping[str, int | None], num_curve_images: int, scales: Sequence[float]
) -> list[_Job]:
    """Returns a job for each requested attack, and one for each further radius of the curve."""
    jobs = [_Job(name, limit, scale=1) for name, limit in limits.items()]
    for scale in scales:
        is_counted_already = scale == 1 and "pgd" in limits
        if scale != 0 and not is_counted_already:
            jobs.append(_Job("pgd", num_curve_images, scale))
    return jobs


def _gradients_left(evaluator: Evaluator, job: _Job) -> float:
    """Returns the gradients that a job still has to compute, if it breaks no image."""
    is_attacked = evaluator.is_attacked[: job.size]
    num_gradients = 0.0
    for member, key in evaluator.column_keys(job.attack, job.scale).items():
        num_done = evaluator.cache.length(key.stored_name)
        num_gradients += is_attacked[num_done:].sum() * evaluator.attack(member).num_gradients
    return num_gradients


def _seconds_per_gradient(evaluator: Evaluator) -> float:
    """Times a full batch of gradients, and returns the seconds for one image over all hosts.

    The time includes no compilation, since `identify` has compiled this program already.
    """
    capacity = evaluator.batcher.capacity
    batch = evaluator.batch(slice(capacity))
    rows = np.arange(capacity) % len(batch.labels)  # A few images are repeated to fill the batch.
    inputs = batch.images[rows], batch.labels[rows]
    start = time.perf_counter()
    measure_gradients(evaluator.batcher)(inputs)
    return (time.perf_counter() - start) / capacity / jax.process_count()


def _format_duration(seconds: float) -> str:
    """Returns a time as text: in hours if it is long, or else in whole minutes from 1."""
    minutes = seconds / 60
    if minutes > MAX_MINUTES:
        return f"{minutes / 60:.1f} hours"
    return f"{max(minutes, 1):.0f} min"
