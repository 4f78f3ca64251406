"""What decides a teacher, and finding another run whose teacher is the same."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from wscat_jax.methods import registry
from wscat_jax.settings import KEYS, ExperimentSettings, differences
from wscat_jax.utils import plugins
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import StoredConfig, Workdir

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


def _teacher_keys(settings: ExperimentSettings) -> dict[str, Any]:
    method = settings.teacher.method or registry.find(settings.method).teacher
    # Under a time budget, the student's epochs set the teacher's time.
    budget = {"student's epochs": settings.train.epochs} if settings.train.minutes else {}
    return as_teacher(settings, method or "").values() | budget
