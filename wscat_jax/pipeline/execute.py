"""Carries out a plan: compiles its stages, trains the teacher, and then trains the student."""

import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from wscat_jax.models import Classifier
from wscat_jax.pipeline import distillation, label_tables, time_budget, unread_keys
from wscat_jax.pipeline.plan import Plan
from wscat_jax.pipeline.stages import labeled_targets, with_pseudo_labels
from wscat_jax.pipeline.time_budget import TimedStage
from wscat_jax.results import RunInfo
from wscat_jax.runtime import hosts
from wscat_jax.teachers import label_review
from wscat_jax.teachers.label_review import TeacherScore
from wscat_jax.teachers.pseudo_labels import PseudoLabels
from wscat_jax.training import devices, history, loop
from wscat_jax.training.profiling import profile_step
from wscat_jax.training.stage import Duration, Targets
from wscat_jax.utils import files

log = logging.getLogger(__name__)


class TrainedModel(NamedTuple):
    """The student after one of its epochs, with the record of its training."""

    classifier: Classifier
    info: RunInfo


def compile_stages(plan: Plan) -> list[TimedStage]:
    """Compiles the step of each stage, and returns the stages with their timings.

    A step that the devices cannot hold is refused here, before anything trains. Steps are timed
    only if the plan has a time budget.
    """
    timed_stages = []
    for stage in plan.stages:
        if stage is plan.student:
            targets = _placeholder_targets(plan)
        else:
            targets = labeled_targets(plan.run.data)
        log.info("Compiling the %s's step.", stage.name)
        start = time.monotonic()
        timing = profile_step(stage, targets, time_budget.timing_seconds(plan.minutes))
        timed_stages.append(TimedStage(stage, timing, setup_seconds=time.monotonic() - start))
    return timed_stages


def train_stages(
    plan: Plan, timed_stages: Sequence[TimedStage], on_labeled: Callable[[], None]
) -> tuple[TrainedModel, TrainedModel]:
    """Trains the teacher and the student, and returns the student's best epoch and its last one.

    Each stage resumes from its last checkpoint. The pseudo-labels are saved between the two.

    Args:
        plan: what to train.
        timed_stages: the result of `compile_stages` for this plan.
        on_labeled: is called once any pseudo-labels are saved, before the student trains.
    """
    teacher, data = plan.teacher, plan.run.data

    # Work that has no steps to scale goes first, and the stages share the time that is left.
    pseudo = None
    if teacher and not teacher.stage:
        pseudo = teacher.pseudo_label()
    start = time.monotonic()
    teacher_features = None
    if plan.encoder:
        teacher_features = distillation.centered_features(plan.encoder, data, plan.student)
    encoding_seconds = time.monotonic() - start
    labeling_seconds = pseudo.seconds if pseudo else 0
    num_steps = _steps_by_stage(plan, timed_stages, encoding_seconds + labeling_seconds)
    setup_seconds = {timed.stage.name: timed.setup_seconds for timed in timed_stages}

    if teacher and teacher.stage:
        pseudo = teacher.pseudo_label(Duration(num_steps["teacher"], setup_seconds["teacher"]))
    teacher_score = TeacherScore()
    if pseudo:
        label_tables.save(pseudo, data, plan.run.workdir)
        teacher_score = label_review.score(pseudo, data.known_labels)
        accuracy = pseudo.accuracy(data.dataset.train.labels)
        if accuracy is not None:
            log.info("The pseudo-labels are %.1f%% correct.", accuracy)
    on_labeled()

    targets = _student_targets(plan, pseudo, teacher_features)
    duration = Duration(num_steps["student"], setup_seconds["student"] + encoding_seconds)
    trained = loop.train(plan.student, targets, duration)
    info = _run_info(plan, trained, targets, pseudo, teacher_score)
    last_epoch = trained.loop_state.history[-1]
    last_info = dataclasses.replace(
        info, last_epoch=last_epoch["epoch"], validation_accuracy=last_epoch["val_natural"]
    )
    return TrainedModel(trained.classifier, info), TrainedModel(trained.last_classifier, last_info)


