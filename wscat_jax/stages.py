"""Trains what one config asks for: the teacher, its pseudo-labels, and then the student."""

import dataclasses
import logging
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from wscat_jax import hosts, memory, methods, pseudo_labels, scores, steps, train
from wscat_jax.data.batches import Sampler
from wscat_jax.errors import UserError
from wscat_jax.models import Classifier, Network
from wscat_jax.prepare import Data
from wscat_jax.pseudo_labels import PseudoLabels
from wscat_jax.workdir import Workdir

log = logging.getLogger(__name__)


class Plan(NamedTuple):
    """The training that is left to do, checked before any of it starts."""

    student: train.Stage
    teacher: train.Stage | None = None
    pseudo: PseudoLabels | None = None  # Those that exist already, so that no teacher is needed.


def plan(config: ConfigDict, data: Data, workdir: Workdir) -> Plan:
    _check_batch_size(config.train.batch_size)
    student, unlabeled = _stage(config, data, "student", config.method), data.split.unlabeled
    teacher, own_file = student.recipe.method.teacher, config.data.pseudo_labels
    if not (teacher and len(unlabeled)):
        if own_file:
            cause = "no image is unlabelled" if teacher else f"{config.method} takes none"
            raise UserError(f"data.pseudo_labels is given, but {cause}.")
        return Plan(student)
    if workdir.pseudo_labels.exists() or own_file:
        path = workdir.pseudo_labels if workdir.pseudo_labels.exists() else Path(own_file)
        sizes = len(student.labels), len(data.class_names)
        return Plan(student, pseudo=pseudo_labels.read(path, unlabeled, *sizes))
    return Plan(student, _stage(config, data, "teacher", config.teacher.method or teacher))


def describe(plan: Plan) -> str:
    def line(stage: train.Stage) -> str:
        return (
            f"{stage.name.capitalize()}: {stage.method_name} with "
            f"{stage.recipe.network.architecture}, {stage.recipe.num_steps} steps of "
            f"{stage.sampler.num_labeled} labelled and {stage.sampler.num_unlabeled} unlabelled "
            "images"
        )

    recipe = plan.student.recipe
    return "\n".join(
        [
            f"Augmentation: shifts of up to {recipe.crop_padding} pixels, "
            + ("and mirroring (data.flip)" if recipe.flip else "no mirroring"),
            *([line(plan.teacher)] if plan.teacher else []),
            f"{line(plan.student)}, at epsilon {recipe.settings.epsilon:.4g}",
            f"Devices: {device_name()}" + (", with the images streamed" if recipe.streams else ""),
        ]
    )


def device_name() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def run(plan: Plan, data: Data, workdir: Workdir) -> tuple[Classifier, dict[str, Any]]:
    """Returns the trained student, and the facts of its training that belong in the results."""
    student, hidden, facts = plan.student, data.dataset.train.labels, {}
    pseudo = _teach(plan.teacher, data.split.unlabeled, workdir) if plan.teacher else plan.pseudo
    if pseudo:
        if hosts.is_leader() and not workdir.pseudo_labels.exists():
            pseudo.save(workdir.pseudo_labels)
        if (accuracy := pseudo.accuracy(hidden)) is not None:
            log.info("The pseudo-labels are %.1f%% correct.", accuracy)
            facts["pseudo_label_accuracy"] = accuracy
        student = _taught(student, pseudo)
    classifier, record, table = train.fit(student, workdir)
    if pseudo and facts and table is not None and student.recipe.relabel_rate:
        relabeled = pseudo._replace(probabilities=table[pseudo.rows])
        facts["relabeled_accuracy"] = relabeled.accuracy(hidden) or 0.0
    epoch_seconds = np.diff([0, *(epoch["seconds"] for epoch in record.history)])
    return classifier, {
        "device": device_name(),
        "train_seconds": (pseudo.seconds if pseudo else 0) + record.seconds,
        "epoch_seconds": float(np.median(epoch_seconds)),
        "best_epoch": record.best_epoch,
        "warnings": scores.collapse_warnings(record.history),
        **facts,
    }


def stage_seed(config: ConfigDict, name: str) -> int:
    """The student starts from other weights than its teacher, and sees other batches."""
    return int(np.random.SeedSequence([config.seed, name == "teacher"]).generate_state(1)[0])


def _check_batch_size(size: int) -> None:
    devices = jax.device_count()
    if size % devices:
        raise UserError(
            f"train.batch_size is {size}, which {devices} devices cannot share equally. Use a "
            f"multiple of {devices}, such as --config.train.batch_size={size + -size % devices}."
        )


def _teach(stage: train.Stage, rows: np.ndarray, workdir: Workdir) -> PseudoLabels:
    teacher, record, _ = train.fit(stage, workdir)
    start = time.monotonic()
    probabilities = train.label(teacher, stage.images, rows, stage.sampler.batch_size)
    return PseudoLabels(rows, probabilities, record.seconds + time.monotonic() - start)


def _taught(student: train.Stage, pseudo: PseudoLabels) -> train.Stage:
    """Fixed hard pseudo-labels simply join the labels. Others need a table on the devices."""
    if student.recipe.soft_labels or student.recipe.relabel_rate:
        table = np.zeros((len(student.labels), len(student.class_names)), np.float32)
        table[pseudo.rows] = pseudo.probabilities
        return student._replace(table=table)
    labels = student.labels.copy()
    labels[pseudo.rows] = pseudo.labels
    return student._replace(labels=labels)


def _stage(config: ConfigDict, data: Data, name: str, method: str) -> train.Stage:
    own = config.teacher if name == "teacher" else config.train
    model = own.get("model") or config.model
    split, seed, batch_size = data.split, stage_seed(config, name), config.train.batch_size
    images, labels = data.dataset.train
    steps_per_epoch = math.ceil(len(data.seen_rows) / batch_size)
    numbers = {**config.teacher, **config.train, "epsilon": config.epsilon}
    recipe = steps.Recipe(
        network=Network(model, len(data.class_names), data.mean, data.std),
        method=methods.METHODS[method],
        settings=methods.Settings(
            **{field.name: numbers[field.name] for field in dataclasses.fields(methods.Settings)}
        ),
        num_steps=own.epochs * steps_per_epoch,
        learning_rate=own.learning_rate,
        weight_decay=config.train.weight_decay,
        crop_padding=config.data.crop_padding,
        flip=config.data.flip,
        precision=steps.automatic_precision() if config.precision == "auto" else config.precision,
        soft_labels=config.train.soft_labels,
        relabel_rate=config.train.relabel_rate,
        relabel_threshold=config.train.relabel_threshold,
        streams=images.nbytes > config.data.device_gib * 2**30,
    )
    memory.check(recipe, data.dataset.image_shape, batch_size)
    share = config.train.unlabeled_share if recipe.method.uses_unlabeled else 0
    return train.Stage(
        name=name,
        method_name=method,
        recipe=recipe,
        sampler=Sampler(
            split.labeled, split.unlabeled, batch_size=batch_size, unlabeled_share=share, seed=seed
        ),
        steps_per_epoch=steps_per_epoch,
        validate_every=config.train.validate_every,
        seed=seed,
        images=images,
        labels=split.visible_labels(labels),
        validation=data.dataset.train.take(split.validation),
        class_names=data.class_names,
    )
