"""A work directory: where each file of a run lies, what `config.json` holds, and its lock."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from wscat_jax import config
from wscat_jax.attacks.threat import Threat
from wscat_jax.data.sources import LoadMode
from wscat_jax.settings import ExperimentSettings
from wscat_jax.training.stage import StagePaths
from wscat_jax.utils import files, own_files
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.io_errors import RESULT_FOLDERS

OTHER_EPSILON, OTHER_TEST = RESULT_FOLDERS


class StoredConfig(NamedTuple):
    """The content of `config.json`."""

    config: Mapping[str, Any]  # The keys, nested.
    data: str  # A fingerprint of the training images.
    test: str | None = None  # A fingerprint of the test images.
    test_order: str = "shuffled"  # Or "file".
    weights: str | None = None  # For an audit: a fingerprint of the weights, or the model's name.
    first_format: int = files.WORKDIR_VERSION  # A run keeps the rules for data that it began with.
    revisions: Mapping[str, str] = {}  # The commit of each model that came from the hub.
    class_names: Sequence[str] = ()  # Those of a model from elsewhere, which the data's match.
    extra: str | None = None  # A fingerprint of `data.extra`.
    stated: Sequence[str] = ()  # The keys that the user gave.
    inputs: Mapping[str, str] = {}  # By key, a fingerprint of each other file that it trains from.

    @property
    def settings(self) -> ExperimentSettings:
        return config.freeze(config.from_stored(self.config, self.stated))

    @property
    def load_mode(self) -> LoadMode:
        return LoadMode.KNOWN_CLASSES if self.class_names else LoadMode.TRAIN

    def has_same_data(self, other: "StoredConfig") -> bool:
        """Returns whether both runs have the same training images, split by the same rules."""
        return (self.data, self.first_format) == (other.data, other.first_format)


class Workdir:
    """The paths of a run. Its results lie in `results_dir`, which is `root` by default."""

    def __init__(self, root: Path, results_dir: Path | None = None) -> None:
        self.root, self.results_dir = root, results_dir or root
        self.config = root / "config.json"
        self.data = root / "arrays_of_fit.npz"
        self.checkpoints = root / "checkpoints"
        self.history = root / "metrics.jsonl"
        self.tensorboard = root / "tensorboard"
        self.pseudo_labels = root / "pseudo_labels.npz"
        self.label_record = root / "label_record.json"
        self.all_labels = root / "all_labels.csv"
        self.outliers = root / "outliers.csv"
        self.to_label = root / "to_label.csv"
        self.doubtful_labels = root / "doubtful_labels.csv"
        self.steps = root / "steps.json"
        self.training = root / "training.json"
        self.seen_images = root / "seen_images.npz"
        self.model = root / "model.safetensors"
        self.evaluation = self.results_dir / "evaluation.npz"
        self.outcomes = self.results_dir / "outcomes.npz"
        self.results = self.results_dir / "results.json"
        self.partial_results = self.results_dir / "partial_results.json"
        self.curve_table = self.results_dir / "epsilon_curve.csv"
        self.curve_page = self.results_dir / "epsilon_curve.html"
        self.report = self.results_dir / "report.html"

    @classmethod
    def of_results(cls, folder: Path) -> "Workdir":
        """The run whose results lie in `folder`."""
        is_nested = folder.name.startswith(RESULT_FOLDERS) and not cls(folder).config.exists()
        return cls(folder.parent, folder) if is_nested else cls(folder)

    @property
    def main(self) -> "Workdir":
        """The same run, with the results at its own radius and on its own test images."""
        return Workdir(self.root)

    @property
    def is_main(self) -> bool:
        return self.results_dir == self.root

    @property
    def test_folder(self) -> "Workdir":
        """The same run and test images, with the results at the run's own radius."""
        name = self.results_dir.name
        if self.is_main or not name.startswith(OTHER_TEST):
            return self.main
        return Workdir(self.root, self.root / name.partition(f"-{OTHER_EPSILON}")[0])

    def on_other_test(self, fingerprint: str) -> "Workdir":
        """The same run, with the results on the test images of that `fingerprint`."""
        return Workdir(self.root, self.root / f"{OTHER_TEST}{fingerprint[:8]}")

    def at(self, threat: Threat) -> "Workdir":
        """The same run and test images, with the results under another `threat`."""
        test = "" if self.test_folder.is_main else self.test_folder.results_dir.name
        norm = "" if threat.norm == "linf" else threat.norm
        parts = test, f"{OTHER_EPSILON}{threat.epsilon:.6g}", norm
        return Workdir(self.root, self.root / "-".join(filter(None, parts)))

    def paths(self) -> list[Path]:
        return [path for path in vars(self).values() if path not in (self.root, self.results_dir)]

    def result_paths(self) -> list[Path]:
        """Returns the files that an evaluation writes to `results_dir`."""
        shown = [self.results, self.partial_results, self.outcomes, self.report]
        return [self.evaluation, *shown, self.curve_table, self.curve_page]

    def check_own_results(self) -> None:
        """Refuses to write results where they would replace a file that this run did not write."""
        folder = self.results_dir
        if not self.is_main:
            as_run = Workdir(folder)
            of_a_run = set(as_run.paths()) - set(as_run.result_paths())
            if folder.is_file() or any(path.exists() for path in of_a_run):
                raise UserError(
                    f"These results belong in {folder}, but that is a file or holds another run. "
                    "Move it elsewhere."
                )
        for path in self.result_paths():
            if not own_files.may_replace(path, own_files.is_result):
                raise UserError(f"wscat-jax did not write {path}, and would replace it. Move it.")

    def stage_paths(self, stage: str) -> StagePaths:
        return StagePaths(self.checkpoints / stage, self.history, self.tensorboard / stage)

    def check_usable(self) -> None:
        """Refuses the directory as `lock` would, but creates nothing."""
        self._check_files()
        if self._lock_file.exists():
            with self.lock():
                pass

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Keeps other runs out. The system lifts the lock when this process ends or is killed."""
        self._check_files()
        with contextlib.ExitStack() as stack:
            try:
                if not files.in_bucket(self.root):  # A bucket has no locks.
                    self.root.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(filelock.FileLock(self._lock_file, timeout=0))
            except filelock.Timeout:
                raise UserError(
                    f"{self.root} is in use by a live run. Stop it, or choose another --workdir."
                ) from None
            except OSError as error:
                raise UserError(f"Cannot use {self.root} as the work directory: {error}") from error
            yield

    @property
    def _lock_file(self) -> Path:
        return self.root / ".lock"

    def _check_files(self) -> None:
        """Refuses a place that cannot be written to, or where a run would replace other files."""
        if not files.in_bucket(self.root):
            nearest = next(path for path in (self.root, *self.root.parents) if path.exists())
            if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
                raise UserError(
                    f"Cannot use {self.root} as the work directory: {nearest} is no folder that "
                    "can be written to."
                )
        taken = [path.name for path in self.paths() if path.exists()]
        if taken and not self.config.exists():
            raise UserError(
                f"{self.root} holds {', '.join(taken)} but no config.json, so it is not a run "
                "that can be resumed. Choose another --workdir."
            )