def _student_targets(
    plan: Plan, pseudo: PseudoLabels | None, teacher_features: np.ndarray | None
) -> Targets:
    """Returns the student's targets: the true labels, with any pseudo-labels and features."""
    targets = labeled_targets(plan.run.data)._replace(teacher_features=teacher_features)
    return with_pseudo_labels(targets, pseudo, plan.student) if pseudo else targets


def _placeholder_targets(plan: Plan) -> Targets:
    """Returns targets with the shapes of the student's real ones, which do not exist yet."""
    data = plan.run.data
    pseudo = None
    if plan.teacher:
        rows, num_classes = data.split.unlabeled, len(data.class_names)
        uniform = np.broadcast_to(1 / num_classes, (len(rows), num_classes))
        pseudo = PseudoLabels(rows, uniform, seconds=0)
    teacher_features = None
    if plan.encoder:
        teacher_features = distillation.zero_features(plan.encoder, plan.student)
    return _student_targets(plan, pseudo, teacher_features)


def _steps_by_stage(
    plan: Plan, timed_stages: Sequence[TimedStage], seconds_spent: float
) -> dict[str, int]:
    """Returns each stage's number of steps. Under a time budget, it stores them for a resume."""
    if not plan.minutes:
        return {stage.name: stage.planned_steps for stage in plan.stages}
    num_steps = time_budget.fit(timed_stages, plan.minutes, seconds_spent)
    if hosts.is_leader():
        files.write_json(plan.run.workdir.steps, {"steps": num_steps})
    return num_steps


def _run_info(
    plan: Plan,
    trained: loop.Trained,
    targets: Targets,
    pseudo: PseudoLabels | None,
    teacher_score: TeacherScore,
) -> RunInfo:
    """Returns the record of how the student was trained, for `training.json`."""
    settings, data, student = plan.run.settings, plan.run.data, plan.student
    state = trained.loop_state

    # Labels that were hidden from training may score the pseudo-labels, which chooses nothing.
    hidden_labels = data.dataset.train.labels
    relabeled_accuracy = None
    if pseudo and settings.train.relabel_rate and trained.pseudo_label_probs is not None:
        relabeled = pseudo._replace(probabilities=trained.pseudo_label_probs[pseudo.rows])
        relabeled_accuracy = relabeled.accuracy(hidden_labels)

    outside_data = [
        plan.parent_outside_data,
        pseudo.outside_data if pseudo else None,
        settings.data.extra if student.extra else None,
        *plan.pretrained_models,
    ]
    epoch_seconds = np.diff([0, *(epoch["seconds"] for epoch in state.history)])
    return RunInfo(
        method=student.method_name,
        model=trained.classifier.network.architecture,
        dataset=settings.data.name,
        num_labeled=data.num_labeled,
        num_unlabeled=data.num_unlabeled,
        num_views=student.num_views or None,
        num_extra=len(student.extra.rows) if student.extra else None,
        label_sources=data.label_sources or None,
        uses_unlabeled=student.sampler.num_unlabeled > 0 and data.num_unlabeled > 0,
        adversarial_training=student.spec.method.adversarial,
        outside_data=_join_sources(outside_data),
        started_from=str(plan.parent) if plan.parent else None,
        device=devices.describe(),
        train_seconds=(pseudo.seconds if pseudo else 0) + state.seconds,
        epoch_seconds=float(np.median(epoch_seconds)),
        best_epoch=state.best_epoch,
        validation_accuracy=state.history[state.best_epoch - 1]["val_natural"],
        validation_num_images=len(targets.validation.labels),
        teacher_accuracy=teacher_score.accuracy,
        teacher_num_images=teacher_score.num_images,
        pseudo_label_accuracy=pseudo.accuracy(hidden_labels) if pseudo else None,
        relabeled_accuracy=relabeled_accuracy,
        unread_keys=unread_keys.find(settings),
        warnings=[*teacher_score.warnings, *history.overfitting_warnings(state.history)],
    )


def _join_sources(sources: Sequence[str | None]) -> str | None:
    """Returns the public names of models and files, each once, joined by " and ".

    A source may itself be such a list. If there is no source, the result is None.
    """
    names: list[str] = []
    for source in sources:
        if source:
            names += files.public_name(source).split(" and ")
    return " and ".join(dict.fromkeys(names)) or None
