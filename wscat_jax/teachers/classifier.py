"""The teacher that is an external model. It is trained already, and only labels the images."""

import functools

import numpy as np

from wscat_jax.data.dataset import Originals
from wscat_jax.external import preprocessing
from wscat_jax.external.loading import ExternalModel
from wscat_jax.models.classifier import probabilities
from wscat_jax.runtime.batching import Batcher
from wscat_jax.teachers import inference
from wscat_jax.teachers.interface import Images, PreparedTeacher, TeacherInputs


def classifier(inputs: TeacherInputs) -> PreparedTeacher:
    """Returns the teacher that labels the images with the external model `inputs.classifier`."""
    model = inputs.classifier
    assert model

    def predict_rows(images: Images, rows: np.ndarray) -> np.ndarray:
        originals = [images.originals[row] for row in rows]
        return predict(model, originals, data_channels=images.pixels.shape[-1])

    resizing = f", which {model.resizing.description}" if model.resizing else ""
    return PreparedTeacher(
        f"the classifier {model.name}{resizing}. It brings outside data",
        functools.partial(inference.pseudo_label, inputs, predict_rows, outside_data=model.name),
    )


def predict(
    model: ExternalModel, originals: Originals, data_channels: int, *, mirror: bool = False
) -> np.ndarray:
    """Returns the model's class probabilities [N, K] for the images.

    Args:
        model: a checked external model.
        originals: image files or arrays, which the model resizes in its own way.
        data_channels: the data's number of channels, which holds if the model has no resizing.
        mirror: whether to mirror each resized image from left to right.
    """
    shape = preprocessing.input_shape(model, originals, data_channels)
    batcher = Batcher(model.logits_fn, shape)

    def predict_chunk(rows: np.ndarray) -> np.ndarray:
        pixels = preprocessing.resize_to_batch(model, [originals[row] for row in rows], shape)
        return batcher.map(probabilities, pixels[:, :, ::-1] if mirror else pixels)

    return inference.in_chunks("labelling", predict_chunk, np.arange(len(originals)))
