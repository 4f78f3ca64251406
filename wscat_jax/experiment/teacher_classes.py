"""Finds out whether a run's teacher is a trained classifier, whose classes the run then takes."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

from wscat_jax.data.class_matching import match
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import Purpose
from wscat_jax.experiment.workdir import StoredConfig
from wscat_jax.methods import registry
from wscat_jax.models import external, hub, pretrained
from wscat_jax.settings import ExperimentSettings
from wscat_jax.teachers.classifier import input_shape
from wscat_jax.utils.errors import UserError

METHOD = "classifier"

log = logging.getLogger(__name__)


def load_data(
    settings: ExperimentSettings, before: StoredConfig | None, load: Callable[..., Data]
) -> tuple[ExperimentSettings, Data, Sequence[str]]:
    """The settings with their teacher's method, the data, and any classes to match it to.

    A run that has begun goes by what it has stored, so it needs no teacher to be opened.
    """
    teacher = dataclasses.replace(settings.teacher, method=METHOD)
    taught, name = settings._replace(teacher=teacher), settings.teacher.model
    if before:
        data = load(purpose=before.purpose)
        is_taught = before.settings.teacher.method == METHOD
        return taught if is_taught else settings, data, before.class_names
    if not registry.find(settings.run.method).teacher:
        return settings, load(), ()
    if not external.is_classifier(name):
        if settings.teacher.method == METHOD:
            raise UserError(f"teacher.model is {name!r}, but must name a trained classifier.")
        return settings, load(), ()
    data = load(purpose=Purpose.KNOWN_CLASSES)
    is_also_encoder = settings.teacher.method != METHOD and pretrained.is_vit(name)
    has_all_classes = set(range(len(data.class_names))) <= set(data.dataset.train.labels)
    if is_also_encoder and has_all_classes and not _fits(hub.class_names(name), data):
        log.info("%s has other classes than the data, so it serves without its head.", name)
        return settings, load(), ()
    model = external.load(name)
    shape = input_shape(model, data.test_originals(1), data.dataset.image_shape[-1])
    return taught, data, model.class_names(shape)


def _fits(of_model: Sequence[str], data: Data) -> bool:
    """Classes that are merely numbered from 0 would match the first ones of any larger model."""
    try:
        match(of_model, data.class_names, is_sorted=True)
    except UserError:
        return False
    return len(of_model) == len(data.class_names) or not data.class_names[0].isdecimal()
