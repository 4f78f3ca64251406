"""One stage's history of epochs, in `metrics.jsonl` and for TensorBoard."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etils import epath
from tensorboardX import event_file_writer, summary
from tensorboardX.proto.event_pb2 import Event

from wscat_jax.utils import files, io_errors

Epoch = dict[str, Any]  # The mean loss, the method's metrics, and these:
BOOKKEEPING = ("format_version", "stage", "epoch", "step", "seconds", "val_natural", "val_cw")


def read(path: Path) -> list[Epoch]:
    with io_errors.reading(path, "lines of JSON"):
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class HistoryLog:
    """Starts from a checkpoint's `history`, so that epochs which are run again stand only once."""

    def __init__(self, path: Path, tensorboard: Path, stage: str, history: list[Epoch]) -> None:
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
        self._epochs += [{"format_version": files.FORMAT_VERSION, **epoch} for epoch in epochs]
        with io_errors.writing(self._path.parent):
            for epoch in epochs:
                for name in (name for name, value in epoch.items() if isinstance(value, float)):
                    scalar = summary.scalar(name, epoch[name])
                    event = Event(wall_time=time.time(), step=epoch["step"], summary=scalar)
                    self._writer.write_event(event)
            self._writer.flush()
        lines = "".join(f"{files.to_json(epoch)}\n" for epoch in self._epochs)
        files.write_bytes(self._path, lines.encode())

    def close(self) -> None:
        with io_errors.writing(self._path.parent):
            self._writer.close()


def overfitting_warnings(history: Sequence[Epoch]) -> list[str]:
    """Warns of catastrophic overfitting: robustness halves on validation, and accuracy does not."""
    best: Epoch = {"val_cw": 0}
    for epoch in (epoch for epoch in history if "val_cw" in epoch):
        fall = best["val_cw"] - epoch["val_cw"]
        if fall > max(10, epoch["val_cw"]) and epoch["val_natural"] >= best["val_natural"]:
            return [
                f"Catastrophic overfitting: validation CW accuracy fell from {best['val_cw']:.1f}% "
                f"to {epoch['val_cw']:.1f}% by epoch {epoch['epoch']}, while natural accuracy "
                "held. The best epoch is kept. More train.attack_steps may prevent it."
            ]
        best = epoch if fall < 0 else best
    return []
