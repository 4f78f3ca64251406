"""The one way from an external model's source, the settings and the data to a checked model."""

import contextlib
import enum
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from wscat_jax.attacks.random_model import WithDefaultKey
from wscat_jax.data.class_matching import stated_classes
from wscat_jax.data.prepared import Data
from wscat_jax.evaluation import chance
from wscat_jax.external import checks, loading, logits, preprocessing
from wscat_jax.external.loading import ExternalModel
from wscat_jax.external.verdict import Verdict
from wscat_jax.models.source import Source
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils.errors import UserError

# Makes a context manager for a model that has been loaded and is about to be checked.
RefusalHandler = Callable[[ExternalModel], contextlib.AbstractContextManager[object]]

log = logging.getLogger(__name__)


class Role(enum.Enum):
    """What an external model is loaded for."""

    AUDIT = enum.auto()  # It is attacked on the test images.
    TEACHER = enum.auto()  # It labels the training images.


class CheckedModel(NamedTuple):
    """An external model that has passed the checks, with the data that it was checked on.

    Attributes:
        model: the model, which gives logits and has a class name for each.
        data: the data as it was loaded. Its labels still number the data's own classes, and
            `data.with_classes(model.class_names)` makes them number the model's logits.
        warnings: the doubts that did not suffice to refuse the model. The caller reports them.
        test_images: for an audit, all test images at the model's size, as uint8 [N, H, W, C].
            For a teacher it is None.
    """

    model: ExternalModel
    data: Data
    warnings: Sequence[str]
    test_images: np.ndarray | None


class NotAClassifier(UserError):
    """A teacher's source is a bare encoder or an untrained network, and no trained classifier."""


def load_checked(
    source: Source,
    settings: ExperimentSettings,
    load_data: Callable[[Sequence[str]], Data],
    role: Role,
    *,
    stored_class_names: Sequence[str] = (),
    on_refusal: RefusalHandler = contextlib.nullcontext,
) -> CheckedModel:
    """Loads an external model and its data, and returns both once the model has passed the checks.

    Args:
        source: where the model comes from.
        settings: hold the classes, resizing and normalisation that the user has stated, which
            replace the model's own.
        load_data: returns the data for a model with the given class names, which are empty if the
            model names none. It is a function because those names shape how the data is loaded.
        role: what the model is for. A model to audit must have a gradient if an attack needs one,
            and may be random under `eval.eot_samples`. A teacher must be better than chance.
        stored_class_names: for a run that resumes, the names that it has given this model's
            logits. They take the place of the model's own and of `data.classes`.
        on_refusal: makes the context manager in which the data is loaded and the model is checked.
            An audit uses it to remove the results of a model that has changed and is now refused.

    Raises:
        NotAClassifier: if the teacher of a new run is no trained classifier.
        UserError: if the model cannot be loaded, does not fit the data, or may be read wrongly.
    """
    if role is Role.AUDIT:
        _refuse_conflicting_keys(settings)
    if role is Role.TEACHER and not stored_class_names:
        model = _load_new_teacher(source, settings)
    else:
        model = loading.load(source, settings.stated_normalisation)
    if stored_class_names:
        model = model._replace(class_names=stored_class_names)
    elif settings.data.classes:
        model = model._replace(class_names=stated_classes(settings.data.classes))

    is_audit = role is Role.AUDIT
    if is_audit and settings.eval.eot_samples:
        model = model._replace(logits_fn=WithDefaultKey(model.logits_fn))
    with on_refusal(model):
        data = load_data(model.class_names)
        data.check_testable(is_external=is_audit)
        # In training, `data.image_size` is the student's size, and says nothing of the teacher.
        stated_side = settings.data.image_size if is_audit else 0
        model = preprocessing.with_stated_resizing(model, data, settings.data.resize, stated_side)
        model = logits.with_logits(model, data)
        verdict = checks.check_reading(model, data, settings, is_teacher=not is_audit)
        test_images = None
        if is_audit:
            test_images = preprocessing.resize_test_images(model, source, data)
            checks.check_differentiable(model, test_images.shape[1:], settings)
        else:
            _refuse_teacher_at_chance(model, verdict)
    return CheckedModel(model, data, verdict.warnings, test_images)


def _refuse_conflicting_keys(settings: ExperimentSettings) -> None:
    """Refuses two ways to resize at once, and a mean and a std of different lengths."""
    if settings.data.resize and settings.data.image_size:
        raise UserError("data.resize and data.image_size both say how to resize. Keep one.")
    if len(settings.data.mean) != len(settings.data.std):
        raise UserError("data.mean and data.std must have equally many values.")


def _load_new_teacher(source: Source, settings: ExperimentSettings) -> ExternalModel:
    """Returns the trained classifier that `teacher.model` names, or raises `NotAClassifier`."""
    model = loading.load_if_classifier(source, settings.stated_normalisation)
    if model is None:
        raise NotAClassifier(
            f"teacher.model is {source.name!r}, but must name a trained classifier."
        )
    return model


def _refuse_teacher_at_chance(model: ExternalModel, verdict: Verdict) -> None:
    """Refuses a teacher whose predictions for the sampled images are no better than chance."""
    failure = chance.describe_failure(verdict.predictions, verdict.labels, len(model.class_names))
    if failure:
        for warning in verdict.warnings:  # A warning may name the cause.
            log.warning("%s", warning)
        raise UserError(f"The teacher {model.name} {failure}. Choose another.")
