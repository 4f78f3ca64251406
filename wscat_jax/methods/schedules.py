"""How the learning rate, the weight average and the losses' weights change over a run.

A run's length may be a traced value, so that one compiled step serves runs of every length.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

WARM_UP_FRACTION = 0.025  # The part of a run in which `one_cycle`'s learning rate rises.
WARM_UP_DIVISOR = 25  # That rate starts at its peak divided by this.
STEP_FRACTIONS = (0.5, 0.75)  # The parts of a run after which `step_decay`'s learning rate falls.
STEP_DIVISOR = 10  # That rate is divided by this each time.
RAMP_UP_FRACTION = 0.3  # The part of a run in which the mean teacher's consistency term rises.
RAMP_UP_DECAY = 0.99  # The decay of the mean teacher's weight average during that ramp-up.
FINAL_DECAY = 0.999  # The same decay after the ramp-up.
MAX_MEMORY_FRACTION = 0.05  # The longest part of a run that `fit_decay` lets an average remember.


class Schedule(NamedTuple):
    """The learning rate and the weight average's decay, as functions of the step, from step 0."""

    learning_rate: optax.Schedule
    average_decay: Callable[[Array], Array]


def one_cycle(peak: float, num_steps: ArrayLike) -> optax.Schedule:
    """Returns a learning rate that rises to `peak` and then falls to 0, each as half a cosine."""
    warm_up_steps = _warm_up_steps(num_steps)

    def learning_rate(step: ArrayLike) -> Array:
        rising = _cosine(peak / WARM_UP_DIVISOR, peak, step / warm_up_steps)
        fall_progress = (step - warm_up_steps) / jnp.maximum(1, num_steps - warm_up_steps)
        falling = _cosine(peak, 0, fall_progress)
        return jnp.where(step < warm_up_steps, rising, falling)

    return learning_rate


def cosine_decay(peak: float, num_steps: ArrayLike) -> optax.Schedule:
    """Returns a learning rate that falls from `peak` to 0 as half a cosine."""

    def learning_rate(step: ArrayLike) -> Array:
        return _cosine(peak, 0, jnp.divide(step, num_steps))

    return learning_rate


def step_decay(peak: float, num_steps: ArrayLike) -> optax.Schedule:
    """Returns a learning rate that starts at `peak`, and falls tenfold at 50% and 75% of the run.

    This is the schedule of Rice, Wong and Kolter (ICML 2020).
    """

    def learning_rate(step: ArrayLike) -> Array:
        rate = jnp.asarray(peak)
        for fraction in STEP_FRACTIONS:
            rate = jnp.where(jnp.less(step, fraction * num_steps), rate, rate / STEP_DIVISOR)
        return rate

    return learning_rate


# The learning rates by the names that `train.schedule` takes.
LEARNING_RATES = {"one_cycle": one_cycle, "cosine": cosine_decay, "step": step_decay}


def named(name: str, peak: float, max_decay: float, num_steps: ArrayLike) -> Schedule:
    """Returns the schedule that `train.schedule` and `train.ema_decay` describe.

    The weight average equals the weights during the first 2.5% of the run. Its decay then grows.

    Args:
        name: one of `LEARNING_RATES`.
        peak: the highest learning rate.
        max_decay: the limit of the average's decay. With 0, the average always equals the weights.
        num_steps: the length of the run.
    """
    warm_up_steps = _warm_up_steps(num_steps)

    def average_decay(step: Array) -> Array:
        since_warm_up = jnp.maximum(step - warm_up_steps, 0)
        return jnp.where(step < warm_up_steps, 0.0, growing_decay(max_decay, since_warm_up))

    return Schedule(LEARNING_RATES[name](peak, num_steps), average_decay)


def mean_teacher_cosine(peak: float, num_steps: ArrayLike) -> Schedule:
    """Returns the mean teacher's schedule, whose learning rate falls from `peak` to 0 as a cosine.

    Its weight average slows down once the consistency term has ramped up.
    """
    early_decay = fit_decay(RAMP_UP_DECAY, num_steps)
    late_decay = fit_decay(FINAL_DECAY, num_steps)

    def average_decay(step: Array) -> Array:
        return jnp.where(step / num_steps < RAMP_UP_FRACTION, early_decay, late_decay)

    return Schedule(cosine_decay(peak, num_steps), average_decay)


def _warm_up_steps(num_steps: ArrayLike) -> Array:
    """Returns the number of steps in the warm-up of a run of `num_steps`, which is at least 1."""
    return jnp.maximum(1, jnp.round(WARM_UP_FRACTION * num_steps))


def _cosine(start: float, end: float, progress: ArrayLike) -> Array:
    """Returns the value on half a cosine from `start`, at progress 0, to `end`, from 1 on."""
    return end + (start - end) * (1 + jnp.cos(jnp.pi * jnp.minimum(progress, 1))) / 2


def growing_decay(max_decay: float, step: Array) -> Array:
    """Returns a moving average's decay that grows with the `step`, up to `max_decay`.

    Below that limit, the average remembers about the last tenth of the steps so far.
    """
    return jnp.minimum(max_decay, (1 + step) / (10 + step))


def consistency_ramp(progress: Array) -> Array:
    """Returns the factor of the mean teacher's consistency term, which rises from near 0 to 1.

    The factor is exp(-5 (1 - t)²), where t rises from 0 to 1 over the ramp-up. `progress` runs from
    0 to 1 over the whole run.
    """
    return jnp.exp(-5 * (1 - jnp.minimum(progress / RAMP_UP_FRACTION, 1)) ** 2)


def linear_ramp(progress: Array, fraction: float) -> Array | float:
    """Returns a factor that rises from 0 to 1 over the first `fraction` of the run, and stays 1."""
    return jnp.minimum(progress / fraction, 1) if fraction else 1.0


def fit_decay(decay: float, num_steps: ArrayLike) -> Array:
    """Returns a moving average's `decay`, lowered so that it remembers at most 5% of the run.

    The paper's schedules are too long to be affected. In a short run the average would otherwise
    end up holding mostly the first steps.
    """
    return jnp.minimum(decay, 1 - 1 / jnp.maximum(1, MAX_MEMORY_FRACTION * num_steps))
