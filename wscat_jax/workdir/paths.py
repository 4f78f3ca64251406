"""A work directory: where each file of a run lies, and the lock that keeps other runs out."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from wscat_jax.attacks.threat import Threat
from wscat_jax.training.stage import StagePaths
from wscat_jax.utils import files, io_errors, own_files
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.io_errors import OTHER_EPSILON_PREFIX, OTHER_TEST_PREFIX, RESULT_FOLDERS

NUM_FINGERPRINT_CHARACTERS = 8  # In the name of a folder for other test images.
LAST_EPOCH = "last-epoch"  # The folder, inside a run, of its last epoch's model.


class Workdir:
    """The paths of a run's files, and of one set of its results. `docs/workdir.md` lists them.

    A run's main results are those at its own radius and on its own test images, and lie in `root`.
    Any others lie in a subfolder, such as `epsilon-0.1`, `test-1a2b3c4d` or
    `test-1a2b3c4d-epsilon-0.5-l2`. Making a `Workdir` creates nothing.

    A run's folder `last-epoch` is a work directory too. It has a model, a `training.json` and
    results of its own, and shares every other file with the run.

    Args:
        root: the work directory.
        results_dir: the folder of the results. By default it is `root`.
    """

    def __init__(self, root: Path, results_dir: Path | None = None) -> None:
        self.root = root
        self.results_dir = results_dir or root
        self.is_last_epoch = (
            root.name == LAST_EPOCH
            and io_errors.is_workdir(root.parent)
            and not (root / "config.json").exists()
        )
        self.run_root = root.parent if self.is_last_epoch else root  # It holds the shared files.

        self.config = self.run_root / "config.json"
        self.data = self.run_root / "arrays_of_fit.npz"
        self.checkpoints = self.run_root / "checkpoints"
        self.history = self.run_root / "metrics.jsonl"
        self.tensorboard = self.run_root / "tensorboard"
        self.pseudo_labels = self.run_root / "pseudo_labels.npz"
        self.label_record = self.run_root / "label_record.json"
        self.all_labels = self.run_root / "all_labels.csv"
        self.outliers = self.run_root / "outliers.csv"
        self.to_label = self.run_root / "to_label.csv"
        self.doubtful_labels = self.run_root / "doubtful_labels.csv"
        self.steps = self.run_root / "steps.json"
        self.seen_images = self.run_root / "seen_images.npz"

        self.training = root / "training.json"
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
        """Returns the paths for the results in `folder`, a work directory or a subfolder of one."""
        is_subfolder = folder.name.startswith(RESULT_FOLDERS) and not cls(folder).config.exists()
        if is_subfolder:
            return cls(folder.parent, folder)
        return cls(folder)

    @property
    def main(self) -> "Workdir":
        """The same run, with the results at its own radius and on its own test images."""
        return Workdir(self.root)

    @property
    def last_epoch(self) -> "Workdir":
        """The same run, radius and test images, with the model of the last epoch."""
        root = self.run_root / LAST_EPOCH
        return Workdir(root, None if self.is_main else root / self.results_dir.name)

    @property
    def is_main(self) -> bool:
        """Whether these are the run's main results, which lie in the work directory itself."""
        return self.results_dir == self.root

    @property
    def test_folder(self) -> "Workdir":
        """The same run and test images, with the results at the run's own radius."""
        name = self.results_dir.name
        if self.is_main or not name.startswith(OTHER_TEST_PREFIX):
            return self.main
        name_without_threat, _, _ = name.partition(f"-{OTHER_EPSILON_PREFIX}")
        return Workdir(self.root, self.root / name_without_threat)

    def on_other_test(self, fingerprint: str) -> "Workdir":
        """Returns the same run, with the results on the test images of that `fingerprint`."""
        name = OTHER_TEST_PREFIX + fingerprint[:NUM_FINGERPRINT_CHARACTERS]
        return Workdir(self.root, self.root / name)

    def at(self, threat: Threat) -> "Workdir":
        """Returns the same run and test images, with the results in the subfolder of `threat`."""
        name = f"{OTHER_EPSILON_PREFIX}{threat.epsilon:.6g}"
        if not self.test_folder.is_main:
            name = f"{self.test_folder.results_dir.name}-{name}"
        if threat.norm != "linf":
            name = f"{name}-{threat.norm}"
        return Workdir(self.root, self.root / name)

    def paths(self) -> list[Path]:
        """Returns the path of every file and folder that the run may write, results included."""
        return [*self._training_paths(), *self.result_paths()]

    def _training_paths(self) -> list[Path]:
        """Returns the files and folders that lie in `root`, whichever results are meant."""
        return [
            self.config,
            self.data,
            self.checkpoints,
            self.history,
            self.tensorboard,
            self.pseudo_labels,
            self.label_record,
            self.all_labels,
            self.outliers,
            self.to_label,
            self.doubtful_labels,
            self.steps,
            self.training,
            self.seen_images,
            self.model,
            self.run_root / LAST_EPOCH,
        ]

    def result_paths(self) -> list[Path]:
        """Returns the files that an evaluation writes to `results_dir`."""
        return [
            self.evaluation,
            self.results,
            self.partial_results,
            self.outcomes,
            self.report,
            self.curve_table,
            self.curve_page,
        ]

    def stage_paths(self, stage: str) -> StagePaths:
        """Returns where the stage of that name keeps its checkpoints and its metrics."""
        return StagePaths(self.checkpoints / stage, self.history, self.tensorboard / stage)

    def check_own_results(self) -> None:
        """Refuses to write results where they would replace a file that this run did not write."""
        folder = self.results_dir
        if not self.is_main:
            holds_run = any(path.exists() for path in Workdir(folder)._training_paths())
            if folder.is_file() or holds_run:
                raise UserError(
                    f"These results belong in {folder}, but that is a file or holds another run. "
                    "Move it elsewhere."
                )
        for path in self.result_paths():
            if not own_files.may_replace(path, own_files.is_result):
                raise UserError(f"wscat-jax did not write {path}, and would replace it. Move it.")

    def check_usable(self) -> None:
        """Refuses a directory that is unwritable, holds other files, or is in use by a live run.

        These are the refusals of `lock`, but nothing is created.
        """
        self._check_root()
        if self._lock_file.exists():
            with self.lock():
                pass

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Creates the directory, and keeps other runs out of it during the `with` block.

        The system lifts the lock when this process ends or is killed. A bucket is not locked.

        Raises:
            UserError: as `check_usable` does.
        """
        self._check_root()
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
        """The file that a live run holds a lock on."""
        return self.run_root / ".lock"

    def _check_root(self) -> None:
        """Refuses a root that cannot be written to, or where a run would replace other files."""
        if not files.in_bucket(self.root):
            nearest = next(path for path in (self.root, *self.root.parents) if path.exists())
            if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
                raise UserError(
                    f"Cannot use {self.root} as the work directory: {nearest} is not a folder that "
                    "can be written to."
                )
        existing = [path.name for path in self.paths() if path.exists()]
        if existing and not self.config.exists():
            raise UserError(
                f"{self.root} holds {', '.join(existing)} but no config.json, so it is not a run "
                "that can be resumed. Choose another --workdir."
            )
