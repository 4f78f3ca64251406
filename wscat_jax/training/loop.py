"""The host's side of training: feed the step, log, validate, save and resume."""

import collections
import contextlib
import dataclasses
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from wscat_jax.models import Classifier
from wscat_jax.training import devices, inputs
from wscat_jax.training.checkpoints import Checkpoints
from wscat_jax.training.history import Epoch, HistoryLog, collapse_warnings
from wscat_jax.training.stage import Course, Stage
from wscat_jax.training.state import TrainState, init_state
from wscat_jax.training.step import compile_train_step, label_step
from wscat_jax.utils import hosts, progress
from wscat_jax.utils.errors import Interrupted, UserError

STEPS_AHEAD = 4  # How far the host runs ahead of the devices, which therefore never wait for it.
STEPS_PER_POLL = 32  # How often, within an epoch, the hosts agree on whether to save or to stop.

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Record:
    """What the host must remember to resume, besides the arrays."""

    step: int = 0
    seconds: float = 0.0
    best_epoch: int = 0
    history: list[Epoch] = dataclasses.field(default_factory=list)
    sums: dict[str, float] = dataclasses.field(default_factory=dict)  # Over the epoch so far.


class Trained(NamedTuple):
    classifier: Classifier  # The averaged network to keep.
    record: Record
    table: np.ndarray | None


def train(stage: Stage) -> Trained:
    """Trains the stage from its last checkpoint on."""
    with contextlib.ExitStack() as stack:
        caught = stack.enter_context(_caught_signals())
        checkpoints = Checkpoints(stage.storage.checkpoints)
        stack.callback(checkpoints.close)
        loop, history = _Loop(stage, checkpoints), None
        if hosts.is_leader():
            places = stage.storage.history, stage.storage.tensorboard
            history = HistoryLog(*places, stage.name, loop.record.history)
            stack.callback(history.close)
        while loop.run(history, caught):
            pass
    if number := _agreed_signal(caught):
        message = f"Saved the {stage.name} at step {loop.record.step}. Run again to resume."
        raise Interrupted(message, number)
    classifier = Classifier(stage.recipe.network, loop.best, stage.class_names)
    return Trained(classifier, loop.record, devices.to_host(loop.state.table))


def label(
    classifier: Classifier, images: np.ndarray, rows: np.ndarray, batch_size: int
) -> np.ndarray:
    """The class probabilities of `rows` of the `images`."""
    classifier = devices.replicate(classifier)
    batches = np.resize(rows, (math.ceil(len(rows) / batch_size), batch_size))
    results = [
        np.array(label_step(classifier, pixels)) for pixels, _ in inputs.streamed(images, batches)
    ]
    return np.concatenate(results)[: len(rows)]


