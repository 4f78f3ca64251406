"""Finds out whether a run's teacher is a trained classifier, and checks it as an audit would."""

import logging
from collections.abc import Callable, Sequence

from wscat_jax.data.class_matching import match
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import DataContext, LoadMode
from wscat_jax.evaluation import chance
from wscat_jax.external import fitting, loading
from wscat_jax.external.loading import ExternalModel
from wscat_jax.methods import registry
from wscat_jax.models import pretrained, source
from wscat_jax.pipeline.resolved_run import Run
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils.errors import UserError

METHOD = "classifier"

log = logging.getLogger(__name__)


def load(
    settings: ExperimentSettings, load_data: Callable[..., Data]
) -> tuple[ExternalModel | None, Data]:
    """Returns a new run's classifier if it has one, and its data."""
    model = _find_classifier(settings, load_data)
    if model is None:
        for name in ("data.classes", "data.resize"):
            if settings.values()[name]:
                raise UserError(f"{name} is for a trained classifier, and this run has none.")
        return None, load_data(load_mode=LoadMode.TRAIN)
    model = fitting.with_classes(model, settings.data.classes)
    data = load_data(
        load_mode=LoadMode.KNOWN_CLASSES, context=DataContext(class_names=model.class_names)
    )
    data.check_testable()
    return _checked(model, data, settings), data


def reload(run: Run) -> ExternalModel:
    """Returns the classifier of a run that was stopped before it had its pseudo-labels."""
    teacher = run.source(run.settings.teacher.model, is_trained=True)
    model = loading.load(teacher, run.settings.stated_normalisation)
    return _checked(model._replace(class_names=run.data.class_names), run.data, run.settings)


def _find_classifier(
    settings: ExperimentSettings, load_data: Callable[..., Data]
) -> ExternalModel | None:
    """Loads `teacher.model` if it is a trained classifier, and no other teacher is stated."""
    method = settings.teacher.method
    is_other_stated = "teacher.method" in settings.stated and method not in ("", METHOD)
    if is_other_stated or not registry.find(settings.method).teacher:
        return None
    teacher = source.parse(settings.teacher.model or "")
    if method != METHOD and not settings.data.classes and _is_only_encoder(teacher, load_data):
        log.info("%s has other classes than the data, so it serves without its head.", teacher.name)
        return None
    model = loading.load_if_classifier(teacher, settings.stated_normalisation)
    if model is None and method == METHOD:
        raise UserError(f"teacher.model is {teacher.name!r}, but must name a trained classifier.")
    return model


def _checked(model: ExternalModel, data: Data, settings: ExperimentSettings) -> ExternalModel:
    """Returns the model fitted to the data, unless it is misread or could teach nothing.

    Test images serve only where there are no labelled training images.
    """
    model = fitting.with_resizing(model, data, settings.data.resize)
    model = fitting.with_logits(model, data)
    of_test = not (data.known_labels >= 0).any()
    answers = fitting.check_reading(model, data, settings, is_teacher=True, of_test=of_test)
    for warning in answers.warnings:
        log.warning("%s", warning)
    failure = chance.describe_failure(answers.predictions, answers.labels, len(model.class_names))
    if failure:
        raise UserError(f"The teacher {model.name} {failure}. Choose another.")
    return model


def _is_only_encoder(teacher: source.Source, load_data: Callable[..., Data]) -> bool:
    """Whether it is a ViT whose head is for other classes than those that the labels teach."""
    if not (loading.has_head(teacher) and pretrained.is_vit(teacher)):
        return False
    names = teacher.class_names()
    data = load_data(load_mode=LoadMode.KNOWN_CLASSES, context=DataContext(class_names=names))
    has_all_classes = set(range(len(data.class_names))) <= set(data.dataset.train.labels)
    return has_all_classes and not _fits(names, data)


def _fits(of_model: Sequence[str], data: Data) -> bool:
    """Classes that are merely numbered from 0 would match the first ones of any larger model."""
    try:
        match(of_model, data.class_names, is_sorted=True)
    except UserError:
        return False
    return len(of_model) == len(data.class_names) or not data.class_names[0].isdecimal()
