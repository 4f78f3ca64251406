"""Makes an external model give logits, whatever its own output is, and names the class of each."""

import sys

import jax
import numpy as np

from wscat_jax.attacks import checks
from wscat_jax.data.prepared import Data
from wscat_jax.evaluation import logit_conversion
from wscat_jax.external import preprocessing
from wscat_jax.external.loading import ExternalModel
from wscat_jax.runtime.tracing import LogitsFn
from wscat_jax.utils import plugins
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.pixels import to_float


def with_logits(model: ExternalModel, data: Data) -> ExternalModel:
    """Returns the model with logits [B, K] as its output, and with a class name for each logit.

    The first test images show what the model's own output is. A model that fails on them is
    refused. If no classes are named, they go by their numbers.
    """
    originals = data.test_originals(logit_conversion.NUM_IMAGES)
    shape = preprocessing.input_shape(model, originals, data.dataset.image_shape[-1])
    _check_normalisation_fits(model, channels=shape[-1])
    images = preprocessing.resize_to_batch(model, originals, shape)
    _check_callable_on(model, images)

    expected_num_classes = len(model.class_names or data.class_names)
    with plugins.reported_as_user_error(f"Cannot measure {model.name}", ""):
        logits_fn, _ = logit_conversion.as_logits(model.logits_fn, images, expected_num_classes)
    num_logits = count_logits(logits_fn, shape)
    if model.class_names and len(model.class_names) != num_logits:
        raise UserError(
            f"{model.name} has {num_logits} logits, but {len(model.class_names)} classes are "
            "named. Give --config.data.classes a name for each logit, in their order."
        )
    class_names = tuple(str(name) for name in model.class_names or range(num_logits))
    return model._replace(logits_fn=logits_fn, class_names=class_names)


def count_logits(logits_fn: LogitsFn, image_shape: tuple[int, ...]) -> int:
    """Returns how many logits the model gives for an image of this shape, by tracing it."""
    images = jax.ShapeDtypeStruct((2, *image_shape), np.float32)
    # The lambda is hashable, which a user's model need not be.
    return jax.eval_shape(lambda batch: logits_fn(batch), images).shape[1]


def _check_normalisation_fits(model: ExternalModel, channels: int) -> None:
    """Refuses a model whose mean has neither one value nor one for each channel."""
    mean, _ = model.normalisation
    if len(mean) not in (1, channels):
        raise UserError(
            f"{model.name} gets images of {channels} channels, but its mean has "
            f"{len(mean)} values. Correct data.mean and data.std, or give it an "
            "attribute image_shape = (H, W, C)."
        )


def _check_callable_on(model: ExternalModel, images: np.ndarray) -> None:
    """Traces the model on uint8 `images`, and refuses it with advice if that fails."""
    advice = "If it takes another shape, give it an attribute image_shape = (H, W, C)."
    if not model.is_torch:
        advice += " It is given a key as its second argument only if eval.eot_samples is set."
    if not model.is_torch and "torch" in sys.modules:
        advice = (
            "A function is given JAX arrays, so if it wraps a PyTorch module, return the module "
            f"itself. {advice}"
        )

    def call(batch: jax.Array) -> None:
        model.logits_fn(batch)  # The output is dropped, since it may have any form.

    failure = f"{model.name} fails on images of shape {images.shape[1:]}"
    with plugins.reported_as_user_error(failure, advice):
        checks.trace(call, to_float(images))
