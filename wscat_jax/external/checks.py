"""Checks an external model on a sample of the data, for an audit and for a teacher alike."""

import jax
import numpy as np

from wscat_jax.attacks.threat import Threat
from wscat_jax.attacks.variants import find as find_attacks
from wscat_jax.data.class_matching import all_match_by_name
from wscat_jax.data.dataset import Originals
from wscat_jax.data.prepared import Data
from wscat_jax.evaluation import attack_choice, logit_conversion, model_check
from wscat_jax.external import alternatives, assumptions, preprocessing, verdict
from wscat_jax.external.alternatives import Variant
from wscat_jax.external.assumptions import Aspect
from wscat_jax.external.loading import ExternalModel
from wscat_jax.runtime.batching import Batcher
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import plugins
from wscat_jax.utils.pixels import to_float


def check_reading(
    model: ExternalModel, data: Data, settings: ExperimentSettings, *, is_teacher: bool
) -> verdict.Verdict:
    """Returns the model's predictions for a sample of the images, unless it must be refused.

    It is refused if it is random without `eval.eot_samples`, if an image's logits depend on the
    rest of its batch, if two of its outputs may each be the logits, or if its classes, size or
    normalisation may be wrong.

    Args:
        model: the model, as `logits.with_logits` returns it.
        data: the data, whose labels number its own classes.
        settings: say which aspects of the model the user has stated.
        is_teacher: whether the model is to label images. A teacher is checked on labelled training
            images if there are any. Otherwise test images are taken.
    """
    declared = set(model.declared)
    if not all_match_by_name(model.class_names, data.class_names):
        declared.discard(Aspect.CLASSES)  # Its names do not say which logit is which class here.
    use_training_images = is_teacher and bool((data.known_labels >= 0).any())
    data = data.with_classes(model.class_names)
    originals, labels = _sample_images(model, data, from_training=use_training_images)
    shape = preprocessing.input_shape(model, originals, data.dataset.image_shape[-1])
    images = preprocessing.resize_to_batch(model, originals, shape)

    first_images = to_float(images[: logit_conversion.NUM_IMAGES])
    model_check.check_repeatable(
        model.logits_fn,
        Batcher(model.logits_fn, shape),
        first_images,
        has_default_key=not is_teacher and settings.eval.eot_samples > 0,
    )
    logit_conversion.check_rivals(model.logits_fn, images, labels)

    stated = assumptions.stated_aspects(settings, is_teacher=is_teacher)
    assumed = assumptions.about_classes_and_preprocessing(
        stated, declared, data.class_names, shape, model.normalisation
    )
    output_choice = logit_conversion.guessed_choice(model.logits_fn)
    # If the classes are named, then their number has told the logits from the other outputs.
    has_named_classes = Aspect.CLASSES in stated or Aspect.CLASSES in model.declared
    if output_choice and not has_named_classes:
        assumed[Aspect.OUTPUT] = assumptions.about_output(output_choice.chosen)
    variants = [Variant(model.logits_fn, lambda: images)]
    if model.resizing:
        variants += alternatives.at_other_sizes(model, data, originals, is_teacher=is_teacher)
    return verdict.judge(
        model.name, assumed, variants, labels, data.class_names, model.normalisation
    )


def check_differentiable(
    model: ExternalModel, image_shape: tuple[int, ...], settings: ExperimentSettings
) -> None:
    """Refuses a model whose input gradient cannot be traced, if one of `eval.attacks` needs it."""
    attacks = find_attacks(settings.eval.attacks, Threat(settings.epsilon, norm=settings.norm))
    if not attack_choice.need_gradient(attacks):
        return
    advice = model_check.HOW_TO_MEASURE_WITHOUT_GRADIENT
    with plugins.reported_as_user_error(f"Cannot attack {model.name}", advice):
        batch = jax.ShapeDtypeStruct((2, *image_shape), np.float32)
        jax.eval_shape(jax.grad(lambda images: model.logits_fn(images).sum()), batch)


def _sample_images(
    model: ExternalModel, data: Data, *, from_training: bool
) -> tuple[Originals, np.ndarray]:
    """Returns a sample of the labelled training or test images, not resized, and their labels."""
    shape = preprocessing.input_shape(model, data.test_originals(1), data.dataset.image_shape[-1])
    if from_training:
        labels = data.known_labels
        originals = data.originals
    else:
        labels = data.test.labels
        originals = data.test_originals(len(labels))
    rows = verdict.sample_rows(np.flatnonzero(labels >= 0), shape, len(np.unique(labels)))
    return [originals[row] for row in rows], labels[rows]
