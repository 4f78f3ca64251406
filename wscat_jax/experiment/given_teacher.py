"""Finds out whether a run's teacher is a trained classifier, and checks it as an audit would."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from wscat_jax.attacks.batching import Batcher
from wscat_jax.data.class_matching import match
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import Known, Purpose
from wscat_jax.evaluation import model_check
from wscat_jax.experiment import given_model
from wscat_jax.experiment.resolved_run import Run
from wscat_jax.methods import registry
from wscat_jax.models import external, pretrained, source
from wscat_jax.models.external import ExternalModel, Normalisation
from wscat_jax.results import accuracy_interval
from wscat_jax.settings import ExperimentSettings
from wscat_jax.teachers.classifier import input_shape, resized
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.pixels import to_float

METHOD = "classifier"
SIZE_ADVICE = "images of {0} x {0}, as its attribute image_shape or its image processor can state"

log = logging.getLogger(__name__)


def load(
    settings: ExperimentSettings, load_data: Callable[..., Data], stated: Normalisation | None
) -> tuple[ExternalModel | None, Data]:
    """A new run's classifier if there is one, and its data."""
    teacher = source.parse(settings.teacher.model or "")
    has_teacher, is_wanted = (
        registry.find(settings.method).teacher,
        settings.teacher.method == METHOD,
    )
    if (
        has_teacher
        and not (is_wanted or settings.data.classes)
        and _is_only_encoder(teacher, load_data)
    ):
        log.info("%s has other classes than the data, so it serves without its head.", teacher.name)
        return None, load_data(purpose=Purpose.TRAIN)
    if not (
        model := has_teacher
        and external.load_if_classifier(teacher, _normalisation(settings, stated))
    ):
        if has_teacher and is_wanted:
            raise UserError(
                f"teacher.model is {teacher.name!r}, but must name a trained classifier."
            )
        if settings.data.classes:
            raise UserError("data.classes is for a trained classifier, and this run has none.")
        return None, load_data(purpose=Purpose.TRAIN)
    model = given_model.with_classes(model, settings.data.classes)
    data = load_data(purpose=Purpose.KNOWN_CLASSES, known=Known(class_names=model.class_names))
    data.check_testable()
    model = given_model.with_logits(model, data)
    _check(model, data.with_classes(model.class_names), settings)
    return model, data


def reload(run: Run, stated: Normalisation | None) -> ExternalModel:
    """The classifier of a run that was stopped before it had its pseudo-labels."""
    teacher = run.source(run.settings.teacher.model, is_trained=True)
    model = external.load(teacher, _normalisation(run.settings, stated))
    model = given_model.with_logits(model._replace(class_names=run.data.class_names), run.data)
    _check(model, run.data, run.settings)
    return model


def _normalisation(
    settings: ExperimentSettings, stated: Normalisation | None
) -> Normalisation | None:
    """`custom` has none of its own, so any that it holds is the user's."""
    data = settings.data
    return stated or ((data.mean, data.std) if data.mean and data.name == "custom" else None)


def _check(model: ExternalModel, data: Data, settings: ExperimentSettings) -> None:
    """It needs no gradient. Test images serve only where there are no labelled training images."""
    sample = given_model.sample(model, data, of_test=not (data.known_labels >= 0).any())
    shape = input_shape(model, sample.originals, data.dataset.image_shape[-1])
    images = to_float(np.stack([*resized(model, sample.originals[:8], shape)]))
    model_check.check_fixed(model.logits_fn, Batcher(model.logits_fn, shape), images)
    predicted = given_model.check_reading(
        model, data, sample, is_order_stated=bool(settings.data.classes), size_advice=SIZE_ADVICE
    )
    classes = np.unique(sample.labels)
    accuracy = 100 * np.mean([np.mean(predicted[sample.labels == c] == c) for c in classes])
    (low, high), chance = accuracy_interval(accuracy, len(predicted)), 100 / max(len(classes), 2)
    if low <= chance and high < (100 + chance) / 2:
        raise UserError(
            f"The teacher {model.name} is right on {accuracy:.1f}% of {len(predicted)} labelled "
            f"images, by the mean over the classes, where a guess gets {chance:.1f}%. Check its "
            "normalisation (data.mean, data.std) and its classes (data.classes), or choose another."
        )


def _is_only_encoder(teacher: source.Source, load_data: Callable[..., Data]) -> bool:
    """Whether it is a ViT whose head is for other classes than those that the labels teach."""
    if not (external.has_head(teacher) and pretrained.is_vit(teacher)):
        return False
    names = teacher.class_names()
    data = load_data(purpose=Purpose.KNOWN_CLASSES, known=Known(class_names=names))
    has_all_classes = set(range(len(data.class_names))) <= set(data.dataset.train.labels)
    return has_all_classes and not _fits(names, data)


def _fits(of_model: Sequence[str], data: Data) -> bool:
    """Classes that are merely numbered from 0 would match the first ones of any larger model."""
    try:
        match(of_model, data.class_names, is_sorted=True)
    except UserError:
        return False
    return len(of_model) == len(data.class_names) or not data.class_names[0].isdecimal()
