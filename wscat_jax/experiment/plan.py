"""The training that a run has left to do: its teacher's lesson, and then its student."""

import dataclasses
import functools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from wscat_jax import teachers
from wscat_jax.data import splits
from wscat_jax.data.dataset import Examples
from wscat_jax.data.prepared import Data
from wscat_jax.evaluation.evaluator import validate
from wscat_jax.experiment import earlier, pacing, sharing
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.methods import registry
from wscat_jax.models.classifier import Classifier, build_network
from wscat_jax.settings import Settings
from wscat_jax.teachers import advice
from wscat_jax.teachers.pseudo_labels import PseudoLabels
from wscat_jax.training import devices, history, loop
from wscat_jax.training.sampler import Sampler
from wscat_jax.training.stage import Stage
from wscat_jax.training.state import Recipe
from wscat_jax.utils import files, hosts, keys
from wscat_jax.utils.errors import UserError, check_choice
from wscat_jax.utils.plugins import Plugins

log = logging.getLogger(__name__)


class Plan(NamedTuple):
    """It is checked before any of it starts."""

    student: Stage
    lesson: teachers.Lesson | None
    inherited: dict[str, Any]  # Facts for the results, from the run that the student starts from.
    minutes: float  # A time budget that has not been shared out yet, or 0.

    def describe(self) -> str:
        recipe, start = self.student.recipe, self.inherited.get("started_from")
        return "\n".join(
            [
                f"Augmentation: shifts of up to {recipe.step.crop_padding} pixels, "
                + ("and mirroring (data.flip)" if recipe.step.flip else "no mirroring"),
                *([f"Teacher: {self.lesson.description}"] if self.lesson else []),
                f"Student: {self.student.describe()}, at epsilon {recipe.loss.epsilon:.4g}"
                + (f", from the weights of {start}" if start else ""),
                f"Devices: {devices.describe()}" + ", with the images streamed" * recipe.streams,
            ]
        )


def make(
    settings: Settings, data: Data, workdir: Workdir, plugins: Plugins, peers: Sequence[Path] = ()
) -> Plan:
    """`peers` are other runs. If one has had this run's teacher, its pseudo-labels are taken."""
    student = _stage("student", settings, data, workdir, plugins)
    inherited: dict[str, Any] = {}
    if path := settings.run.start_from:
        start, inherited = earlier.start(path, student.recipe.network, data, plugins)
        loss = dataclasses.replace(student.recipe.loss, epsilon_ramp=0.0)
        student = student._replace(
            recipe=dataclasses.replace(student.recipe, loss=loss), start=start
        )
    lesson = _lesson(student.recipe.method.teacher, settings, data, workdir, plugins, peers)
    return Plan(student, lesson, inherited, 0 if workdir.steps.exists() else settings.run.minutes)


def _lesson(
    usual_teacher: str | None,
    settings: Settings,
    data: Data,
    workdir: Workdir,
    plugins: Plugins,
    peers: Sequence[Path],
) -> teachers.Lesson | None:
    method, own = settings.run.method, settings.teacher
    if not (usual_teacher and len(data.split.unlabeled)):
        if own.pseudo_labels:
            cause = "no image is unlabelled" if usual_teacher else f"{method} takes none"
            raise UserError(f"data.pseudo_labels is given, but {cause}.")
        return None

    def stage(method: str) -> Stage:
        return _stage("teacher", sharing.as_teacher(settings, method), data, workdir, plugins)

    task = teachers.Task(
        examples=data.visible,
        originals=data.originals,
        every_label=data.every_label,
        rows=data.split.unlabeled,
        num_classes=len(data.class_names),
        seed=stage_seed(settings.run.seed, "teacher"),
        settings=own,
        stage=stage,
    )
    if workdir.pseudo_labels.exists():
        return teachers.from_file(workdir.pseudo_labels, task)
    if own.pseudo_labels:
        return teachers.from_file(files.run_path(own.pseudo_labels), task)
    if shared := sharing.find_labels(settings, data.fingerprint, peers, plugins):
        return teachers.from_file(shared, task)
    check_choice("teacher", own.method or usual_teacher, teachers.TEACHERS)
    return teachers.TEACHERS[own.method or usual_teacher](task)


def rehearse(plan: Plan, data: Data) -> list[pacing.Paced]:
    """The stages that are left, with their pace. Blank pseudo-labels stand in for the teacher's."""
    if not plan.lesson:
        return pacing.time_stages([plan.student], plan.minutes)
    rows, num_classes = data.split.unlabeled, len(data.class_names)
    blank = PseudoLabels(rows, np.broadcast_to(1 / num_classes, (len(rows), num_classes)), 0)
    stages = [plan.lesson.stage, _taught(plan.student, blank)]
    return pacing.time_stages([stage for stage in stages if stage], plan.minutes)


