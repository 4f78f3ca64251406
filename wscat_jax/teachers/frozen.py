"""The teacher that trains no network: a pretrained encoder, with a probe on its features."""

import time

import numpy as np

from wscat_jax.data.hashes import short_hashes
from wscat_jax.models import pretrained
from wscat_jax.settings import TeacherSettings
from wscat_jax.teachers import features, outliers
from wscat_jax.teachers.interface import PreparedTeacher, TeacherInputs
from wscat_jax.teachers.pseudo_labels import HeldOutPredictions, LabeledPredictions, PseudoLabels

DEFAULT_ENCODER = "facebook/dinov2-small"


def encoder_name(settings: TeacherSettings) -> str:
    """Under another teacher, feature distillation takes the default encoder."""
    return settings.model if settings.model and settings.method == "frozen" else DEFAULT_ENCODER


def frozen(inputs: TeacherInputs) -> PreparedTeacher:
    from wscat_jax.teachers import probe  # Slow to import, and only this teacher needs it.

    name = inputs.settings.model or DEFAULT_ENCODER
    encoder = pretrained.load(name, inputs.encoder_dtype)
    rows = np.union1d(inputs.rows, np.flatnonzero(inputs.known_labels >= 0))
    labels = inputs.known_labels[rows]

    def pseudo_label() -> PseudoLabels:
        start = time.monotonic()
        encoded = features.encode(encoder, inputs.originals, rows)
        result = probe.fit_predict(encoded, labels, inputs.num_classes, inputs.seed)
        held_out = rows[result.held_out]
        unseen = np.ones(len(held_out), bool)
        check = LabeledPredictions(held_out, result.held_out_probabilities, unseen)
        probabilities = result.probabilities[np.searchsorted(rows, inputs.rows)]
        test_rows = np.arange(len(inputs.test_images))
        of_test = result.predict(features.encode(encoder, inputs.test_originals, test_rows))
        test = HeldOutPredictions(short_hashes(inputs.test_images), of_test.argmax(axis=-1))
        unfamiliar = rows[outliers.find(encoded, labels, inputs.num_classes)]
        seconds = time.monotonic() - start
        return PseudoLabels(inputs.rows, probabilities, seconds, check, name, test, unfamiliar)

    description = f"{name}, frozen, on {np.sum(labels >= 0)} labels. It brings outside data"
    return PreparedTeacher(description, pseudo_label, model=name)
