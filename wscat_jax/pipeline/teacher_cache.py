"""Derives a teacher's settings, and finds another run that has trained the same teacher."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from wscat_jax.methods import registry
from wscat_jax.settings import KEYS, ExperimentSettings, differences
from wscat_jax.utils import plugins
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
STUDENT_KEYS = ["epsilon", "norm", "data.extra"] + [
    name for name, key in KEYS.items() if key.section == "train" and key.field not in SHARED
]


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


def _teacher_keys(settings: ExperimentSettings) -> dict[str, Any]:
    """Returns the values that decide what a run's teacher learns."""
    method = settings.teacher.method or registry.find(settings.method).teacher
    values = as_teacher(settings, method or "").values()
    if settings.train.minutes:  # The student's epochs then set the teacher's share of the time.
        values["student's epochs"] = settings.train.epochs
    return values
