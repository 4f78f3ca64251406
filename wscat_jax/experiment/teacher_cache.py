"""What decides a teacher, and finding another run whose teacher is the same."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from wscat_jax.experiment import reading
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.methods import registry
from wscat_jax.settings import ExperimentSettings, LossSettings, StepSettings, differences
from wscat_jax.utils import plugins


def as_teacher(settings: ExperimentSettings, method: str) -> ExperimentSettings:
    """The teacher trains as the student would, but for the keys that it has of its own.

    Keys that only a student reads go back to their defaults, so that no teacher depends on them.
    """
    teacher, loss, replace = settings.teacher, settings.loss, dataclasses.replace
    run, model = settings.run, teacher.model or settings.run.model
    num_blocks = run.num_blocks if model == run.model and method != "frozen" else 0
    student_only = [
        "slow_average",
        "label_temperature",
        "soft_labels",
        "feature_distillation",
        "relabel_rate",
        "relabel_threshold",
    ]
    unused = {name: getattr(StepSettings, name) for name in student_only}
    return settings._replace(
        run=replace(run, method=method, model=model, num_blocks=num_blocks, start_from=""),
        teacher=replace(teacher, method=method),
        loop=replace(settings.loop, epochs=teacher.epochs, later_margin=0.0, pseudo_validation=0.0),
        step=replace(settings.step, learning_rate=teacher.learning_rate, **unused),
        loss=LossSettings(
            label_smoothing=loss.label_smoothing,
            consistency_cost=loss.consistency_cost,
            threshold=loss.threshold,
        ),
        method_settings={},
    )


def find_labels(
    settings: ExperimentSettings, fingerprint: str, peers: Iterable[Path]
) -> Path | None:
    """The pseudo-labels of one of the `peers` that had the same data and the same teacher."""
    wanted = _teacher_keys(settings)
    for peer in map(Workdir, peers):
        stored = reading.read_config(peer) if peer.pseudo_labels.exists() else None
        if stored and stored.data == fingerprint:
            is_usable = not plugins.is_untrusted(stored.settings.run.method)
            if is_usable and not differences(_teacher_keys(stored.settings), wanted):
                return peer.pseudo_labels
    return None


def _teacher_keys(settings: ExperimentSettings) -> dict[str, Any]:
    method = settings.teacher.method or registry.find(settings.run.method).teacher
    # Under a time budget, the student's epochs set the teacher's time.
    budget = {"student's epochs": settings.loop.epochs} if settings.run.minutes else {}
    return as_teacher(settings, method or "").values() | budget
