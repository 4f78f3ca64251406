"""Fits a user's classifier to the data, for an audit and as a teacher alike."""

import contextlib
import sys

import jax
import numpy as np

from wscat_jax.attacks import checks
from wscat_jax.data import image_io
from wscat_jax.data.class_matching import is_by_name, stated_classes
from wscat_jax.data.dataset import MAX_SIDE, Originals
from wscat_jax.data.prepared import Data
from wscat_jax.evaluation import logit_conversion, model_check
from wscat_jax.external import alternatives, reading
from wscat_jax.external.alternatives import Answers, Variant
from wscat_jax.external.loading import ExternalModel
from wscat_jax.external.preprocessing import input_shape, resized
from wscat_jax.models import resizing
from wscat_jax.runtime.batching import Batcher
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import plugins
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.pixels import to_float


def with_classes(model: ExternalModel, classes: str) -> ExternalModel:
    """Returns the model with the names that `classes`, the value of `data.classes`, gives."""
    return model._replace(class_names=stated_classes(classes)) if classes else model


def with_resizing(model: ExternalModel, data: Data, resize: str, side: int = 0) -> ExternalModel:
    """Returns the model with the resizing that `data.resize` states, or stretching to a `side`."""
    channels = model.resizing.channels if model.resizing else data.dataset.image_shape[-1]
    if side:
        return model._replace(resizing=resizing.stretching(side, side, channels))
    if resize in ("", resizing.OWN):
        return model
    return model._replace(resizing=resizing.parse(resize, channels))


def with_logits(model: ExternalModel, data: Data) -> ExternalModel:
    """Returns the same model, with logits as its output and a name for each."""
    originals = data.test_originals(logit_conversion.NUM_IMAGES)
    shape, names = input_shape(model, originals, data.dataset.image_shape[-1]), model.class_names
    if len(model.normalisation[0]) not in (1, shape[-1]):
        raise UserError(
            f"{model.name} gets images of {shape[-1]} channels, but its mean has "
            f"{len(model.normalisation[0])} values. Correct data.mean and data.std, or give it an "
            "attribute image_shape = (H, W, C)."
        )
    images = np.stack([*resized(model, originals, shape)])
    advice = "If it takes another shape, give it an attribute image_shape = (H, W, C)."
    if not model.is_torch and "torch" in sys.modules:
        advice = (
            "A function is given JAX arrays, so if it wraps a PyTorch module, return the module "
            f"itself. {advice}"
        )

    def call(batch: jax.Array) -> None:
        model.logits_fn(batch)

    with plugins.reported_as_user_error(f"{model.name} fails on images of shape {shape}", advice):
        checks.trace(call, to_float(images))
    with plugins.reported_as_user_error(f"Cannot measure {model.name}", ""):
        logits_fn, _ = logit_conversion.as_logits(
            model.logits_fn, images, len(names or data.class_names)
        )
    count = _num_logits(logits_fn, shape)
    if names and len(names) != count:
        raise UserError(
            f"{model.name} has {count} logits, but {len(names)} classes are named. Give "
            "--config.data.classes a name for each logit, in their order."
        )
    return model._replace(logits_fn=logits_fn, class_names=tuple(map(str, names or range(count))))


def check_reading(
    model: ExternalModel,
    data: Data,
    settings: ExperimentSettings,
    *,
    is_teacher: bool,
    of_test: bool,
) -> Answers:
    """Returns the model's answers for some images, unless it is random or may be misread.

    Args:
        model: as `with_logits` gives it.
        data: with its own classes.
        settings: say what the user has stated.
        is_teacher: whether the model is to label images, and not to be attacked.
        of_test: whether to take test images, and not labelled training images.
    """
    declared = set(model.declared)
    if not is_by_name(model.class_names, data.class_names):
        declared.discard("classes")
    data = data.with_classes(model.class_names)
    originals, labels = _sample(model, data, of_test=of_test)
    shape = input_shape(model, originals, data.dataset.image_shape[-1])
    images = np.stack([*resized(model, originals, shape)])
    first = to_float(images[: logit_conversion.NUM_IMAGES])
    model_check.check_fixed(model.logits_fn, Batcher(model.logits_fn, shape), first)
    logit_conversion.check_rivals(model.logits_fn, images, labels)

    stated = reading.stated_parts(settings, is_teacher=is_teacher)
    parts = reading.describe(stated, declared, data.class_names, shape, model.normalisation)
    guess = logit_conversion.guessed_choice(model.logits_fn)
    if guess and "classes" not in stated | model.declared:  # Else their number has decided.
        parts["output"] = reading.output(guess.chosen)
    variants = [Variant(model.logits_fn, lambda: images)]
    if model.resizing:
        variants += _other_sizes(model, data, originals, is_teacher=is_teacher)
    return alternatives.check(
        model.name, parts, variants, labels, data.class_names, model.normalisation
    )


def _sample(model: ExternalModel, data: Data, *, of_test: bool) -> tuple[Originals, np.ndarray]:
    """Returns some test images, or labelled training images, and their labels."""
    shape = input_shape(model, data.test_originals(1), data.dataset.image_shape[-1])
    labels = data.test.labels if of_test else data.known_labels
    rows = alternatives.sample(np.flatnonzero(labels >= 0), shape, len(np.unique(labels)))
    originals = data.test_originals(len(labels)) if of_test else data.originals
    return [originals[row] for row in rows], labels[rows]


def _other_sizes(
    model: ExternalModel, data: Data, originals: Originals, *, is_teacher: bool
) -> list[Variant]:
    """Returns the model at the size of the data and of its files, where it takes those."""
    shape = input_shape(model, originals, data.dataset.image_shape[-1])
    first = next(image_io.transform(originals[:1], shape[-1], np.asarray))  # type: ignore[arg-type]

    def at_side(side: int) -> Variant:
        other = side, side, shape[-1]
        changed = model._replace(resizing=resizing.stretching(*other))
        flag = f"--config.data.image_size={side}"
        if is_teacher:
            flag = f"--config.data.resize=bicubic-{side}x{side}"
        return Variant(
            model.logits_fn, lambda: np.stack([*resized(changed, originals, other)]), {"size": flag}
        )

    variants = []
    for side in sorted({data.dataset.image_shape[0], min(*first.shape[:2], MAX_SIDE)}):
        other = side, side, shape[-1]
        with contextlib.suppress(Exception):  # Many a model takes only one size.
            if other != shape and _num_logits(model.logits_fn, other) == len(data.class_names):
                variants.append(at_side(side))
    return variants


def _num_logits(logits_fn: logit_conversion.LogitsFn, shape: tuple[int, ...]) -> int:
    images = jax.ShapeDtypeStruct((2, *shape), np.float32)
    return jax.eval_shape(lambda x: logits_fn(x), images).shape[1]