def follow(
    plan: Plan, timed: list[pacing.Paced], data: Data, workdir: Workdir
) -> tuple[Classifier, dict[str, Any]]:
    """Returns the trained student, and the facts of its training that belong in the results."""
    lesson, pseudo, scored = plan.lesson, None, dict(plan.inherited)
    hidden = data.dataset.train.labels  # They only score the pseudo-labels.
    warnings = [*scored.pop("warnings", ())]
    if plan.minutes:
        if lesson and not lesson.stage:  # It takes what it takes, and the student gets the rest.
            pseudo = lesson.give()
        timed = pacing.fit(timed, plan.minutes, pseudo.seconds if pseudo else 0, workdir)
    log.info("%s", pacing.forecast(timed, workdir))
    *teacher, rehearsed = (one.stage for one in timed)
    student = plan.student._replace(
        num_steps=rehearsed.num_steps, seconds_spent=rehearsed.seconds_spent
    )
    if lesson:
        pseudo = pseudo or lesson.give(*teacher)
        if hosts.is_leader():
            _keep(pseudo, data, workdir)
        scored |= advice.facts(pseudo, data.every_label)
        warnings += advice.announce(scored, len(data.class_names))
        if (accuracy := pseudo.accuracy(hidden)) is not None:
            log.info("The pseudo-labels are %.1f%% correct.", accuracy)
            scored["pseudo_label_accuracy"] = accuracy
        student = _taught(student, pseudo)
    if plan.minutes:  # A run that is resumed keeps the length that it has stored.
        course = pacing.Course(timed[-1], plan.minutes, pseudo.seconds if pseudo else 0, workdir)
        student = student._replace(course=course)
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
        "warnings": warnings + history.collapse_warnings(record.history),
        **scored,
    }


def stage_seed(seed: int, name: str) -> int:
    """The student starts from other weights than its teacher, and sees other batches."""
    return int(np.random.SeedSequence([seed, name == "teacher"]).generate_state(1)[0])


def _keep(pseudo: PseudoLabels, data: Data, workdir: Workdir) -> None:
    """Stores the teacher's work. A table that exists stays, since the user may be filling it in."""
    if not workdir.pseudo_labels.exists():
        pseudo.save(workdir.pseudo_labels)
    names = data.class_names, data.dataset.file_names
    tables = {workdir.to_label: advice.to_label(pseudo, *names)}
    if pseudo.check:
        tables[workdir.doubtful_labels] = advice.doubtful(pseudo.check, data.every_label, *names)
    for path, table in tables.items():
        if not path.exists():  # With the mark by which spreadsheets know UTF-8.
            files.write_bytes(path, table.encode("utf-8-sig"))


def _taught(student: Stage, pseudo: PseudoLabels) -> Stage:
    """Fixed hard pseudo-labels simply join the labels. Others need a table on the devices."""
    held_out = ~np.isin(pseudo.rows, student.sampler.unlabeled)
    if held_out.any():
        more = student.images[pseudo.rows[held_out]], pseudo.labels[held_out]
        both = map(np.concatenate, zip(student.validation, more, strict=True))
        student = student._replace(validation=Examples(*both))
    if student.recipe.step.soft_labels or student.recipe.step.relabel_rate:
        table = np.zeros((len(student.labels), len(student.class_names)), np.float32)
        table[pseudo.rows] = pseudo.softened(student.recipe.step.label_temperature)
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
        streams=images.nbytes > feed.device_gib * 2**30,
    )
    sampler = Sampler(
        data.split.labeled,
        splits.without_share(
            data.split.unlabeled, feed.pseudo_validation * bool(method.teacher), seed
        ),
        batch_size=feed.batch_size,
        unlabeled_share=feed.unlabeled_share if method.teacher or method.uses_unlabeled else 0,
        seed=seed,
    )
    stage = Stage(
        name=name,
        method_name=run.method,
        recipe=recipe,
        sampler=sampler,
        num_steps=pacing.stored_steps(workdir).get(name, feed.epochs * steps_per_epoch),
        steps_per_epoch=steps_per_epoch,
        seed=seed,
        images=images,
        labels=labels,
        class_names=data.class_names,
        validation=data.validation,
        validate=functools.partial(
            validate,
            epsilon=settings.loss.epsilon if method.adversarial else None,
            seed=seed,
            batch_size=feed.batch_size // jax.process_count(),
        ),
        validate_every=feed.validate_every,
        later_margin=feed.later_margin,
        storage=workdir.storage(name),
    )
    stage.check()
    return stage
