"""Derives a teacher's settings, and finds or awaits another run that has the same teacher."""

import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from wscat_jax.methods import registry
from wscat_jax.pipeline.run import Run
from wscat_jax.settings import KEYS, ExperimentSettings, differences, shapes_training
from wscat_jax.utils import files, plugins
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir
from wscat_jax.workdir.stored_config import StoredConfig

# The keys under `train` that a teacher reads too.
SHARED = (
    "minutes",
    "batch_size",
    "unlabeled_share",
    "validate_every",
    "optimizer",
    "weight_decay",
    "label_smoothing",
)
STUDENT_KEYS = ["epsilon", "norm", "data.extra", "data.num_views"] + [
    name for name, key in KEYS.items() if key.section == "train" and key.field not in SHARED
]
LOCK_DIGEST_LENGTH = 16

log = logging.getLogger(__name__)


def as_teacher(settings: ExperimentSettings, method: str) -> ExperimentSettings:
    """Returns the settings by which a run's teacher trains, if its method is `method`.

    The teacher trains as the student would, except for its network, epochs and learning rate. Keys
    that only a student reads go back to their defaults, so that no teacher depends on them.
    """
    model = settings.teacher.model or settings.model
    keeps_blocks = model == settings.model and method != "frozen"
    changes = {name: KEYS[name].default for name in STUDENT_KEYS}
    changes |= {
        "method": method,
        "teacher.method": method,
        "model": model,
        "num_blocks": settings.num_blocks if keeps_blocks else 0,
        "train.epochs": settings.teacher.epochs,
        "train.learning_rate": settings.teacher.learning_rate,
    }
    return dataclasses.replace(settings, method_settings={}).updated(changes)


def find_labels(
    settings: ExperimentSettings, config: StoredConfig, peers: Iterable[Path]
) -> Path | None:
    """Returns the pseudo-label file of a peer that had the same data and teacher, if there is one.

    Args:
        settings: those of the run that needs pseudo-labels.
        config: that run's record, which identifies its training data.
        peers: the work directories of other runs.
    """
    wanted_keys = _teacher_keys(settings)
    for peer in map(Workdir, peers):
        if not peer.pseudo_labels.exists():
            continue
        stored = open_run(peer).config
        if not stored.has_same_data(config) or plugins.is_untrusted(stored.settings.method):
            continue
        if not differences(_teacher_keys(stored.settings), wanted_keys):
            return peer.pseudo_labels
    return None


@contextlib.contextmanager
def turn(run: Run, peers: Sequence[Path], lock_folder: Path) -> Iterator[None]:
    """Waits while another job makes the run's pseudo-labels, or else makes other jobs wait.

    Of the jobs that need one teacher, the first trains it, and must leave the `with` block as soon
    as it has saved the pseudo-labels. The others then find that file. If the first job dies, the
    system lifts its lock, and the next one trains the teacher. A bucket has no locks.

    Args:
        run: the run that is about to be planned.
        peers: the work directories of other runs, as for `find_labels`.
        lock_folder: a folder that all the jobs share.
    """
    if files.in_bucket(lock_folder) or not _lacks_labels(run, peers):
        yield
        return
    lock = filelock.FileLock(lock_folder / f".teacher-{_teacher_digest(run)}")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        log.info("Waiting for another job, which trains the same teacher.")
        lock.acquire()
    try:
        for peer in peers:
            files.refresh_listing(peer)
        if not _lacks_labels(run, peers):
            lock.release()
        yield
    finally:
        lock.release()


def _lacks_labels(run: Run, peers: Sequence[Path]) -> bool:
    """Returns whether the run needs pseudo-labels, and neither it nor a peer has them yet."""
    settings, workdir = run.settings, run.workdir
    if workdir.model.exists() or workdir.pseudo_labels.exists() or settings.data.pseudo_labels:
        return False
    has_images_to_label = run.data.num_unlabeled or settings.data.num_views
    if not registry.find(settings.method).teacher or not has_images_to_label:
        return False
    return find_labels(settings, run.config, peers) is None


def _teacher_digest(run: Run) -> str:
    """Returns a short text that is equal for the runs that `find_labels` lets share a teacher."""
    values = _teacher_keys(run.settings)
    deciding = [(name, values[name]) for name in sorted(values) if shapes_training(name)]
    description = repr((deciding, run.config.data, run.config.first_format))
    return hashlib.sha256(description.encode()).hexdigest()[:LOCK_DIGEST_LENGTH]


def _teacher_keys(settings: ExperimentSettings) -> dict[str, Any]:
    """Returns the values that decide what a run's teacher learns."""
    method = settings.teacher.method or registry.find(settings.method).teacher
    values = as_teacher(settings, method or "").values()
    if settings.train.minutes:  # The student's epochs then set the teacher's share of the time.
        values["student's epochs"] = settings.train.epochs
    if settings.data.num_views:  # The file holds their labels. No view shows a validation image.
        values["student's views"] = (settings.data.num_views, settings.train.pseudo_validation)
    return values
