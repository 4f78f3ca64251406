"""The teacher that a user already has: a trained classifier labels the images as they are."""

import time
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from wscat_jax.attacks.batching import Batcher
from wscat_jax.attacks.tracing import LogitsFn
from wscat_jax.data import image_io
from wscat_jax.data.dataset import Originals
from wscat_jax.data.hashes import short_hashes
from wscat_jax.models import external
from wscat_jax.models.external import ExternalModel
from wscat_jax.teachers.interface import PreparedTeacher, TeacherInputs
from wscat_jax.teachers.pseudo_labels import HeldOutPredictions, LabeledPredictions, PseudoLabels
from wscat_jax.utils import hosts, progress
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.pixels import to_float

CHUNK_SIZE = 256  # So many images are decoded together.


def classifier(inputs: TeacherInputs) -> PreparedTeacher:
    model, channels = external.load(inputs.settings.model), inputs.examples.images.shape[-1]

    def predict(originals: Originals, rows: np.ndarray) -> np.ndarray:
        shape, local_rows = input_shape(model, originals, channels), hosts.local_part(rows)
        batcher = Batcher(model.logits_fn, shape)
        parts = [np.zeros((0, inputs.num_classes), np.float32)]
        with progress.bar(
            "labelling", len(local_rows), hidden=not hosts.is_leader(), delay=2
        ) as bar:
            for start in range(0, len(local_rows), CHUNK_SIZE):
                chunk = [originals[row] for row in local_rows[start : start + CHUNK_SIZE]]
                parts.append(batcher.map(_probabilities, np.stack([*resized(model, chunk, shape)])))
                bar.update(len(chunk))
        return np.concatenate(hosts.exchange(np.concatenate(parts)))

    def pseudo_label() -> PseudoLabels:
        start, known = time.monotonic(), np.flatnonzero(inputs.known_labels >= 0)
        probabilities = predict(inputs.originals, inputs.rows)
        unseen = np.zeros(len(known), bool)  # The model may have been trained on any of them.
        check = LabeledPredictions(known, predict(inputs.originals, known), unseen)
        of_test = predict(inputs.test_originals, np.arange(len(inputs.test_images)))
        test = HeldOutPredictions(short_hashes(inputs.test_images), of_test.argmax(axis=-1))
        seconds = time.monotonic() - start
        return PseudoLabels(inputs.rows, probabilities, seconds, check, model.name, test)

    resizing = f", which {model.resizing.description}" if model.resizing else ""
    description = f"the classifier {model.name}{resizing}. It brings outside data"
    return PreparedTeacher(description, pseudo_label, model=model.name)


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


def _probabilities(logits_fn: LogitsFn, pixels: Array) -> Array:
    return jax.nn.softmax(logits_fn(to_float(pixels)).astype(np.float32))
