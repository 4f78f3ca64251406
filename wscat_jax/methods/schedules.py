"""How the learning rate, the weight average and the losses' weights change over a run."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

WARM_UP_SHARE = 0.025
RAMP_UP_SHARE = 0.3
LONGEST_MEMORY_SHARE = 0.05


class Schedule(NamedTuple):
    """Functions of the step, which counts from 0."""

    learning_rate: optax.Schedule
    average_decay: Callable[[Array], Array]


def one_cycle(peak: float, num_steps: int) -> Schedule:
    """The student's: a warm-up from peak/25, in which the average follows, then a cosine to 0."""
    warm_up = max(1, round(WARM_UP_SHARE * num_steps))
    rising = optax.piecewise_interpolate_schedule("cosine", peak / 25, {warm_up: 25})
    falling = optax.cosine_decay_schedule(peak, max(1, num_steps - warm_up))

    def average_decay(step: Array) -> Array:
        past = jnp.maximum(step - warm_up, 0)
        return jnp.where(step < warm_up, 0.0, growing_decay(0.995, past))

    return Schedule(optax.join_schedules([rising, falling], [warm_up]), average_decay)


def mean_teacher_cosine(peak: float, num_steps: int) -> Schedule:
    """The mean teacher's: a cosine to 0, and an average that slows down after the ramp-up."""
    early, late = (fit_decay(decay, num_steps) for decay in (0.99, 0.999))
    return Schedule(
        learning_rate=optax.cosine_decay_schedule(peak, num_steps),
        average_decay=lambda step: jnp.where(step < RAMP_UP_SHARE * num_steps, early, late),
    )


def growing_decay(most: float, step: Array) -> Array:
    """An average with this decay remembers about the last tenth of the steps, up to a limit."""
    return jnp.minimum(most, (1 + step) / (10 + step))


def consistency_ramp(progress: Array) -> Array:
    """exp(-5 (1 - t)²), with t rising to 1 over the ramp-up. `progress` runs from 0 to 1."""
    return jnp.exp(-5 * (1 - jnp.minimum(progress / RAMP_UP_SHARE, 1)) ** 2)


def linear_ramp(progress: Array, share: float) -> Array | float:
    """Rises from 0 to 1 over the first `share` of the run."""
    return jnp.minimum(progress / share, 1) if share else 1.0


def fit_decay(decay: float, num_steps: int) -> float:
    """Lowers a moving average's decay until it remembers at most 5% of the run.

    The paper's schedules are too long to be affected. In a short run the average would otherwise
    end up holding mostly the first steps.
    """
    return min(decay, 1 - 1 / max(1, LONGEST_MEMORY_SHARE * num_steps))
