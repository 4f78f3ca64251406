"""Finds out whether a new run's teacher is a trained classifier, whose classes the run takes."""

import logging
from collections.abc import Callable, Sequence

from wscat_jax.data.class_matching import match
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import Purpose
from wscat_jax.methods import registry
from wscat_jax.models import external, pretrained, source
from wscat_jax.models.external import ExternalModel
from wscat_jax.settings import ExperimentSettings
from wscat_jax.teachers.classifier import input_shape
from wscat_jax.utils.errors import UserError

METHOD = "classifier"

log = logging.getLogger(__name__)


def load(
    settings: ExperimentSettings, load_data: Callable[..., Data]
) -> tuple[ExternalModel | None, Data, Sequence[str]]:
    """The classifier if there is one, the data, and the classifier's classes."""
    teacher = source.parse(settings.teacher.model or "")
    is_wanted = settings.teacher.method == METHOD
    if not registry.find(settings.method).teacher:
        return None, load_data(purpose=Purpose.TRAIN), ()
    if not is_wanted and external.has_head(teacher) and pretrained.is_vit(teacher):
        data = load_data(purpose=Purpose.KNOWN_CLASSES)
        has_all_classes = set(range(len(data.class_names))) <= set(data.dataset.train.labels)
        if has_all_classes and not _fits(teacher.class_names(), data):
            log.info(
                "%s has other classes than the data, so it serves without its head.", teacher.name
            )
            return None, load_data(purpose=Purpose.TRAIN), ()
    if not (model := external.load_if_classifier(teacher)):
        if is_wanted:
            raise UserError(
                f"teacher.model is {teacher.name!r}, but must name a trained classifier."
            )
        return None, load_data(purpose=Purpose.TRAIN), ()
    data = load_data(purpose=Purpose.KNOWN_CLASSES)
    shape = input_shape(model, data.test_originals(1), data.dataset.image_shape[-1])
    return model, data, model.class_names(shape)


def _fits(of_model: Sequence[str], data: Data) -> bool:
    """Classes that are merely numbered from 0 would match the first ones of any larger model."""
    try:
        match(of_model, data.class_names, is_sorted=True)
    except UserError:
        return False
    return len(of_model) == len(data.class_names) or not data.class_names[0].isdecimal()
