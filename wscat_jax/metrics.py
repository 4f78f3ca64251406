"""One stage's record of its epochs, in `metrics.jsonl` and for TensorBoard."""

import json
import shutil
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from wscat_jax import files

Epoch = dict[str, Any]


def read(path: Path) -> list[Epoch]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class MetricsLog:
    """Starts from a checkpoint's `history`, so that epochs which are run again stand only once."""

    def __init__(self, path: Path, tensorboard: Path, stage: str, history: list[Epoch]) -> None:
        self._path = path
        self._epochs = [epoch for epoch in read(path) if epoch["stage"] != stage]
        shutil.rmtree(tensorboard / stage, ignore_errors=True)
        self._writer = SummaryWriter(str(tensorboard / stage))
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
