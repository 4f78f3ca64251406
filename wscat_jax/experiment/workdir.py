"""A work directory: where each file of a run stands, and who may write there."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from wscat_jax import config
from wscat_jax.settings import Settings
from wscat_jax.training.stage import Storage
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.plugins import Plugins

OTHER_EPSILON = "epsilon-"  # Begins the name of a folder of findings.


class Workdir:
    """With an `epsilon`, its findings are those at that radius, in a folder of their own."""

    def __init__(self, root: Path, epsilon: float | None = None) -> None:
        self.root = root
        self.findings = root if epsilon is None else root / f"{OTHER_EPSILON}{epsilon:.6g}"
        self.config = root / "config.json"
        self.data = root / "arrays_of_fit.npz"
        self.checkpoints = root / "checkpoints"
        self.history = root / "metrics.jsonl"
        self.tensorboard = root / "tensorboard"
        self.pseudo_labels = root / "pseudo_labels.npz"
        self.to_label = root / "to_label.csv"
        self.doubtful_labels = root / "doubtful_labels.csv"
        self.steps = root / "steps.json"
        self.training = root / "training.json"
        self.model = root / "model.safetensors"
        self.evaluation = self.findings / "evaluation.npz"
        self.outcomes = self.findings / "outcomes.npz"
        self.results = self.findings / "results.json"
        self.partial_results = self.findings / "partial_results.json"
        self.report = self.findings / "report.html"

    def own_files(self) -> list[Path]:
        return [path for path in vars(self).values() if path != self.root]

    @classmethod
    def owns(cls, path: Path) -> bool:
        """Whether any run has, or may come to have, a file of its own at `path`."""
        folder = path.parent
        is_run = files.is_workdir(folder) or folder.name.startswith(OTHER_EPSILON)
        return is_run and path in cls(folder).own_files()

    def storage(self, stage: str) -> Storage:
        return Storage(self.checkpoints / stage, self.history, self.tensorboard / stage)

    def read_config(self) -> dict[str, Any]:
        """The keys under "config", and fingerprints of the "data", the "test" and any "weights"."""
        if not self.config.exists():
            raise UserError(
                f"{self.root} holds no run: it has no config.json. Start one with `train` and "
                "--config."
            )
        return files.read_json(self.config)

    def read_settings(self, plugins: Plugins | None = None) -> Settings:
        return config.freeze(config.from_stored(self.read_config()["config"]), plugins or Plugins())

    def is_in_file_order(self) -> bool:
        """Whether the run began under format 1, and so keeps the test images in that order."""
        return self.config.exists() and self.read_config().get("test_order") != "shuffled"

    def check_finished(self) -> None:
        self.read_config()
        if not self.model.exists():
            raise UserError(f"Training has not finished in {self.root}. Run `train` to resume it.")

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Keeps other runs out. The system lifts the lock when this process ends or is killed."""
        taken = [path.name for path in self.own_files() if path.exists()]
        if taken and not self.config.exists():
            raise UserError(
                f"{self.root} holds {', '.join(taken)} but no config.json, so it is not a run "
                "that can be resumed. Choose another --workdir."
            )
        if files.in_bucket(self.root):  # It has no locks.
            yield
            return
        lock = filelock.FileLock(self.root / ".lock", timeout=0)
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"{self.root} is in use by a live run. Stop that run, or choose another --workdir."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot use {self.root} as the work directory: {error}") from error
        try:
            yield
        finally:
            lock.release()
