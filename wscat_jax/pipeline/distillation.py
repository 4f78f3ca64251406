"""A pretrained encoder's features, which a student learns with `train.feature_distillation`."""

import numpy as np

from wscat_jax.data.prepared import Data
from wscat_jax.models import pretrained
from wscat_jax.models.source import Source
from wscat_jax.pipeline import teacher_setup
from wscat_jax.pipeline.run import Run
from wscat_jax.teachers import features
from wscat_jax.teachers.frozen import DEFAULT_ENCODER
from wscat_jax.training.stage import Stage


def encoder_source(run: Run) -> Source:
    """Returns the source of the encoder whose features the student learns.

    That is the frozen teacher's encoder if the run has one. Otherwise it is the whole pretrained
    model that the student is cut from or, failing that, the default encoder. Data that no
    encoder can read is refused.
    """
    features.check_channels(run.data.dataset.image_shape[-1])
    teacher = run.settings.teacher
    if teacher.method == "frozen":
        return teacher_setup.teacher_source(run, "frozen")
    student = run.source(run.settings.model)
    names_default = teacher.model == DEFAULT_ENCODER or DEFAULT_ENCODER in run.config.revisions
    if student.is_pretrained and not names_default:
        return student
    return run.source(DEFAULT_ENCODER)


def zero_features(encoder: pretrained.Encoder, student: Stage) -> np.ndarray:
    """Returns zeros [N, D] in the shape and type of the features of the images and their views."""
    num_rows = len(student.images) + student.num_views
    return np.zeros((num_rows, encoder.network.config.hidden_size), np.float16)


def centered_features(encoder: pretrained.Encoder, data: Data, student: Stage) -> np.ndarray:
    """Returns the encoder's features [N, D] of the images and their views, less the images' mean.

    Uncentred, they would reward a student that gives the same features for every image. Images
    that training never looks at are not encoded. A frozen teacher has cached the others already.
    """
    rows = data.training_rows
    encoded = zero_features(encoder, student)
    encoded[rows] = features.encode(encoder, data.originals, rows)
    if student.views:
        views = student.views.at_size(features.input_size(encoder))
        encoded[len(student.images) :] = features.encode(encoder, views, np.arange(len(views)))
    encoded -= encoded[rows].mean(axis=0, dtype=np.float32)
    return encoded
