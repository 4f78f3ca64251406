"""The teacher that a user already has: a trained classifier labels the images as they are."""

import functools

import numpy as np

from wscat_jax.data.dataset import Originals
from wscat_jax.external.loading import ExternalModel
from wscat_jax.external.preprocessing import input_shape, resized
from wscat_jax.models.classifier import probabilities
from wscat_jax.runtime.batching import Batcher
from wscat_jax.teachers import inference
from wscat_jax.teachers.interface import Images, PreparedTeacher, TeacherInputs


def classifier(inputs: TeacherInputs) -> PreparedTeacher:
    model = inputs.classifier
    assert model

    def of_rows(images: Images, rows: np.ndarray) -> np.ndarray:
        return predict(model, [images.originals[row] for row in rows], images.pixels.shape[-1])

    resizing = f", which {model.resizing.description}" if model.resizing else ""
    return PreparedTeacher(
        f"the classifier {model.name}{resizing}. It brings outside data",
        functools.partial(inference.pseudo_label, inputs, of_rows, outside_data=model.name),
    )


def predict(
    model: ExternalModel, originals: Originals, channels: int, *, mirror: bool = False
) -> np.ndarray:
    """The class probabilities. The data has so many `channels`."""
    shape = input_shape(model, originals, channels)
    batcher = Batcher(model.logits_fn, shape)

    def of_chunk(rows: np.ndarray) -> np.ndarray:
        pixels = np.stack([*resized(model, [originals[row] for row in rows], shape)])
        return batcher.map(probabilities, pixels[:, :, ::-1] if mirror else pixels)

    return inference.in_chunks("labelling", of_chunk, np.arange(len(originals)))
