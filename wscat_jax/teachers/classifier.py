"""The teacher that a user already has: a trained classifier labels the images as they are."""

import functools
from collections.abc import Iterator

import numpy as np

from wscat_jax.attacks.batching import Batcher
from wscat_jax.data import image_io
from wscat_jax.data.dataset import Originals
from wscat_jax.models import external
from wscat_jax.models.classifier import probabilities
from wscat_jax.models.external import ExternalModel
from wscat_jax.teachers import inference
from wscat_jax.teachers.interface import Images, PreparedTeacher, TeacherInputs
from wscat_jax.utils.errors import UserError


def classifier(inputs: TeacherInputs) -> PreparedTeacher:
    model = inputs.classifier or external.load(inputs.source)

    def predict(images: Images, rows: np.ndarray) -> np.ndarray:
        shape = input_shape(model, images.originals, images.pixels.shape[-1])
        batcher = Batcher(model.logits_fn, shape)

        def of_chunk(chunk: np.ndarray) -> np.ndarray:
            originals = [images.originals[row] for row in chunk]
            return batcher.map(probabilities, np.stack([*resized(model, originals, shape)]))

        return inference.in_chunks("labelling", of_chunk, rows)

    resizing = f", which {model.resizing.description}" if model.resizing else ""
    return PreparedTeacher(
        f"the classifier {model.name}{resizing}. It brings outside data",
        functools.partial(inference.pseudo_label, inputs, predict, outside_data=model.name),
    )


def input_shape(model: ExternalModel, originals: Originals, channels: int) -> tuple[int, ...]:
    """The shape in which the model gets the first image. The data has so many `channels`."""
    resize, channels, _ = model.resizing or (np.asarray, channels, "")
    return next(image_io.transform(originals[:1], channels, resize)).shape  # type: ignore[arg-type]


def resized(
    model: ExternalModel, originals: Originals, shape: tuple[int, ...]
) -> Iterator[np.ndarray]:
    """The images as the model takes them, which must all have that `shape`."""
    resize = model.resizing.apply if model.resizing else np.asarray
    for image in image_io.transform(originals, shape[-1], resize):  # type: ignore[arg-type]
        if image.shape != shape:
            raise UserError(
                f"The images have several sizes, such as {shape[:2]} and {image.shape[:2]}, and "
                f"{model.name} does not bring them to one. Give it an attribute image_shape = "
                "(H, W, C) or, with --model, give --config.data.image_size."
            )
        yield image
