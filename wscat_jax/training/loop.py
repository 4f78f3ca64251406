"""The training loop on the host, which feeds the step, logs, validates, saves and resumes."""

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
from wscat_jax.models.network import Variables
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
# The name in a checkpoint of each field of `TrainState`. `teacher_features` and `is_labeled` never
# change, and are not stored.
STORED_NAMES = {
    "step": "step",
    "params": "params",
    "opt_state": "opt_state",
    "ema_params": "average",
    "batch_stats": "batch_stats",
    "pseudo_label_probs": "table",
    "slow_ema_params": "slow_average",
    "method_state": "method_state",
}

log = logging.getLogger(__name__)


@dataclasses.dataclass
class LoopState:
    """Everything besides the arrays that the loop needs to resume. Checkpoints store it as JSON.

    Attributes:
        step: the number of steps whose metrics have been read.
        seconds: the training time so far, over all commands.
        best_epoch: the epoch whose network is kept, counting from 1. It is 0 before any validation.
        history: the records of the finished epochs.
        sums: the sum of each metric over the steps of the current epoch.
    """

    step: int = 0
    seconds: float = 0.0
    best_epoch: int = 0
    history: list[Epoch] = dataclasses.field(default_factory=list)
    sums: dict[str, float] = dataclasses.field(default_factory=dict)


class Trained(NamedTuple):
    """The result of a stage's training.

    Attributes:
        classifier: the network with the averaged weights of its best epoch.
        last_classifier: the network with the averaged weights of its last epoch.
        loop_state: the history and the training time.
        pseudo_label_probs: [N, K], the pseudo-labels after the last step, if they were kept as
            probabilities.
    """

    classifier: Classifier
    last_classifier: Classifier
    loop_state: LoopState
    pseudo_label_probs: np.ndarray | None


def train(stage: Stage, targets: Targets, duration: Duration) -> Trained:
    """Trains the stage from its last checkpoint on, and returns its best and last networks.

    Raises:
        Interrupted: after saving a checkpoint, if any host has received SIGINT or SIGTERM.
        UserError: if the loss or the state stops being finite.
    """
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(_caught_signals())
        checkpoints = Checkpoints(stage.paths.checkpoints)
        stack.callback(checkpoints.close)
        loop = _Loop(stage, targets, duration, checkpoints)
        history_log = None
        if hosts.is_leader():
            history_log = HistoryLog(
                stage.paths.history, stage.paths.tensorboard, stage.name, loop.loop_state.history
            )
            stack.callback(history_log.close)
        loop.run(history_log, signals)

    signal_number = _agreed_signal(signals)
    if signal_number:
        message = f"Saved the {stage.name} at step {loop.loop_state.step}. Run again to resume."
        raise Interrupted(message, signal_number)
    return Trained(
        classifier=Classifier(stage.spec.network, loop.best_variables, stage.class_names),
        last_classifier=Classifier(stage.spec.network, loop.last_variables(), stage.class_names),
        loop_state=loop.loop_state,
        pseudo_label_probs=devices.to_host(loop.state.pseudo_label_probs),
    )


