"""How the learning rate, the weight average and the losses' weights change over a run.

A run's length may be a traced value, so that one compiled step serves runs of every length.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

WARM_UP_FRACTION = 0.025
RAMP_UP_FRACTION = 0.3
MAX_MEMORY_FRACTION = 0.05


class Schedule(NamedTuple):
    """Functions of the step, which counts from 0."""

    learning_rate: optax.Schedule
    average_decay: Callable[[Array], Array]


def one_cycle(peak: float, num_steps: ArrayLike) -> Schedule:
    """The student's: a warm-up from peak/25, in which the average follows, then a cosine to 0."""
    warm_up = jnp.maximum(1, jnp.round(WARM_UP_FRACTION * num_steps))

    def learning_rate(step: ArrayLike) -> Array:
        rising = _cosine(peak / 25, peak, step / warm_up)
        falling = _cosine(peak, 0, (step - warm_up) / jnp.maximum(1, num_steps - warm_up))
        return jnp.where(step < warm_up, rising, falling)

    def average_decay(step: Array) -> Array:
        past = jnp.maximum(step - warm_up, 0)
        return jnp.where(step < warm_up, 0.0, growing_decay(0.995, past))

    return Schedule(learning_rate, average_decay)


def mean_teacher_cosine(peak: float, num_steps: ArrayLike) -> Schedule:
    """The mean teacher's: a cosine to 0, and an average that slows down after the ramp-up."""
    early, late = (fit_decay(decay, num_steps) for decay in (0.99, 0.999))
    return Schedule(
        learning_rate=lambda step: _cosine(peak, 0, jnp.divide(step, num_steps)),
        average_decay=lambda step: jnp.where(step / num_steps < RAMP_UP_FRACTION, early, late),
    )


def _cosine(start: float, end: float, progress: ArrayLike) -> Array:
    return end + (start - end) * (1 + jnp.cos(jnp.pi * jnp.minimum(progress, 1))) / 2


def growing_decay(max_decay: float, step: Array) -> Array:
    """An average with this decay remembers about the last tenth of the steps, up to a limit."""
    return jnp.minimum(max_decay, (1 + step) / (10 + step))


def consistency_ramp(progress: Array) -> Array:
    """exp(-5 (1 - t)²), with t rising to 1 over the ramp-up. `progress` runs from 0 to 1."""
    return jnp.exp(-5 * (1 - jnp.minimum(progress / RAMP_UP_FRACTION, 1)) ** 2)


def linear_ramp(progress: Array, fraction: float) -> Array | float:
    """Rises from 0 to 1 over the first `fraction` of the run."""
    return jnp.minimum(progress / fraction, 1) if fraction else 1.0


def fit_decay(decay: float, num_steps: ArrayLike) -> Array:
    """Lowers a moving average's decay until it remembers at most 5% of the run.

    The paper's schedules are too long to be affected. In a short run the average would otherwise
    end up holding mostly the first steps.
    """
    return jnp.minimum(decay, 1 - 1 / jnp.maximum(1, MAX_MEMORY_FRACTION * num_steps))
