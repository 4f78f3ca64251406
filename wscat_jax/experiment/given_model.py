"""Fits a user's classifier to the data, for an audit and as a teacher alike."""

import contextlib
import functools
from typing import NamedTuple

import jax
import numpy as np

from wscat_jax.data import image_io
from wscat_jax.data.class_matching import stated_classes
from wscat_jax.data.dataset import MAX_SIDE, Originals
from wscat_jax.data.prepared import Data
from wscat_jax.evaluation import forms
from wscat_jax.experiment import alternatives
from wscat_jax.experiment.alternatives import Stated, Variant
from wscat_jax.models import external
from wscat_jax.models.external import ExternalModel
from wscat_jax.teachers.classifier import input_shape, resized
from wscat_jax.utils import plugins
from wscat_jax.utils.errors import UserError


class Sample(NamedTuple):
    originals: Originals
    labels: np.ndarray  # By the model's logits.


def with_classes(model: ExternalModel, classes: str) -> ExternalModel:
    """`classes` is the value of `data.classes`."""
    return model._replace(class_names=stated_classes(classes)) if classes else model


def with_logits(model: ExternalModel, data: Data) -> ExternalModel:
    """The same model, with logits as its output and a name for each."""
    originals = data.test_originals(forms.NUM_IMAGES)
    shape, names = input_shape(model, originals, data.dataset.image_shape[-1]), model.class_names
    images = np.stack([*resized(model, originals, shape)])
    with plugins.reported_as_user_error(
        f"{model.name} fails on images of shape {shape}",
        "If it takes another shape, give it an attribute image_shape = (H, W, C).",
    ):
        logits_fn, _ = forms.as_logits(model.logits_fn, images, len(names or data.class_names))
    count = _num_logits(logits_fn, shape)
    if names and len(names) != count:
        raise UserError(
            f"{model.name} has {count} logits, but {len(names)} classes are named. Give "
            "--config.data.classes a name for each logit, in their order."
        )
    return model._replace(logits_fn=logits_fn, class_names=tuple(map(str, names or range(count))))


def sample(model: ExternalModel, data: Data, *, of_test: bool) -> Sample:
    """Some test images, or labelled training images. The `data` has the model's classes."""
    shape = input_shape(model, data.test_originals(1), data.dataset.image_shape[-1])
    labels = data.test.labels if of_test else data.known_labels
    rows = alternatives.sample(np.flatnonzero(labels >= 0), shape, len(np.unique(labels)))
    originals = data.test_originals(len(labels)) if of_test else data.originals
    return Sample([originals[row] for row in rows], labels[rows])


def check_reading(
    model: ExternalModel, data: Data, images: Sample, *, is_order_stated: bool, size_advice: str
) -> np.ndarray:
    """Returns its predictions, unless it is clearly misread. `size_advice` takes a side."""
    channels = data.dataset.image_shape[-1]
    shape = input_shape(model, images.originals, channels)

    def variant(resizing: external.Resizing | None, shape: tuple[int, ...]) -> Variant:
        pixels = functools.partial(
            resized, model._replace(resizing=resizing), images.originals, shape
        )
        return Variant(model.logits_fn, lambda: np.stack([*pixels()]))

    variants = {"": variant(model.resizing, shape)}
    if model.resizing:
        first = next(image_io.transform(images.originals[:1], channels, np.asarray))  # type: ignore[arg-type]
        for side in sorted({data.dataset.image_shape[0], min(*first.shape[:2], MAX_SIDE)}):
            other = side, side, shape[-1]
            with contextlib.suppress(Exception):  # Many a model takes only one size.
                if other != shape and _num_logits(model.logits_fn, other) == len(data.class_names):
                    variants[size_advice.format(side)] = variant(external.stretching(*other), other)
    is_size_stated = not model.resizing or model.resizing.is_stated
    stated = Stated(is_size_stated, model.is_normalisation_stated, is_order_stated)
    labels, names = images.labels, data.class_names
    return alternatives.check(model.name, variants, labels, names, model.normalisation, stated)


def _num_logits(logits_fn: forms.LogitsFn, shape: tuple[int, ...]) -> int:
    images = jax.ShapeDtypeStruct((2, *shape), np.float32)
    return jax.eval_shape(lambda x: logits_fn(x), images).shape[1]
