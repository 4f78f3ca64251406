"""How long the stages will take and, under `train.minutes`, how many steps each gets."""

import bisect
import logging
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from wscat_jax.experiment.workdir import Workdir
from wscat_jax.training import history
from wscat_jax.training.rehearsal import Pace, rehearse
from wscat_jax.training.stage import Stage
from wscat_jax.utils import files, hosts

AIM = 0.92  # Of the budget. The rest is for a machine that slows down.
ON_COURSE = 0.025  # Of the budget. A smaller miss is not worth a jump in the learning rate.
TIMED_SHARE = 0.02  # Of the budget, for timing each stage.
MOST_TIMED_SECONDS = 30
MOST_STEPS = 2**24
ATTACKED_SHARE = 2 / 3  # A guess: validation attacks only the images that are right.

log = logging.getLogger(__name__)


class Paced(NamedTuple):
    stage: Stage
    pace: Pace

    @property
    def num_steps(self) -> int:
        return self.stage.num_steps

    def seconds(self, num_steps: int) -> float:
        """With the validations on the way and at the end and, for a teacher, its labelling."""
        stage, pace = self
        validations = math.ceil(num_steps / (stage.validate_every * stage.steps_per_epoch))
        labelling = stage.steps_per_epoch / 6 if stage.name == "teacher" else 0  # Forward only.
        return (num_steps + labelling) * pace.step + validations * ATTACKED_SHARE * pace.validation

    def with_steps(self, num_steps: int) -> "Paced":
        return self._replace(stage=self.stage._replace(num_steps=num_steps))


class Course(NamedTuple):
    """Sizes the student's second half by the pace of its first, if the timing has proved wrong."""

    student: Paced
    minutes: float
    spent: float  # The teacher's seconds.
    workdir: Workdir

    def steps(self, done: int, seconds: float) -> int:
        stage, planned, budget = self.student.stage, self.student.num_steps, 60 * self.minutes
        per_step = max(seconds - stage.seconds_spent, seconds / 2) / done
        left = AIM * budget - self.spent - seconds
        if abs(left - (planned - done) * per_step) > ON_COURSE * budget:
            # The schedule jumps to its place in the new length, so that stays near the old one.
            wanted = done + left / per_step
            planned = round(min(max(wanted, 0.75 * planned, done + 1), 1.5 * planned))
        return int(hosts.gather([planned]).min())

    def keep(self, num_steps: int) -> None:
        log.info("The pace has changed, so the student takes %d steps in all.", num_steps)
        _store(stored_steps(self.workdir) | {"student": num_steps}, self.workdir)


def stored_steps(workdir: Workdir) -> dict[str, int]:
    """Of each stage, once a time budget has been shared out."""
    return files.read_json(workdir.steps)["steps"] if workdir.steps.exists() else {}


def time_stages(stages: Sequence[Stage], minutes: float) -> list[Paced]:
    """`minutes` are those that are still to be shared out. The more, the longer the timing."""
    timed = []
    for stage in stages:
        log.info("Compiling and timing the %s's step.", stage.name)
        start = time.monotonic()
        pace = rehearse(stage, min(TIMED_SHARE * 60 * minutes, MOST_TIMED_SECONDS))
        timed.append(Paced(stage._replace(seconds_spent=time.monotonic() - start), pace))
    return timed


def fit(timed: Sequence[Paced], minutes: float, spent: float, workdir: Workdir) -> list[Paced]:
    """Scales all stages by one factor, to end within `minutes`, of which seconds are `spent`."""
    fixed = spent + sum(one.stage.seconds_spent for one in timed)

    def scaled(students_steps: int) -> list[Paced]:
        factor = students_steps / timed[-1].num_steps
        return [one.with_steps(max(1, round(factor * one.num_steps))) for one in timed]

    def seconds(students_steps: int) -> float:
        return fixed + sum(one.seconds(one.num_steps) for one in scaled(students_steps))

    most = bisect.bisect_right(range(1, MOST_STEPS), AIM * 60 * minutes, key=seconds)
    if not most:
        log.warning("train.minutes is too short: one step a stage needs %.1f.", seconds(1) / 60)
    sized = scaled(int(hosts.gather([most]).min()))
    _store({one.stage.name: one.num_steps for one in sized}, workdir)
    return sized


def _store(steps: dict[str, int], workdir: Workdir) -> None:
    if hosts.is_leader():
        files.write_json(workdir.steps, {"steps": steps})


def forecast(timed: Sequence[Paced], workdir: Workdir) -> str:
    done = {epoch["stage"]: epoch["step"] for epoch in history.read(workdir.history)}
    left = sum(one.seconds(one.num_steps - done.get(one.stage.name, 0)) for one in timed)
    parts = (
        f"the {one.stage.name} has {one.num_steps} steps of {1000 * one.pace.step:.0f} ms"
        for one in timed
    )
    minutes = math.ceil(left / 60)
    duration = f"{minutes} min" if minutes < 120 else f"{minutes / 60:.1f} hours"
    return f"Expect about {duration} of training, and then the attacks: {', and '.join(parts)}."
