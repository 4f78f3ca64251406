"""The teacher that is an external model. It is trained already, and only labels the images."""

import numpy as np

from wscat_jax.data.dataset import Originals
from wscat_jax.external import preprocessing
from wscat_jax.external.loading import ExternalModel
from wscat_jax.models.classifier import probabilities
from wscat_jax.runtime.batching import Batcher
from wscat_jax.teachers import inference
from wscat_jax.teachers.interface import Images, PreparedTeacher, TeacherInputs
from wscat_jax.teachers.pseudo_labels import PseudoLabels


def classifier(inputs: TeacherInputs) -> PreparedTeacher:
    """Returns the teacher that labels the images with the external model `inputs.classifier`."""
    model = inputs.classifier
    assert model
    data_channels = inputs.train.pixels.shape[-1]

    def predict_rows(images: Images, rows: np.ndarray) -> np.ndarray:
        return predict(model, images.originals, data_channels, rows)

    def pseudo_label() -> PseudoLabels:
        shape = preprocessing.input_shape(model, inputs.train.originals, data_channels)
        return inference.pseudo_label(
            inputs, predict_rows, outside_data=model.name, input_size=shape[:2]
        )

    resizing = f", which {model.resizing.description}" if model.resizing else ""
    description = f"the classifier {model.name}{resizing}. It brings outside data"
    return PreparedTeacher(description, pseudo_label)


def predict(
    model: ExternalModel,
    originals: Originals,
    data_channels: int,
    rows: np.ndarray,
    *,
    mirror: bool = False,
) -> np.ndarray:
    """Returns the model's class probabilities [len(rows), K] for some of the images.

    Args:
        model: a checked external model.
        originals: image files or arrays, which the model resizes in its own way.
        data_channels: the data's number of channels, which holds if the model has no resizing.
        rows: the indices of those `originals` to predict.
        mirror: whether to mirror each resized image from left to right.
    """
    shape = preprocessing.input_shape(model, [originals[rows[0]]], data_channels)
    batcher = Batcher(model.logits_fn, shape)

    def predict_chunk(chunk: np.ndarray) -> np.ndarray:
        pixels = preprocessing.resize_to_batch(model, [originals[row] for row in chunk], shape)
        return batcher.map(probabilities, pixels[:, :, ::-1] if mirror else pixels)

    return inference.in_chunks("labelling", predict_chunk, rows)
