"""The teacher that trains no network: a pretrained encoder, with a probe on its features."""

import time

import numpy as np

from wscat_jax.models import encoder
from wscat_jax.teachers import features
from wscat_jax.teachers.interface import PreparedTeacher, TeacherInputs
from wscat_jax.teachers.pseudo_labels import LabeledPredictions, PseudoLabels

DEFAULT_ENCODER = "facebook/dinov2-small"


def frozen(inputs: TeacherInputs) -> PreparedTeacher:
    from wscat_jax.teachers import probe  # Slow to import, and only this teacher needs it.

    name = inputs.settings.model or DEFAULT_ENCODER
    network = encoder.load(name)
    rows = np.union1d(inputs.rows, np.flatnonzero(inputs.known_labels >= 0))
    labels = inputs.known_labels[rows]

    def pseudo_label() -> PseudoLabels:
        start = time.monotonic()
        encoded = features.encode(network, inputs.originals, rows)
        result = probe.fit_predict(encoded, labels, inputs.num_classes, inputs.seed)
        held_out = rows[result.held_out]
        unseen = np.ones(len(held_out), bool)
        check = LabeledPredictions(held_out, result.held_out_probabilities, unseen)
        probabilities = result.probabilities[np.searchsorted(rows, inputs.rows)]
        return PseudoLabels(inputs.rows, probabilities, time.monotonic() - start, check, name)

    description = f"{name}, frozen, on {np.sum(labels >= 0)} labels. It brings outside data"
    return PreparedTeacher(description, pseudo_label)
