"""Shares `train.minutes` out as a number of steps for each stage."""

import bisect
import logging
import math
from collections.abc import Sequence

from wscat_jax.runtime import hosts
from wscat_jax.training.profiling import StepTiming
from wscat_jax.training.stage import Stage

TARGET_FRACTION = 0.92  # Of the budget. The rest is for a machine that slows down.
TIMING_FRACTION = 0.02  # Of the budget, for timing each stage.
MAX_TIMING_SECONDS = 30
MAX_STEPS = 2**24
ATTACKED_FRACTION = 2 / 3  # A guess: validation attacks only the images that are right.

log = logging.getLogger(__name__)


def timing_seconds(minutes: float) -> float:
    """For how long each stage's step is timed."""
    return min(TIMING_FRACTION * 60 * minutes, MAX_TIMING_SECONDS)


def fit(timed: Sequence[tuple[Stage, StepTiming]], minutes: float, spent: float) -> dict[str, int]:
    """Scales all stages by one factor, to end within `minutes`. `spent` seconds are gone."""

    def scaled(student_steps: int) -> dict[str, int]:
        factor = student_steps / timed[-1][0].num_steps
        return {stage.name: max(1, round(factor * stage.num_steps)) for stage, _ in timed}

    def seconds(student_steps: int) -> float:
        steps = scaled(student_steps)
        return spent + sum(_seconds(stage, timing, steps[stage.name]) for stage, timing in timed)

    fitting = bisect.bisect_right(range(1, MAX_STEPS), TARGET_FRACTION * 60 * minutes, key=seconds)
    if not fitting:
        log.warning("train.minutes is too short: one step a stage needs %.1f.", seconds(1) / 60)
    fitting = int(hosts.gather([fitting]).min())
    steps = ", and ".join(
        f"the {name} has {count} steps" for name, count in scaled(fitting).items()
    )
    log.info("Expect about %d min of training: %s.", math.ceil(seconds(fitting) / 60), steps)
    return scaled(fitting)


def _seconds(stage: Stage, timing: StepTiming, num_steps: int) -> float:
    """A stage's time, with its validations and, for a teacher, its labelling."""
    validations = math.ceil(num_steps / (stage.validate_every * stage.steps_per_epoch))
    labelling = stage.steps_per_epoch / 6 if stage.name == "teacher" else 0  # Forward passes only.
    training = stage.setup_seconds + (num_steps + labelling) * timing.step
    return training + validations * ATTACKED_FRACTION * timing.validation
