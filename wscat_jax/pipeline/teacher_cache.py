"""What decides a teacher, and finding another run whose teacher is the same."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from wscat_jax.methods import registry
from wscat_jax.settings import KEYS, ExperimentSettings, differences
from wscat_jax.utils import files, plugins
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir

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
STUDENT_KEYS = ["epsilon", "norm", "data.extra"] + [
    name for name, key in KEYS.items() if key.section == "train" and key.field not in SHARED
]


def as_teacher(settings: ExperimentSettings, method: str) -> ExperimentSettings:
    """The teacher trains as the student would, but for the keys that it has of its own.

    Keys that only a student reads go back to their defaults, so that no teacher depends on them.
    """
    teacher, model = settings.teacher, settings.teacher.model or settings.model
    keeps_blocks = model == settings.model and method != "frozen"
    return dataclasses.replace(settings, method_settings={}).updated(
        {name: KEYS[name].default for name in STUDENT_KEYS}
        | {"method": method, "teacher.method": method, "model": model}
        | {"num_blocks": settings.num_blocks if keeps_blocks else 0}
        | {"train.epochs": teacher.epochs, "train.learning_rate": teacher.learning_rate}
    )


def find_labels(
    settings: ExperimentSettings,
    fingerprint: str,
    peers: Iterable[Path],
    first_format: int = files.WORKDIR_VERSION,
) -> Path | None:
    """The pseudo-labels of one of the `peers` that had the same data and the same teacher.

    A run splits its data by the rules of its `first_format`, so that must be the same too.
    """
    wanted = _teacher_keys(settings)
    for peer in map(Workdir, peers):
        stored = open_run(peer).config if peer.pseudo_labels.exists() else None
        if stored and (stored.data, stored.first_format) == (fingerprint, first_format):
            is_usable = not plugins.is_untrusted(stored.settings.method)
            if is_usable and not differences(_teacher_keys(stored.settings), wanted):
                return peer.pseudo_labels
    return None


def _teacher_keys(settings: ExperimentSettings) -> dict[str, Any]:
    method = settings.teacher.method or registry.find(settings.method).teacher
    # Under a time budget, the student's epochs set the teacher's time.
    budget = {"student's epochs": settings.train.epochs} if settings.train.minutes else {}
    return as_teacher(settings, method or "").values() | budget
