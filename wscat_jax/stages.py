"""Trains what one config asks for: the teacher, its pseudo-labels, and then the student."""

import functools
import logging
import math
import time
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from wscat_jax import files, methods, steps, train
from wscat_jax.data import sources, splits
from wscat_jax.data.batches import Sampler
from wscat_jax.data.dataset import UNLABELED, Dataset, channel_statistics
from wscat_jax.errors import UserError
from wscat_jax.models import Classifier, Network
from wscat_jax.workdir import Workdir

log = logging.getLogger(__name__)


class Data(NamedTuple):
    """A data set, as one config splits and normalises it."""

    dataset: Dataset
    split: splits.Split
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.dataset.class_names

    def fingerprint(self) -> str:
        return files.fingerprint(self.dataset.train)


def load_data(config: ConfigDict) -> Data:
    dataset = sources.load(config.data.name, config.data.path)
    images, labels = dataset.train
    mean, std = config.data.mean, config.data.std
    if not mean and not std:
        mean, std = channel_statistics(images)
    if not len(mean) == len(std) == images.shape[-1]:
        raise UserError(
            f"The images have {images.shape[-1]} channels, but data.mean has {len(mean)} values "
            f"and data.std {len(std)}. Leave both empty to take them from the data."
        )
    split = splits.split(
        labels,
        num_labeled=config.data.num_labeled,
        validation_share=config.data.validation_share,
        seed=config.seed,
    )
    return Data(dataset, split, mean, std)


def describe(config: ConfigDict, data: Data) -> str:
    dataset, split = data.dataset, data.split
    sampler = _sampler(config, split, methods.METHODS[config.method], config.seed)
    return (
        f"{config.method} with {config.model} at epsilon {config.epsilon:.4g}, on {device_name()}\n"
        f"Data: {len(dataset.class_names)} classes, images {dataset.train.images.shape[1:]}"
        f", mean {data.mean}, std {data.std}\n"
        f"Split: {len(split.labeled)} labelled, {len(split.unlabeled)} unlabelled, "
        f"{len(split.validation)} held out for validation, {len(dataset.test.labels)} for testing\n"
        f"Batch: {sampler.num_labeled} labelled and {sampler.num_unlabeled} unlabelled images"
    )


def device_name() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def check_batch_size(config: ConfigDict) -> None:
    size, devices = config.train.batch_size, jax.device_count()
    if size % devices:
        raise UserError(
            f"train.batch_size is {size}, which {devices} devices cannot share equally. Use a "
            f"multiple of {devices}, such as --config.train.batch_size={size + -size % devices}."
        )


def run(config: ConfigDict, data: Data, workdir: Workdir) -> tuple[Classifier, dict[str, Any]]:
    """Returns the trained student, and the facts of its training that belong in the results."""
    images, split = steps.replicate(data.dataset.train.images), data.split
    labels = split.visible_labels(data.dataset.train.labels)
    make_stage = functools.partial(_stage, config, data, images)
    teacher, facts, teacher_seconds = methods.METHODS[config.method].teacher, {}, 0.0
    if teacher and len(split.unlabeled):
        if not workdir.pseudo_labels.exists():
            stage = make_stage("teacher", teacher, labels)
            _teach(stage, split.unlabeled, config.train.batch_size, workdir)
        pseudo = files.read_arrays(workdir.pseudo_labels)
        labels[pseudo["rows"]], teacher_seconds = pseudo["labels"], float(pseudo["seconds"])
        facts = _pseudo_label_accuracy(pseudo["labels"], data.dataset.train.labels[pseudo["rows"]])
    student, record = train.fit(make_stage("student", config.method, labels), workdir)
    epoch_seconds = np.diff([0, *(epoch["seconds"] for epoch in record.history)])
    return student, {
        "device": device_name(),
        "train_seconds": teacher_seconds + record.seconds,
        "epoch_seconds": float(np.median(epoch_seconds)),
        "best_epoch": record.best_epoch,
        **facts,
    }


def stage_seed(config: ConfigDict, name: str) -> int:
    """The student starts from other weights than its teacher, and sees other batches."""
    return int(np.random.SeedSequence([config.seed, name == "teacher"]).generate_state(1)[0])


def _teach(stage: train.Stage, rows: np.ndarray, batch_size: int, workdir: Workdir) -> None:
    teacher, record = train.fit(stage, workdir)
    start = time.monotonic()
    probabilities = train.label(teacher, stage.images, rows, batch_size)
    pseudo_labels = {
        "rows": rows,
        "labels": probabilities.argmax(axis=-1).astype(np.int32),
        "probabilities": probabilities,
        "seconds": record.seconds + time.monotonic() - start,
    }
    files.write_arrays(workdir.pseudo_labels, pseudo_labels)


def _pseudo_label_accuracy(guesses: np.ndarray, hidden: np.ndarray) -> dict[str, float]:
    """The only use of the hidden labels, where the data has them. It is reported, nothing more."""
    known = hidden != UNLABELED
    if not known.any():
        return {}
    accuracy = 100 * float(np.mean(guesses[known] == hidden[known]))
    log.info("The teacher's pseudo-labels are %.1f%% correct.", accuracy)
    return {"pseudo_label_accuracy": accuracy}


def _sampler(config: ConfigDict, split: splits.Split, method: methods.Method, seed: int) -> Sampler:
    return Sampler(
        split.labeled,
        split.unlabeled,
        batch_size=config.train.batch_size,
        unlabeled_share=config.train.unlabeled_share if method.uses_unlabeled else 0,
        seed=seed,
    )


def _stage(
    config: ConfigDict, data: Data, images: jax.Array, name: str, method: str, labels: np.ndarray
) -> train.Stage:
    own = config.teacher if name == "teacher" else config.train
    seed = stage_seed(config, name)
    steps_per_epoch = math.ceil(len(labels) / config.train.batch_size)
    automatic = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    recipe = steps.Recipe(
        network=Network(config.model, len(data.class_names), data.mean, data.std),
        method=methods.METHODS[method],
        settings=_settings(config),
        num_steps=own.epochs * steps_per_epoch,
        learning_rate=own.learning_rate,
        weight_decay=config.train.weight_decay,
        crop_padding=config.data.crop_padding,
        flip=config.data.flip,
        precision=automatic if config.precision == "auto" else config.precision,
    )
    return train.Stage(
        name=name,
        recipe=recipe,
        sampler=_sampler(config, data.split, recipe.method, seed),
        steps_per_epoch=steps_per_epoch,
        seed=seed,
        images=images,
        labels=labels,
        validation=data.dataset.train.take(data.split.validation),
        class_names=data.class_names,
    )


def _settings(config: ConfigDict) -> methods.Settings:
    return methods.Settings(
        epsilon=config.epsilon,
        attack_steps=config.train.attack_steps,
        attack_step_share=config.train.attack_step_share,
        robust_weight=config.train.robust_weight,
        beta=config.train.beta,
        temperature=config.train.temperature,
        contrast=config.train.contrast,
        label_smoothing=config.train.label_smoothing,
        consistency_cost=config.teacher.consistency_cost,
    )
