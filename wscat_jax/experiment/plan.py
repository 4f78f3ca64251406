"""The training that a run has left to do: its teacher's lesson, and then its student."""

import dataclasses
import functools
import logging
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from wscat_jax import teachers
from wscat_jax.data.prepared import Data
from wscat_jax.evaluation.evaluator import validate
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.methods import registry
from wscat_jax.models.classifier import Classifier, build_network
from wscat_jax.settings import Settings
from wscat_jax.teachers.pseudo_labels import PseudoLabels
from wscat_jax.training import devices, history, loop
from wscat_jax.training.sampler import Sampler
from wscat_jax.training.stage import Stage
from wscat_jax.training.state import Recipe
from wscat_jax.utils import hosts, keys
from wscat_jax.utils.errors import UserError, check_choice
from wscat_jax.utils.plugins import Plugins

log = logging.getLogger(__name__)


class Plan(NamedTuple):
    """It is checked before any of it starts."""

    student: Stage
    lesson: teachers.Lesson | None = None

    def describe(self) -> str:
        recipe = self.student.recipe
        return "\n".join(
            [
                f"Augmentation: shifts of up to {recipe.step.crop_padding} pixels, "
                + ("and mirroring (data.flip)" if recipe.step.flip else "no mirroring"),
                *([f"Teacher: {self.lesson.description}"] if self.lesson else []),
                f"Student: {self.student.describe()}, at epsilon {recipe.loss.epsilon:.4g}",
                f"Devices: {devices.describe()}" + ", with the images streamed" * recipe.streams,
            ]
        )


def make(settings: Settings, data: Data, workdir: Workdir, plugins: Plugins) -> Plan:
    method, own = settings.run.method, settings.teacher
    student = _stage("student", settings, data, workdir, plugins)
    usual_teacher = student.recipe.method.teacher
    if not (usual_teacher and len(data.split.unlabeled)):
        if own.pseudo_labels:
            cause = "no image is unlabelled" if usual_teacher else f"{method} takes none"
            raise UserError(f"data.pseudo_labels is given, but {cause}.")
        return Plan(student)

    def stage(method: str) -> Stage:
        return _stage("teacher", _as_teacher(settings, method), data, workdir, plugins)

    task = teachers.Task(data.visible, data.split.unlabeled, len(data.class_names), own, stage)
    if workdir.pseudo_labels.exists():
        return Plan(student, teachers.from_file(workdir.pseudo_labels, task))
    if own.pseudo_labels:
        return Plan(student, teachers.from_file(Path(own.pseudo_labels), task))
    check_choice("teacher", own.method or usual_teacher, teachers.TEACHERS)
    return Plan(student, teachers.TEACHERS[own.method or usual_teacher](task))


def follow(plan: Plan, hidden: np.ndarray, path: Path) -> tuple[Classifier, dict[str, Any]]:
    """Returns the trained student, and the facts of its training that belong in the results.

    Args:
        plan: what to do.
        hidden: all labels that the data has, which only score the pseudo-labels.
        path: where the pseudo-labels are kept.
    """
    student, pseudo, scored = plan.student, None, {}
    if plan.lesson:
        pseudo = plan.lesson.give()
        if hosts.is_leader() and not path.exists():
            pseudo.save(path)
        if (accuracy := pseudo.accuracy(hidden)) is not None:
            log.info("The pseudo-labels are %.1f%% correct.", accuracy)
            scored["pseudo_label_accuracy"] = accuracy
        student = _taught(student, pseudo)
    classifier, record, table = loop.train(student)
    if pseudo and table is not None and student.recipe.step.relabel_rate:
        relabeled = pseudo._replace(probabilities=table[pseudo.rows])
        if (accuracy := relabeled.accuracy(hidden)) is not None:
            scored["relabeled_accuracy"] = accuracy
    epoch_seconds = np.diff([0, *(epoch["seconds"] for epoch in record.history)])
    return classifier, {
        "device": devices.describe(),
        "train_seconds": (pseudo.seconds if pseudo else 0) + record.seconds,
        "epoch_seconds": float(np.median(epoch_seconds)),
        "best_epoch": record.best_epoch,
        "warnings": history.collapse_warnings(record.history),
        **scored,
    }


def stage_seed(seed: int, name: str) -> int:
    """The student starts from other weights than its teacher, and sees other batches."""
    return int(np.random.SeedSequence([seed, name == "teacher"]).generate_state(1)[0])


def _as_teacher(settings: Settings, method: str) -> Settings:
    """The teacher trains as the student would, but for the keys that it has of its own."""
    own = settings.teacher
    return settings._replace(
        run=dataclasses.replace(settings.run, method=method, model=own.model or settings.run.model),
        loop=dataclasses.replace(settings.loop, epochs=own.epochs),
        step=dataclasses.replace(settings.step, learning_rate=own.learning_rate),
    )


def _taught(student: Stage, pseudo: PseudoLabels) -> Stage:
    """Fixed hard pseudo-labels simply join the labels. Others need a table on the devices."""
    if student.recipe.step.soft_labels or student.recipe.step.relabel_rate:
        table = np.zeros((len(student.labels), len(student.class_names)), np.float32)
        table[pseudo.rows] = pseudo.probabilities
        return student._replace(table=table)
    labels = student.labels.copy()
    labels[pseudo.rows] = pseudo.labels
    return student._replace(labels=labels)


def _stage(name: str, settings: Settings, data: Data, workdir: Workdir, plugins: Plugins) -> Stage:
    run, feed, (images, labels) = settings.run, settings.loop, data.visible
    method, seed = registry.find(run.method, plugins), stage_seed(run.seed, name)
    own = keys.build(method.settings, settings.method_settings) if method.settings else None
    steps_per_epoch = math.ceil(len(data.seen_rows) / feed.batch_size)
    recipe = Recipe(
        network=build_network(
            run.model, len(data.class_names), data.normalisation, images.shape[1:], plugins
        ),
        method=method,
        loss=dataclasses.replace(settings.loss, own=own),
        step=settings.step,
        num_steps=feed.epochs * steps_per_epoch,
        streams=images.nbytes > feed.device_gib * 2**30,
    )
    sampler = Sampler(
        data.split.labeled,
        data.split.unlabeled,
        batch_size=feed.batch_size,
        unlabeled_share=feed.unlabeled_share if method.teacher or method.uses_unlabeled else 0,
        seed=seed,
    )
    stage = Stage(
        name=name,
        method_name=run.method,
        recipe=recipe,
        sampler=sampler,
        steps_per_epoch=steps_per_epoch,
        seed=seed,
        images=images,
        labels=labels,
        class_names=data.class_names,
        validate=functools.partial(
            validate,
            examples=data.validation,
            epsilon=settings.loss.epsilon if method.adversarial else None,
            seed=seed,
            batch_size=feed.batch_size // jax.process_count(),
        ),
        validate_every=feed.validate_every,
        storage=workdir.storage(name),
    )
    stage.check()
    return stage
