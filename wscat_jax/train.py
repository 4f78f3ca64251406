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

from wscat_jax import progress, steps
from wscat_jax.checkpoints import Checkpoints
from wscat_jax.data.batches import Sampler
from wscat_jax.data.dataset import Examples
from wscat_jax.errors import Interrupted, UserError
from wscat_jax.evaluate import Evaluator
from wscat_jax.metrics import Epoch, MetricsLog
from wscat_jax.models import Classifier
from wscat_jax.workdir import Workdir

STEPS_AHEAD = 4  # How far the host runs ahead of the devices, which therefore never wait for it.
SHORTEST_SAVE_GAP = 5.0  # Seconds. An epoch that ends sooner after a save is not saved.
LONGEST_SAVE_GAP = 300.0  # Seconds. A longer epoch is also saved part-way.

log = logging.getLogger(__name__)


class Stage(NamedTuple):
    """One network's training."""

    name: str
    recipe: steps.Recipe
    sampler: Sampler
    steps_per_epoch: int
    seed: int
    images: jax.Array  # uint8, on every device
    labels: np.ndarray  # Only those that this stage may see.
    validation: Examples
    class_names: tuple[str, ...]


@dataclasses.dataclass
class Record:
    """What the host must remember to resume, besides the arrays."""

    step: int = 0
    seconds: float = 0.0
    best_epoch: int = 0
    history: list[Epoch] = dataclasses.field(default_factory=list)
    sums: dict[str, float] = dataclasses.field(default_factory=dict)  # Over the epoch so far.


def fit(stage: Stage, workdir: Workdir) -> tuple[Classifier, Record]:
    """Trains the stage from its last checkpoint on, and returns the averaged network to keep."""
    with contextlib.closing(Checkpoints(workdir.checkpoints / stage.name)) as checkpoints:
        loop = _Loop(stage, checkpoints)
        metrics = MetricsLog(workdir.metrics, workdir.tensorboard, stage.name, loop.record.history)
        with contextlib.closing(metrics), _caught_signals() as caught:
            loop.run(metrics, caught)
    if caught:
        message = f"Saved the {stage.name} at step {loop.record.step}. Run again to resume."
        raise Interrupted(message, caught[0])
    return Classifier(stage.recipe.network, loop.best, stage.class_names), loop.record


def label(
    classifier: Classifier, images: jax.Array, rows: np.ndarray, batch_size: int
) -> np.ndarray:
    """The class probabilities of `rows` of the devices' `images`."""
    classifier = steps.replicate(classifier)
    batches = np.resize(rows.astype(np.int32), (math.ceil(len(rows) / batch_size), batch_size))
    results = [steps.label_step(classifier, images, steps.shard(batch)) for batch in batches]
    return np.reshape(jax.device_get(results), (batches.size, -1))[: len(rows)]


class _Loop:
    def __init__(self, stage: Stage, checkpoints: Checkpoints) -> None:
        self._stage, self._checkpoints = stage, checkpoints
        self._clock, self._saved_at = time.monotonic(), -math.inf
        self._pending: collections.deque[dict[str, jax.Array]] = collections.deque()
        init_key, key = jax.random.split(jax.random.key(stage.seed))
        state = steps.init_state(stage.recipe, init_key)
        self.best, self.record = state.averaged_variables(), Record()
        if checkpoints.latest_step() is not None:
            arrays, record = checkpoints.restore({"state": state, "best": self.best})
            state, self.best, self.record = arrays["state"], arrays["best"], Record(**record)
            log.info("Resuming the %s at step %d.", stage.name, self.record.step)
        self._state, self._key, self._labels = steps.replicate((state, key, stage.labels))

    def run(self, metrics: MetricsLog, caught: list[int]) -> None:
        stage, num_steps = self._stage, self._stage.recipe.num_steps
        train_step, started = steps.compile_train_step(stage.recipe), time.monotonic()
        with progress.bar(stage.name, num_steps, self.record.step) as bar:
            for step in range(self.record.step + 1, num_steps + 1):
                rows = steps.shard(stage.sampler.rows(step - 1))
                self._state, figures = train_step(
                    self._state, self._key, stage.images, self._labels, rows
                )
                self._pending.append(figures)
                self._collect(leave=STEPS_AHEAD)
                bar.update()
                due = time.monotonic() - max(self._saved_at, started) > LONGEST_SAVE_GAP
                if step % stage.steps_per_epoch == 0:
                    epoch = self._end_epoch()
                    metrics.extend([epoch])
                    bar.set_postfix_str(_describe(epoch), refresh=False)
                    due = time.monotonic() - self._saved_at >= SHORTEST_SAVE_GAP
                stopping = bool(caught)
                if due or stopping or step == num_steps:
                    self._save()
                if stopping:
                    break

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
        variables = self._state.averaged_variables()
        epoch: Epoch = {
            "stage": stage.name,
            "epoch": len(record.history) + 1,
            "step": record.step,
            **{name: total / stage.steps_per_epoch for name, total in record.sums.items()},
            **_validate(stage, Classifier(stage.recipe.network, variables, stage.class_names)),
        }
        # An undefended network has no robustness to choose by, so its last epoch is kept.
        if not stage.recipe.method.adversarial or all(
            _score(epoch) >= _score(earlier) for earlier in record.history
        ):
            self.best, record.best_epoch = steps.to_host(variables), epoch["epoch"]
        self._tick()
        epoch["seconds"] = record.seconds
        record.history.append(epoch)
        record.sums = {}
        return epoch

    def _save(self) -> None:
        self._collect()
        state = steps.to_host(self._state)
        self._check_finite("state", state)
        self._tick()
        arrays = {"state": state, "best": self.best}
        self._checkpoints.save(self.record.step, arrays, dataclasses.asdict(self.record))
        self._saved_at = time.monotonic()


def _validate(stage: Stage, classifier: Classifier) -> dict[str, float]:
    evaluator = Evaluator(
        classifier,
        stage.validation,
        epsilon=stage.recipe.settings.epsilon,
        seed=stage.seed,
        batch_size=stage.sampler.num_labeled + stage.sampler.num_unlabeled,
    )
    flags = {"val_natural": evaluator.natural()}
    if stage.recipe.method.adversarial:
        flags["val_cw"] = evaluator.robust("cw")
    return {name: 100 * float(correct.mean()) for name, correct in flags.items()}


def _score(epoch: Epoch) -> tuple[float, float]:
    return epoch["val_cw"], epoch["val_natural"]


def _describe(epoch: Epoch) -> str:
    robust = f", CW {epoch['val_cw']:.1f}%" if "val_cw" in epoch else ""
    return f"loss {epoch['loss']:.3f}, validation {epoch['val_natural']:.1f}%{robust}"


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
