"""The host's side of training: feed the step, log, validate, save and resume."""

import collections
import contextlib
import dataclasses
import logging
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from wscat_jax.models import Classifier
from wscat_jax.runtime import hosts
from wscat_jax.training import devices, initialization
from wscat_jax.training.checkpoints import Checkpoints
from wscat_jax.training.history import Epoch, HistoryLog, overfitting_warnings
from wscat_jax.training.stage import Duration, Stage, Targets
from wscat_jax.training.state import TrainState
from wscat_jax.training.step import compile_train_step
from wscat_jax.utils import progress
from wscat_jax.utils.errors import Interrupted, UserError

PREFETCH_STEPS = 4  # How far the host runs ahead of the devices, which therefore never wait for it.
STEPS_PER_POLL = 32  # How often, within an epoch, the hosts agree on whether to save or to stop.
# The fields of `TrainState` that change, as a checkpoint names them.
STORED_FIELDS = (
    "step",
    "params",
    "opt_state",
    "average",
    "batch_stats",
    "table",
    "slow_average",
    "method_state",
)

log = logging.getLogger(__name__)


@dataclasses.dataclass
class LoopState:
    """What the host must remember to resume, besides the arrays."""

    step: int = 0
    seconds: float = 0.0
    best_epoch: int = 0
    history: list[Epoch] = dataclasses.field(default_factory=list)
    sums: dict[str, float] = dataclasses.field(default_factory=dict)  # Over the epoch so far.


class Trained(NamedTuple):
    classifier: Classifier  # The averaged network to keep.
    loop_state: LoopState
    pseudo_label_probs: np.ndarray | None


def train(stage: Stage, targets: Targets, duration: Duration) -> Trained:
    """Trains the stage from its last checkpoint on, and returns its best network."""
    with contextlib.ExitStack() as stack:
        caught = stack.enter_context(_caught_signals())
        checkpoints = Checkpoints(stage.paths.checkpoints)
        stack.callback(checkpoints.close)
        loop, history = _Loop(stage, targets, duration, checkpoints), None
        if hosts.is_leader():
            history = HistoryLog(
                stage.paths.history, stage.paths.tensorboard, stage.name, loop.loop_state.history
            )
            stack.callback(history.close)
        loop.run(history, caught)
    number = _agreed_signal(caught)
    if number:
        message = f"Saved the {stage.name} at step {loop.loop_state.step}. Run again to resume."
        raise Interrupted(message, number)
    classifier = Classifier(stage.spec.network, loop.best, stage.class_names)
    return Trained(classifier, loop.loop_state, devices.to_host(loop.state.pseudo_label_probs))