class _Loop:
    """One stage's training in progress. Every host runs the same loop.

    Attributes:
        state: the arrays of the training, on the devices.
        loop_state: the step count, the time and the history.
        best_variables: the averaged network of the best epoch so far, on the host.
    """

    def __init__(
        self, stage: Stage, targets: Targets, duration: Duration, checkpoints: Checkpoints
    ) -> None:
        """Puts the newest checkpoint's state on the devices or, without one, the initial state."""
        self._stage = stage
        self._validation = targets.validation
        self._num_steps = duration.num_steps
        self._checkpoints = checkpoints
        self._counted_until = time.monotonic() - duration.setup_seconds
        # The metrics of the steps that have been started, and whose results have not been read.
        self._pending: collections.deque[dict[str, jax.Array]] = collections.deque()

        init_key, train_key = jax.random.split(jax.random.key(stage.seed))
        if checkpoints.latest_step() is None:
            state = initialization.initial_state(stage, targets, init_key)
            self.best_variables = state.ema_variables()
            self.loop_state = LoopState()
        else:
            state = initialization.unfitted_state(stage, targets, init_key)
            arrays, record = checkpoints.restore(_checkpoint_arrays(state, state.ema_variables()))
            state = _with_stored_fields(state, arrays["state"])
            self.best_variables = arrays["best"]
            self.loop_state = LoopState(**record)
            log.info("Resuming the %s at step %d.", stage.name, self.loop_state.step)
        self.state, self._key, self._labels = devices.replicate(
            (state, train_key, stage.all_labels(targets))
        )

    def run(self, history_log: HistoryLog | None, signals: list[int]) -> None:
        """Trains until the last step or until a signal arrives, and then saves a checkpoint.

        Args:
            history_log: gets each finished epoch. It is None on every host but the leader.
            signals: the list to which `_caught_signals` adds the signals that this host receives.
        """
        stage = self._stage
        steps_done = self.loop_state.step
        train_step = compile_train_step(stage.spec)
        num_steps = devices.replicate(np.int32(self._num_steps))
        batches = stage.batches(range(steps_done, self._num_steps))
        hidden = not hosts.is_leader()
        with progress.bar(stage.name, self._num_steps, steps_done, hidden=hidden) as bar:
            for step, (images, rows) in enumerate(batches, steps_done + 1):
                self.state, metrics = train_step(
                    self.state, self._key, images, self._labels, rows, num_steps
                )
                self._pending.append(metrics)
                self._collect(keep_pending=PREFETCH_STEPS)
                bar.update()

                is_last_step = step == self._num_steps
                ends_epoch = is_last_step or step % stage.steps_per_epoch == 0
                if ends_epoch:
                    epoch = self._end_epoch()
                    if history_log:
                        history_log.extend([epoch])
                    if "val_natural" in epoch:
                        bar.set_postfix_str(_describe(epoch), refresh=False)

                # Hosts must stop and save at the same step, and agreeing on that takes time.
                is_poll_step = ends_epoch or step % STEPS_PER_POLL == 0
                may_stop = is_poll_step or jax.process_count() == 1
                if is_last_step or (may_stop and _agreed_signal(signals)):
                    self._save()
                    break
                if is_poll_step and self._checkpoints.is_due(step):
                    self._save()

    def last_variables(self) -> Variables:
        """Returns the weight average that the last epoch was validated with, once `run` is done."""
        winner = int(self.loop_state.history[-1].get("slow_average_won", 0))
        return devices.to_host(self.state.ema_candidates()[winner])

    def _collect(self, keep_pending: int = 0) -> None:
        """Waits for all started steps but the last `keep_pending`, and adds up their metrics.

        It advances `loop_state.step`, and refuses a loss that is not finite.
        """
        loop_state = self.loop_state
        while len(self._pending) > keep_pending:
            metrics = jax.device_get(self._pending.popleft())
            loop_state.step += 1
            self._check_finite("loss", metrics["loss"])
            for name, value in metrics.items():
                loop_state.sums[name] = loop_state.sums.get(name, 0.0) + float(value)

    def _check_finite(self, name: str, values: Any) -> None:
        """Raises a `UserError` that gives the `name` if any of the `values` is NaN or infinite."""
        if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(values)):
            return
        saved_step = self._checkpoints.latest_step()
        if saved_step is None:
            kept = "No earlier checkpoint exists"
        else:
            kept = f"The checkpoint of step {saved_step} is kept"
        raise UserError(
            f"The {self._stage.name}'s {name} turned NaN or infinite at step "
            f"{self.loop_state.step}, so no checkpoint is written. {kept}. Try a lower learning "
            "rate in a new --workdir."
        )

    def _count_time(self) -> None:
        """Adds the time since the last call to the stage's training time."""
        now = time.monotonic()
        self.loop_state.seconds += now - self._counted_until
        self._counted_until = now

    def _end_epoch(self) -> Epoch:
        """Finishes the epoch, validates if that is due, and returns the epoch's record.

        The record is added to the history too.
        """
        self._collect()
        stage = self._stage
        loop_state = self.loop_state
        epoch_number = len(loop_state.history) + 1
        epoch: Epoch = {"stage": stage.name, "epoch": epoch_number, "step": loop_state.step}
        # The last epoch may be short.
        steps_in_epoch = loop_state.step - (epoch_number - 1) * stage.steps_per_epoch
        for name, total in loop_state.sums.items():
            epoch[name] = total / steps_in_epoch

        if epoch_number % stage.validate_every == 0 or loop_state.step == self._num_steps:
            self._validate(epoch)
        self._count_time()
        epoch["seconds"] = loop_state.seconds
        loop_state.history.append(epoch)
        loop_state.sums = {}
        return epoch

    def _validate(self, epoch: Epoch) -> None:
        """Adds the validation metrics to `epoch`, and keeps its network if it is the best so far.

        If there are two weight averages, the better one counts.
        """
        stage = self._stage
        candidates = self.state.ema_candidates()
        metrics = [
            stage.validate(stage.classifier(variables), self._validation)
            for variables in candidates
        ]
        scores = [_score(candidate_metrics) for candidate_metrics in metrics]
        winner = scores.index(max(scores))
        epoch.update(metrics[winner])
        if len(candidates) > 1:
            epoch["slow_average_won"] = float(winner)

        # An undefended network has no "val_cw" to choose by, so its last epoch is kept.
        history = self.loop_state.history
        earlier_scores = [_score(earlier) for earlier in history if "val_cw" in earlier]
        score = _score(epoch, cw_bonus=stage.later_margin)
        if all(score >= earlier_score for earlier_score in earlier_scores):
            self.best_variables = devices.to_host(candidates[winner])
            self.loop_state.best_epoch = epoch["epoch"]
        elif not overfitting_warnings(history):  # The warning is given only once.
            for warning in overfitting_warnings([*history, epoch]):
                log.warning("%s", warning)

    def _save(self) -> None:
        """Waits for all started steps and writes a checkpoint. It refuses a diverged state."""
        self._collect()
        self._count_time()
        state = devices.to_host(self.state)
        self._check_finite("state", state._replace(method_state=None))
        # A method's state may hold keys, and infinities such as the start of a running minimum.
        for array in jax.tree.leaves(state.method_state):
            if not devices.is_key(array):
                self._check_finite("state", array[~np.isinf(array)])

        arrays = _checkpoint_arrays(state, self.best_variables)
        self._checkpoints.save(self.loop_state.step, arrays, dataclasses.asdict(self.loop_state))
        saving_seconds = time.monotonic() - self._counted_until
        self._checkpoints.set_interval(saving_seconds)