class _Loop:
    def __init__(self, stage: Stage, checkpoints: Checkpoints) -> None:
        self._stage, self._checkpoints = stage, checkpoints
        self._clock = time.monotonic() - stage.seconds_spent
        self._pending: collections.deque[dict[str, jax.Array]] = collections.deque()
        init_key, key = jax.random.split(jax.random.key(stage.seed))
        state = init_state(stage.recipe, init_key, stage.table, stage.start)
        self.best, self.record = state.averaged_variables(), Record()
        if checkpoints.latest_step() is not None:
            arrays, record = checkpoints.restore(self._arrays(state))
            state = TrainState(**arrays["state"])
            self.best, self.record = arrays["best"], Record(**record)
            log.info("Resuming the %s at step %d.", stage.name, self.record.step)
        self.state, self._key, self._labels = devices.replicate((state, key, stage.labels))

    def run(self, history: HistoryLog | None, caught: list[int]) -> bool:
        """Trains to the end, or until a signal is `caught`, and then saves.

        Returns whether it has only paused, because the stage's length has changed.
        """
        stage, done, num_steps = self._stage, self.record.step, self._stage.num_steps
        train_step, length = (
            compile_train_step(stage.recipe),
            devices.replicate(np.int32(num_steps)),
        )
        batches = stage.batches(range(done, num_steps))
        with progress.bar(stage.name, num_steps, done, hidden=not hosts.is_leader()) as bar:
            for step, (images, rows) in enumerate(batches, done + 1):
                self.state, figures = train_step(
                    self.state, self._key, images, self._labels, rows, length
                )
                self._pending.append(figures)
                self._collect(leave=STEPS_AHEAD)
                bar.update()
                ends_epoch = step % stage.steps_per_epoch == 0 or step == num_steps
                if ends_epoch:
                    epoch = self._end_epoch()
                    if history:
                        history.extend([epoch])
                    if "val_natural" in epoch:
                        bar.set_postfix_str(_describe(epoch), refresh=False)
                polls = ends_epoch or step % STEPS_PER_POLL == 0
                may_stop = polls or jax.process_count() == 1
                if step == num_steps or (may_stop and _agreed_signal(caught)):
                    self._save()
                    break
                if stage.course and step == num_steps // 2 and self._changes_course(stage.course):
                    return True
                if polls and self._checkpoints.is_due(step):
                    self._save()
        return False

    def _changes_course(self, course: Course) -> bool:
        self._collect()
        self._tick()
        num_steps = course.steps(self.record.step, self.record.seconds)
        if num_steps == self._stage.num_steps:
            return False
        self._save()
        self._checkpoints.wait()  # No step before this one may be taken again under the new length.
        course.keep(num_steps)
        self._stage = self._stage._replace(num_steps=num_steps, course=None)
        return True

    def _arrays(self, state: TrainState) -> dict[str, Any]:
        parts = {name: part for name, part in state._asdict().items() if part is not None}
        return {"state": parts, "best": self.best}

    def _collect(self, leave: int = 0) -> None:
        """Reads the figures of all steps but the last `leave`."""
        record = self.record
        while len(self._pending) > leave:
            figures = jax.device_get(self._pending.popleft())
            record.step += 1
            self._check_finite("loss", figures["loss"])
            for name, value in figures.items():
                record.sums[name] = record.sums.get(name, 0.0) + float(value)

    def _check_finite(self, what: str, values: Any) -> None:
        if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(values)):
            return
        saved = self._checkpoints.latest_step()
        kept = "No checkpoint was due yet" if saved is None else f"That of step {saved} is kept"
        raise UserError(
            f"The {self._stage.name}'s {what} turned NaN or infinite at step {self.record.step}, "
            f"so no checkpoint is written. {kept}. Try a lower learning rate in a new --workdir."
        )

    def _tick(self) -> None:
        last, self._clock = self._clock, time.monotonic()
        self.record.seconds += self._clock - last

    def _end_epoch(self) -> Epoch:
        self._collect()
        stage, record = self._stage, self.record
        length = record.step - len(record.history) * stage.steps_per_epoch  # The last may be short.
        epoch: Epoch = {
            "stage": stage.name,
            "epoch": len(record.history) + 1,
            "step": record.step,
            **{name: total / length for name, total in record.sums.items()},
        }
        if epoch["epoch"] % stage.validate_every == 0 or record.step == stage.num_steps:
            self._judge(epoch)
        self._tick()
        epoch["seconds"] = record.seconds
        record.history.append(epoch)
        record.sums = {}
        return epoch

    def _judge(self, epoch: Epoch) -> None:
        """Adds the validation figures to `epoch`, and keeps its network if it is the best."""
        stage, history = self._stage, self.record.history
        candidates = self.state.candidates()
        figures = [stage.validate(stage.judged(one), stage.validation) for one in candidates]
        winner = max(range(len(figures)), key=lambda number: _score(figures[number]))
        epoch |= figures[winner] | ({"slow_average_won": float(winner)} if figures[1:] else {})
        # An undefended network has no robustness to choose by, so its last epoch is kept.
        score = _score(epoch, stage.later_margin)
        if all(score >= _score(rival) for rival in history if "val_cw" in rival):
            self.best, self.record.best_epoch = devices.to_host(candidates[winner]), epoch["epoch"]
        elif not collapse_warnings(history):
            for warning in collapse_warnings([*history, epoch]):
                log.warning("%s", warning)

    def _save(self) -> None:
        self._collect()
        self._tick()
        state = devices.to_host(self.state)
        self._check_finite("state", state)
        record = dataclasses.asdict(self.record)
        self._checkpoints.save(self.record.step, self._arrays(state), record)
        self._checkpoints.took(time.monotonic() - self._clock)


def _score(epoch: Epoch, bonus: float = 0.0) -> tuple[float, float]:
    return epoch.get("val_cw", 0.0) + bonus, epoch["val_natural"]


def _describe(epoch: Epoch) -> str:
    robust = f", CW {epoch['val_cw']:.1f}%" if "val_cw" in epoch else ""
    return f"loss {epoch['loss']:.3f}, validation {epoch['val_natural']:.1f}%{robust}"


def _agreed_signal(caught: list[int]) -> int:
    """The number of a signal that any host has caught, or 0."""
    return int(hosts.gather([max(caught, default=0)]).max())


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Collects SIGINT and SIGTERM, so that the loop can save before it stops."""
    caught: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, lambda number, frame: caught.append(number))
        for number in ((signal.SIGINT, signal.SIGTERM) if is_main else ())
    }
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
