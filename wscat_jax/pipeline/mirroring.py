"""Chooses `data.flip` for a user's images. Mirroring would turn a b into a d."""

import logging

import numpy as np

from wscat_jax.data import image_io, ordering
from wscat_jax.data.prepared import Data
from wscat_jax.external.loading import ExternalModel
from wscat_jax.methods import registry
from wscat_jax.models import pretrained, source
from wscat_jax.presets import FOR_PHOTOGRAPHS
from wscat_jax.settings import ExperimentSettings
from wscat_jax.teachers import features
from wscat_jax.teachers.classifier import predict
from wscat_jax.teachers.frozen import DEFAULT_ENCODER
from wscat_jax.training import devices

MIRRORED_IN_THE_PAPER = ("cifar10", "cifar100", "imagenet32")
MAX_COST = 10  # Points of the teacher's accuracy.
NUM_IMAGES = 128  # That are mirrored.
MAX_LABELS = 2000  # That a frozen teacher's probe learns from.

log = logging.getLogger(__name__)


def choose(settings: ExperimentSettings, data: Data, teacher: ExternalModel | None) -> bool:
    """Only the presets for photographs mirror, and only if their teacher does not mind."""
    if settings.data.name in MIRRORED_IN_THE_PAPER:
        return True
    has_preset = not set(settings.choices).isdisjoint(FOR_PHOTOGRAPHS)
    if settings.teacher.method != "frozen" and not (teacher and has_preset):
        return False
    has_teacher = registry.find(settings.method).teacher and len(data.split.unlabeled)
    if not has_teacher or settings.data.pseudo_labels:  # No model is loaded just for this.
        return True
    data = data.with_classes(teacher.class_names) if teacher else data
    rows = np.flatnonzero(data.known_labels >= 0)
    if len(rows) < 2:  # The teacher's own answers stand in for the labels.
        rows = data.training_rows
    rows = rows[ordering.shuffled(len(rows))[:MAX_LABELS]]
    labels, channels = data.known_labels[rows], data.dataset.image_shape[-1]
    originals = [data.originals[row] for row in rows[:NUM_IMAGES]]
    if teacher:
        plain, mirrored = (
            predict(teacher, originals, channels, mirror=mirror).argmax(axis=-1)
            for mirror in (False, True)
        )
    else:
        plain, mirrored = _by_probe(settings, data, rows, labels)
    truth = np.where(labels[:NUM_IMAGES] >= 0, labels[:NUM_IMAGES], plain)
    cost = 100 * (np.mean(plain == truth) - np.mean(mirrored == truth))
    if cost > MAX_COST:
        log.info("Images are not mirrored, since that costs the teacher %.0f points.", cost)
    return bool(cost <= MAX_COST)


def _by_probe(
    settings: ExperimentSettings, data: Data, rows: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """[2, images]: the frozen teacher's classes, plain and mirrored, by cross-validation."""
    from wscat_jax.teachers import probe  # Slow to import.

    name, count = settings.teacher.model or DEFAULT_ENCODER, min(len(rows), NUM_IMAGES)
    dtype = devices.compute_dtype(settings.precision, is_vit=True)
    encoder = pretrained.load(source.parse(name, is_trained=True), dtype)
    plain = features.encode(encoder, data.originals, rows)
    originals = [data.originals[row] for row in rows[:count]]
    images = [*image_io.transform(originals, 3, lambda x: features.stretched(encoder, x)[:, ::-1])]
    mirrored = features.encode(encoder, images, np.arange(count))
    predicted, by_class = np.zeros((2, count), int), np.argsort(labels[:count], stable=True)
    for fold in (by_class[0::2], by_class[1::2]):
        hidden = np.where(np.isin(np.arange(len(rows)), fold), -1, labels)
        fitted = probe.fit_predict(plain, hidden, len(data.class_names), settings.seed)
        predicted[:, fold] = [fitted.predict(x[fold]).argmax(axis=-1) for x in (plain, mirrored)]
    return predicted