def _checkpoint_arrays(state: TrainState, best_variables: Variables) -> dict[str, Any]:
    """Returns the arrays of a checkpoint, under their stored names. Fields of None are left out."""
    stored_state = {}
    for field, stored_name in STORED_NAMES.items():
        value = getattr(state, field)
        if value is not None:
            stored_state[stored_name] = value
    return {"state": stored_state, "best": best_variables}


def _with_stored_fields(state: TrainState, stored_state: dict[str, Any]) -> TrainState:
    """Returns the `state` with a checkpoint's values in the fields of `STORED_NAMES`."""
    fields: dict[str, Any] = {field: stored_state.get(name) for field, name in STORED_NAMES.items()}
    return state._replace(**fields)


def _score(metrics: Epoch, cw_bonus: float = 0.0) -> tuple[float, float]:
    """Returns the pair by which validations are ranked: CW accuracy, and then natural accuracy.

    The CW accuracy counts as 0 if it was not measured, and `cw_bonus` points are added to it.
    """
    return metrics.get("val_cw", 0.0) + cw_bonus, metrics["val_natural"]


def _describe(epoch: Epoch) -> str:
    """Returns a validated epoch's loss and accuracies, as text for the progress bar."""
    robust = f", CW {epoch['val_cw']:.1f}%" if "val_cw" in epoch else ""
    return f"loss {epoch['loss']:.3f}, validation {epoch['val_natural']:.1f}%{robust}"


def _agreed_signal(signals: list[int]) -> int:
    """Returns the number of a signal that any host has caught, or 0. Every host must call it."""
    return int(hosts.gather([max(signals, default=0)]).max())


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Yields a list that collects SIGINT and SIGTERM, so that the loop can save before it stops.

    Only the main thread can handle signals. On another thread the list stays empty.
    """
    signals: list[int] = []

    def record(signal_number: int, frame: Any) -> None:
        signals.append(signal_number)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[signal_number] = signal.signal(signal_number, record)
    try:
        yield signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
