"""Writes and reads the history of a run's epochs, in `metrics.jsonl` and for TensorBoard."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etils import epath
from tensorboardX import event_file_writer, summary
from tensorboardX.proto.event_pb2 import Event

from wscat_jax.utils import files, io_errors

# The record of one epoch: its mean loss, the means of the method's metrics, and the `BOOKKEEPING`.
Epoch = dict[str, Any]
BOOKKEEPING = ("format_version", "stage", "epoch", "step", "seconds", "val_natural", "val_cw")

MIN_CATASTROPHIC_FALL = 10  # In points of CW accuracy. A smaller fall may be noise.


def read(path: Path) -> list[Epoch]:
    """Returns the epochs of all stages in a `metrics.jsonl`, or none if the file does not exist."""
    with io_errors.reading(path, "lines of JSON"):
        if not path.exists():
            return []
        return [json.loads(line) for line in path.read_text().splitlines()]


class HistoryLog:
    """Writes one stage's epochs to `metrics.jsonl` and to TensorBoard. The caller must close it."""

    def __init__(self, path: Path, tensorboard: Path, stage: str, history: list[Epoch]) -> None:
        """Replaces whatever has been logged for this stage by the `history` of its checkpoint.

        Epochs that are trained again after a resume thus appear only once.

        Args:
            path: the run's `metrics.jsonl`. The epochs of other stages in it are kept.
            tensorboard: this stage's folder of TensorBoard events.
            stage: the stage's name.
            history: the epochs that the stage has finished.
        """
        self._path = path
        self._epochs = [epoch for epoch in read(path) if epoch["stage"] != stage]
        if tensorboard.exists():
            epath.Path(tensorboard).rmtree()
        with io_errors.writing(path.parent):
            tensorboard.mkdir(parents=True, exist_ok=True)
            # `SummaryWriter` writes on a thread, whose death on a full disk would hang the run.
            self._writer = event_file_writer.EventsWriter(str(tensorboard / "events"))
        self.extend(history)

    def extend(self, epochs: list[Epoch]) -> None:
        """Adds the `epochs` to both logs, and writes the logs to disk."""
        self._epochs += [{"format_version": files.FORMAT_VERSION, **epoch} for epoch in epochs]
        with io_errors.writing(self._path.parent):
            for epoch in epochs:
                self._write_events(epoch)
            self._writer.flush()
        lines = "".join(f"{files.to_json(epoch)}\n" for epoch in self._epochs)
        files.write_bytes(self._path, lines.encode())

    def close(self) -> None:
        """Closes the file of TensorBoard events."""
        with io_errors.writing(self._path.parent):
            self._writer.close()

    def _write_events(self, epoch: Epoch) -> None:
        """Writes each float of the `epoch` as a TensorBoard scalar."""
        for name, value in epoch.items():
            if isinstance(value, float):
                scalar = summary.scalar(name, value)
                event = Event(wall_time=time.time(), step=epoch["step"], summary=scalar)
                self._writer.write_event(event)


def overfitting_warnings(history: Sequence[Epoch]) -> list[str]:
    """Returns a list with one warning if the `history` shows catastrophic overfitting, else [].

    That is an epoch whose validation CW accuracy is less than half of the best so far, and more
    than 10 points below it, while its natural accuracy is no lower than that best epoch's.
    """
    best: Epoch = {"val_cw": 0}
    for epoch in history:
        if "val_cw" not in epoch:
            continue
        fall = best["val_cw"] - epoch["val_cw"]
        has_collapsed = fall > MIN_CATASTROPHIC_FALL and fall > epoch["val_cw"]
        if has_collapsed and epoch["val_natural"] >= best["val_natural"]:
            return [
                f"Catastrophic overfitting: validation CW accuracy fell from {best['val_cw']:.1f}% "
                f"to {epoch['val_cw']:.1f}% by epoch {epoch['epoch']}, while natural accuracy "
                "held. The best epoch is kept. More train.attack_steps may prevent it."
            ]
        if fall < 0:
            best = epoch
    return []
