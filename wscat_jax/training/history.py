"""One stage's history of epochs, in `metrics.jsonl` and for TensorBoard."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etils import epath
from tensorboardX import SummaryWriter

from wscat_jax.utils import files

Epoch = dict[str, Any]  # The mean loss, the method's metrics, and these:
BOOKKEEPING = ("format_version", "stage", "epoch", "step", "seconds", "val_natural", "val_cw")


def read(path: Path) -> list[Epoch]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class HistoryLog:
    """Starts from a checkpoint's `history`, so that epochs which are run again stand only once."""

    def __init__(self, path: Path, tensorboard: Path, stage: str, history: list[Epoch]) -> None:
        self._path = path
        self._epochs = [epoch for epoch in read(path) if epoch["stage"] != stage]
        if tensorboard.exists():
            epath.Path(tensorboard).rmtree()
        self._writer = SummaryWriter(str(tensorboard))
        self.extend(history)

    def extend(self, epochs: list[Epoch]) -> None:
        for epoch in epochs:
            self._epochs.append({"format_version": files.FORMAT_VERSION, **epoch})
            for name, value in epoch.items():
                if isinstance(value, float):
                    self._writer.add_scalar(name, value, epoch["step"])
        self._writer.flush()
        files.write_bytes(self._path, "".join(f"{json.dumps(e)}\n" for e in self._epochs).encode())

    def close(self) -> None:
        self._writer.close()


def collapse_warnings(history: Sequence[Epoch]) -> list[str]:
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