class _Loop:
    def __init__(
        self, stage: Stage, targets: Targets, duration: Duration, checkpoints: Checkpoints
    ) -> None:
        self._validation, self._num_steps = targets.validation, duration.num_steps
        self._stage, self._checkpoints = stage, checkpoints
        self._clock = time.monotonic() - duration.setup_seconds
        self._pending: collections.deque[dict[str, jax.Array]] = collections.deque()
        init_key, key = jax.random.split(jax.random.key(stage.seed))
        state = initialization.initial_state(stage, targets, init_key)
        self.best, self.loop_state = state.ema_variables(), LoopState()
        if checkpoints.latest_step() is not None:
            arrays, loop_state = checkpoints.restore(self._arrays(state))
            state = TrainState._make([*map(arrays["state"].get, STORED_FIELDS), state[-1]])
            self.best, self.loop_state = arrays["best"], LoopState(**loop_state)
            log.info("Resuming the %s at step %d.", stage.name, self.loop_state.step)
        self.state, self._key, self._labels = devices.replicate(
            (state, key, stage.all_labels(targets))
        )

    def run(self, history: HistoryLog | None, caught: list[int]) -> None:
        """Trains to the end, or until a signal is `caught`, and then saves."""
        stage, done, num_steps = self._stage, self.loop_state.step, self._num_steps
        train_step, length = compile_train_step(stage.spec), devices.replicate(np.int32(num_steps))
        batches = stage.batches(range(done, num_steps))
        with progress.bar(stage.name, num_steps, done, hidden=not hosts.is_leader()) as bar:
            for step, (images, rows) in enumerate(batches, done + 1):
                self.state, metrics = train_step(
                    self.state, self._key, images, self._labels, rows, length
                )
                self._pending.append(metrics)
                self._collect(keep_pending=PREFETCH_STEPS)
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
                if polls and self._checkpoints.is_due(step):
                    self._save()

    def _arrays(self, state: TrainState) -> dict[str, Any]:
        named = zip(STORED_FIELDS, state[:-1], strict=True)
        return {
            "state": {name: part for name, part in named if part is not None},
            "best": self.best,
        }

    def _collect(self, keep_pending: int = 0) -> None:
        """Reads the metrics of all steps but the last `keep_pending`."""
        loop_state = self.loop_state
        while len(self._pending) > keep_pending:
            metrics = jax.device_get(self._pending.popleft())
            loop_state.step += 1
            self._check_finite("loss", metrics["loss"])
            for name, value in metrics.items():
                loop_state.sums[name] = loop_state.sums.get(name, 0.0) + float(value)

    def _check_finite(self, what: str, values: Any) -> None:
        if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(values)):
            return
        saved, step = self._checkpoints.latest_step(), self.loop_state.step
        kept = "No checkpoint was due yet" if saved is None else f"That of step {saved} is kept"
        raise UserError(
            f"The {self._stage.name}'s {what} turned NaN or infinite at step {step}, so no "
            f"checkpoint is written. {kept}. Try a lower learning rate in a new --workdir."
        )

    def _tick(self) -> None:
        last, self._clock = self._clock, time.monotonic()
        self.loop_state.seconds += self._clock - last

    def _end_epoch(self) -> Epoch:
        self._collect()
        stage, loop_state = self._stage, self.loop_state
        # The last epoch may be short.
        length = loop_state.step - len(loop_state.history) * stage.steps_per_epoch
        epoch: Epoch = {
            "stage": stage.name,
            "epoch": len(loop_state.history) + 1,
            "step": loop_state.step,
            **{name: total / length for name, total in loop_state.sums.items()},
        }
        if epoch["epoch"] % stage.validate_every == 0 or loop_state.step == self._num_steps:
            self._validate(epoch)
        self._tick()
        epoch["seconds"] = loop_state.seconds
        loop_state.history.append(epoch)
        loop_state.sums = {}
        return epoch

    def _validate(self, epoch: Epoch) -> None:
        """Adds the validation metrics to `epoch`, and keeps its network if it is the best."""
        stage, history = self._stage, self.loop_state.history
        ema_candidates = self.state.ema_candidates()
        metrics = [
            stage.validate(stage.classifier(candidate), self._validation)
            for candidate in ema_candidates
        ]
        winner = max(range(len(metrics)), key=lambda number: _score(metrics[number]))
        epoch |= metrics[winner] | ({"slow_average_won": float(winner)} if metrics[1:] else {})
        # An undefended network has no robustness to choose by, so its last epoch is kept.
        score = _score(epoch, stage.later_margin)
        if all(score >= _score(earlier) for earlier in history if "val_cw" in earlier):
            self.best = devices.to_host(ema_candidates[winner])
            self.loop_state.best_epoch = epoch["epoch"]
        elif not overfitting_warnings(history):
            for warning in overfitting_warnings([*history, epoch]):
                log.warning("%s", warning)

    def _save(self) -> None:
        self._collect()
        self._tick()
        state = devices.to_host(self.state)
        # A method's state may hold keys, and infinities such as the start of a running minimum.
        self._check_finite("state", state._replace(method_state=None))
        for array in jax.tree.leaves(state.method_state):
            if not devices.is_key(array):
                self._check_finite("state", array[~np.isinf(array)])
        loop_state = dataclasses.asdict(self.loop_state)
        self._checkpoints.save(self.loop_state.step, self._arrays(state), loop_state)
        self._checkpoints.set_interval(time.monotonic() - self._clock)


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
