"""Shares `train.minutes` out as a number of steps for each stage."""

import bisect
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from wscat_jax.runtime import hosts
from wscat_jax.training.profiling import StepTiming
from wscat_jax.training.stage import Stage

# Training aims to use this fraction of the budget. The rest allows for a machine that slows down.
TARGET_FRACTION = 0.92
# Timing each stage's step takes this fraction of the budget, up to the limit below.
TIMING_FRACTION = 0.02
MAX_TIMING_SECONDS = 30
MAX_STEPS = 2**24
# Validation attacks only the images that are right. This is a guess of their fraction.
ATTACKED_FRACTION = 2 / 3
# Labelling needs only forward passes, so it costs this fraction of a teacher's epoch.
LABELING_COST = 1 / 6

log = logging.getLogger(__name__)


class TimedStage(NamedTuple):
    """A compiled stage, with the time that a step takes and the time that compiling has taken."""

    stage: Stage
    timing: StepTiming
    setup_seconds: float


def timing_seconds(minutes: float) -> float:
    """Returns for how many seconds each stage's step is timed, under a budget of `minutes`."""
    return min(TIMING_FRACTION * 60 * minutes, MAX_TIMING_SECONDS)


def fit(timed_stages: Sequence[TimedStage], minutes: float, seconds_spent: float) -> dict[str, int]:
    """Returns the number of steps of each stage, by its name, with which training ends in time.

    All stages are scaled by one factor, and each gets at least one step.

    Args:
        timed_stages: the stages, of which the student's is the last.
        minutes: the budget of the whole training.
        seconds_spent: what has been used of it, besides the stages' setup.
    """
    stages = [timed.stage for timed in timed_stages]

    def scaled_steps(student_steps: int) -> dict[str, int]:
        factor = student_steps / stages[-1].planned_steps
        return {stage.name: max(1, round(factor * stage.planned_steps)) for stage in stages}

    def total_seconds(student_steps: int) -> float:
        steps = scaled_steps(student_steps)
        each = [_stage_seconds(timed, steps[timed.stage.name]) for timed in timed_stages]
        return seconds_spent + sum(each)

    target_seconds = TARGET_FRACTION * 60 * minutes
    student_steps = bisect.bisect_right(range(1, MAX_STEPS), target_seconds, key=total_seconds)
    if not student_steps:
        log.warning(
            "train.minutes is too short: a single step of each stage needs %.1f minutes.",
            total_seconds(1) / 60,
        )
    student_steps = hosts.smallest(student_steps)
    steps = scaled_steps(student_steps)
    lengths = ", and ".join(f"the {name} has {count} steps" for name, count in steps.items())
    expected_minutes = math.ceil(total_seconds(student_steps) / 60)
    log.info("Expect about %d min of training: %s.", expected_minutes, lengths)
    return steps


def _stage_seconds(timed: TimedStage, num_steps: int) -> float:
    """Returns the time that a stage takes, with its validations and a teacher's labelling."""
    stage, timing = timed.stage, timed.timing
    labeling_steps = LABELING_COST * stage.steps_per_epoch if stage.name == "teacher" else 0
    training = timed.setup_seconds + (num_steps + labeling_steps) * timing.step
    num_validations = math.ceil(num_steps / (stage.validate_every * stage.steps_per_epoch))
    return training + num_validations * ATTACKED_FRACTION * timing.validation
