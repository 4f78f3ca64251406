"""The teacher that trains no network: a pretrained encoder, with a probe on its features."""

import time

import numpy as np

from wscat_jax.models import pretrained
from wscat_jax.teachers import features, inference, outliers
from wscat_jax.teachers.interface import Images, PreparedTeacher, TeacherInputs
from wscat_jax.teachers.pseudo_labels import LabeledPredictions, PseudoLabels

DEFAULT_ENCODER = "facebook/dinov2-small"


def frozen(inputs: TeacherInputs) -> PreparedTeacher:
    from wscat_jax.teachers import probe  # Slow to import, and only this teacher needs it.

    name, encoder = inputs.source.name, pretrained.load(inputs.source, inputs.encoder_dtype)
    used = np.union1d(inputs.rows, np.flatnonzero(inputs.known_labels >= 0))
    labels = inputs.known_labels[used]

    def pseudo_label() -> PseudoLabels:
        start = time.monotonic()
        encoded = features.encode(encoder, inputs.train.originals, used)
        first_copy = None if inputs.first_copy is None else inputs.first_copy[used]
        fitted = probe.fit_predict(encoded, labels, inputs.num_classes, inputs.seed, first_copy)
        held_out = used[fitted.held_out]
        unseen = np.ones(len(held_out), bool)
        unfamiliar = used[outliers.find(encoded, labels, inputs.num_classes)]

        def predict(images: Images, rows: np.ndarray) -> np.ndarray:
            if images is inputs.train:  # The probe has labelled these as it was fitted.
                return fitted.probabilities[np.searchsorted(used, rows)]
            return fitted.predict(features.encode(encoder, images.originals, rows))

        return inference.pseudo_label(
            inputs,
            predict,
            seconds=time.monotonic() - start,
            outside_data=name,
            check=LabeledPredictions(held_out, fitted.held_out_probabilities, unseen),
        )._replace(outliers=unfamiliar)

    description = f"{name}, frozen, on {np.sum(labels >= 0)} labels. It brings outside data"
    return PreparedTeacher(description, pseudo_label)
