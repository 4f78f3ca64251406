"""Finds out whether a run's teacher is an external model, and if so has `external/` load it."""

import logging
from collections.abc import Callable, Sequence

from wscat_jax import external
from wscat_jax.data.class_matching import match
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import DataContext, LoadMode
from wscat_jax.external import ExternalModel, loading
from wscat_jax.methods import registry
from wscat_jax.models import pretrained, source
from wscat_jax.pipeline.run import Run
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils.errors import UserError

# The value of `teacher.method` for a teacher that is an external model.
TEACHER_METHOD = "classifier"

log = logging.getLogger(__name__)


def load(
    settings: ExperimentSettings, load_data: Callable[..., Data]
) -> tuple[ExternalModel | None, Data]:
    """Returns the checked external model that teaches a new run, or None, and the run's data.

    Args:
        settings: the run's settings.
        load_data: returns the data, given the keywords `load_mode` and, optionally, `context`.
            With an external teacher, the data takes its classes from that model.
    """

    def load_data_for(class_names: Sequence[str]) -> Data:
        context = DataContext(class_names=class_names)
        return load_data(load_mode=LoadMode.KNOWN_CLASSES, context=context)

    checked = _load_if_external(settings, load_data_for)
    if checked is None:
        _refuse_keys_of_external_teacher(settings)
        return None, load_data(load_mode=LoadMode.TRAIN)
    _log_warnings(checked)
    return checked.model, checked.data


def reload(run: Run) -> ExternalModel:
    """Loads and checks the external teacher of a run that stopped before it had pseudo-labels."""
    checked = external.load_checked(
        run.source(run.settings.teacher.model, is_trained=True),
        run.settings,
        lambda _class_names: run.data,  # The run has loaded its data already.
        external.Role.TEACHER,
        stored_class_names=run.data.class_names,
    )
    _log_warnings(checked)
    return checked.model


def _load_if_external(
    settings: ExperimentSettings, load_data_for: Callable[[Sequence[str]], Data]
) -> external.CheckedModel | None:
    """Returns `teacher.model`, loaded and checked, if it is to teach as a trained classifier.

    The result is None if the method takes no teacher, if the user has stated another kind of
    teacher, or if `teacher.model` is an encoder or an untrained network. In that last case, a
    `teacher.method` of "classifier" is refused.
    """
    teacher_method = settings.teacher.method
    is_other_method = teacher_method not in ("", TEACHER_METHOD)
    is_other_stated = is_other_method and "teacher.method" in settings.stated
    if is_other_stated or not registry.find(settings.method).teacher:
        return None
    teacher = source.parse(settings.teacher.model or "")
    may_be_encoder = teacher_method != TEACHER_METHOD and not settings.data.classes
    if may_be_encoder and _is_vit_for_other_classes(teacher, load_data_for):
        log.info("%s has other classes than the data, so it serves without its head.", teacher.name)
        return None
    try:
        return external.load_checked(teacher, settings, load_data_for, external.Role.TEACHER)
    except external.NotAClassifier:
        if teacher_method == TEACHER_METHOD:
            raise
        return None


def _is_vit_for_other_classes(
    teacher: source.Source, load_data_for: Callable[[Sequence[str]], Data]
) -> bool:
    """Returns whether the teacher is a ViT that should serve as an encoder, without its head.

    That is so if its head is for other classes than the data's, and each class of the data has a
    labelled training image for a new head to learn from.
    """
    if not (loading.has_head(teacher) and pretrained.is_vit(teacher)):
        return False
    model_classes = teacher.class_names()
    data = load_data_for(model_classes)
    is_every_class_labeled = set(range(len(data.class_names))) <= set(data.dataset.train.labels)
    return is_every_class_labeled and not _classes_match(model_classes, data.class_names)


def _classes_match(model_classes: Sequence[str], data_classes: Sequence[str]) -> bool:
    """Returns whether each of the data's classes can be matched to one of the model's.

    Classes that are merely numbered from 0 would match the first ones of any larger model. So they
    match only a model with just as many classes.
    """
    try:
        match(model_classes, data_classes, is_sorted=True)
    except UserError:
        return False
    return len(model_classes) == len(data_classes) or not data_classes[0].isdecimal()


def _refuse_keys_of_external_teacher(settings: ExperimentSettings) -> None:
    """Refuses `data.classes` and `data.resize`, which mean nothing without an external teacher."""
    values = {"data.classes": settings.data.classes, "data.resize": settings.data.resize}
    for key, value in values.items():
        if value:
            raise UserError(
                f"{key} is for a trained classifier, and this run has none. Leave the key out, or "
                "name a trained classifier in teacher.model."
            )


def _log_warnings(checked: external.CheckedModel) -> None:
    """Logs the doubts that the checks have left about the teacher."""
    for warning in checked.warnings:
        log.warning("%s", warning)
