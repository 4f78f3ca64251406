"""Chooses `data.flip`, which says whether training mirrors the images from left to right.

Mirroring helps with photographs, but it would turn a b into a d. So where a teacher is at hand, the
choice goes by how much accuracy the teacher loses on mirrored images.
"""

import logging
from typing import NamedTuple

import numpy as np

from wscat_jax.data import image_io, ordering
from wscat_jax.data.dataset import UNLABELED
from wscat_jax.data.prepared import Data
from wscat_jax.external.loading import ExternalModel
from wscat_jax.methods import registry
from wscat_jax.pipeline import teacher_setup
from wscat_jax.presets import FOR_PHOTOGRAPHS
from wscat_jax.settings import ExperimentSettings
from wscat_jax.teachers import features
from wscat_jax.teachers.classifier import predict
from wscat_jax.teachers.frozen import MAX_CHECK_IMAGES
from wscat_jax.utils.pixels import resize

MIRRORED_IN_THE_PAPER = ("cifar10", "cifar100", "imagenet32")
MAX_ACCURACY_LOSS = 10  # The percentage points that mirroring may cost the teacher.
NUM_MIRRORED_IMAGES = 128  # The teacher is scored on this many images.
RGB_CHANNELS = 3

log = logging.getLogger(__name__)


class _Predictions(NamedTuple):
    """A teacher's classes for the same images, as they are and mirrored."""

    plain: np.ndarray
    mirrored: np.ndarray


def choose(settings: ExperimentSettings, data: Data, teacher: ExternalModel | None) -> bool:
    """Returns whether to mirror the training images, for a run that leaves `data.flip` automatic.

    The paper's data sets are always mirrored. Other data is mirrored only if it seems to hold
    photographs, and if mirroring costs the teacher little accuracy. A frozen teacher is a sign of
    photographs, and so is an external teacher under a preset for photographs.

    Args:
        settings: the run's settings.
        data: the run's data, whose labels number its own classes.
        teacher: the run's teacher if that is an external model, or else None.
    """
    if settings.data.name in MIRRORED_IN_THE_PAPER:
        return True
    has_photo_preset = any(choice in FOR_PHOTOGRAPHS for choice in settings.choices)
    is_frozen = settings.teacher.method == "frozen"
    if not (is_frozen or (teacher is not None and has_photo_preset)):
        return False
    has_images_to_label = len(data.split.unlabeled) or settings.data.num_views != 0
    needs_pseudo_labels = registry.find(settings.method).teacher and has_images_to_label
    if not needs_pseudo_labels or settings.data.pseudo_labels:
        return True  # The run loads no teacher, and none is loaded just for this choice.
    loss = _accuracy_lost_by_mirroring(settings, data, teacher)
    if loss > MAX_ACCURACY_LOSS:
        log.info("Images are not mirrored, since that costs the teacher %.0f points.", loss)
    return loss <= MAX_ACCURACY_LOSS


def _accuracy_lost_by_mirroring(
    settings: ExperimentSettings, data: Data, teacher: ExternalModel | None
) -> float:
    """Returns the percentage points of accuracy that the teacher loses on mirrored training images.

    If `teacher` is None, the frozen teacher is measured. Where an image has no label, the teacher's
    own class for the plain image stands in for it.
    """
    if teacher:
        data = data.with_classes(teacher.class_names)
    rows = np.flatnonzero(data.known_labels >= 0)
    if len(rows) < 2:
        rows = data.training_rows
    rows = rows[ordering.shuffled(len(rows))[:MAX_CHECK_IMAGES]]
    scored_rows = rows[:NUM_MIRRORED_IMAGES]
    if teacher:
        predictions = _predict_with_external_model(teacher, data, scored_rows)
    else:
        predictions = _predict_with_probe(settings, data, rows, num_scored=len(scored_rows))
    labels = data.known_labels[scored_rows]
    truth = np.where(labels >= 0, labels, predictions.plain)
    plain_accuracy = np.mean(predictions.plain == truth)
    mirrored_accuracy = np.mean(predictions.mirrored == truth)
    return float(100 * (plain_accuracy - mirrored_accuracy))


def _predict_with_external_model(
    teacher: ExternalModel, data: Data, rows: np.ndarray
) -> _Predictions:
    """Returns the model's classes for the training images in `rows`, plain and mirrored."""
    channels = data.dataset.image_shape[-1]
    return _Predictions(
        plain=predict(teacher, data.originals, channels, rows).argmax(axis=-1),
        mirrored=predict(teacher, data.originals, channels, rows, mirror=True).argmax(axis=-1),
    )


def _predict_with_probe(
    settings: ExperimentSettings, data: Data, rows: np.ndarray, num_scored: int
) -> _Predictions:
    """Returns the frozen teacher's classes for the first `num_scored` rows, plain and mirrored.

    The teacher is a probe on a pretrained encoder's features, which learns from the plain images of
    all `rows`. Two folds see to it that no image is predicted by a probe that saw its label.
    """
    from wscat_jax.teachers import probe  # Slow to import.

    encoder = teacher_setup.load_frozen_encoder(settings, data)

    def mirror(image: np.ndarray) -> np.ndarray:
        return resize(image, features.input_size(encoder))[:, ::-1]

    plain_features = features.encode(encoder, data.originals, rows)
    originals = [data.originals[row] for row in rows[:num_scored]]
    mirrored_images = list(image_io.transform(originals, RGB_CHANNELS, mirror))
    mirrored_features = features.encode(encoder, mirrored_images, np.arange(num_scored))

    labels = data.known_labels[rows]
    by_class = np.argsort(labels[:num_scored], stable=True)  # So each class is split evenly.
    plain = np.zeros(num_scored, int)
    mirrored = np.zeros(num_scored, int)
    for fold in (by_class[0::2], by_class[1::2]):
        training_labels = labels.copy()
        training_labels[fold] = UNLABELED
        fitted = probe.fit_predict(
            plain_features, training_labels, len(data.class_names), settings.seed
        )
        plain[fold] = fitted.predict(plain_features[fold]).argmax(axis=-1)
        mirrored[fold] = fitted.predict(mirrored_features[fold]).argmax(axis=-1)
    return _Predictions(plain, mirrored)
