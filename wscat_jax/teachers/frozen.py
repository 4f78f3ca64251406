"""The teacher that trains no network: a pretrained encoder, with a probe on its features."""

import time

import numpy as np

from wscat_jax.models import pretrained
from wscat_jax.teachers import features, inference, outliers
from wscat_jax.teachers.interface import Images, PreparedTeacher, TeacherInputs
from wscat_jax.teachers.pseudo_labels import LabeledPredictions, PseudoLabels

DEFAULT_ENCODER = "facebook/dinov2-small"


def frozen(inputs: TeacherInputs) -> PreparedTeacher:
    """Loads a pretrained encoder, and returns a teacher that fits a linear probe to its features.

    The probe learns from every known label, the validation images' included. The teacher also
    finds the unlabelled images that resemble no class.
    """
    from wscat_jax.teachers import probe  # Slow to import, and only this teacher needs it.

    features.check_channels(inputs.train.pixels.shape[-1])
    encoder_name = inputs.source.name
    encoder = pretrained.load(inputs.source, inputs.encoder_dtype)
    # The probe sees only these rows, so its indices are positions among them.
    encoded_rows = np.union1d(inputs.rows, np.flatnonzero(inputs.known_labels >= 0))
    labels = inputs.known_labels[encoded_rows]

    def pseudo_label() -> PseudoLabels:
        start = time.monotonic()
        encoded = features.encode(encoder, inputs.train.originals, encoded_rows)
        first_copy = None if inputs.first_copy is None else inputs.first_copy[encoded_rows]
        fitted = probe.fit_predict(encoded, labels, inputs.num_classes, inputs.seed, first_copy)
        cross_validated = LabeledPredictions(
            rows=encoded_rows[fitted.held_out],
            probabilities=fitted.held_out_probabilities,
            unseen=np.ones(len(fitted.held_out), bool),
        )
        outlier_rows = encoded_rows[outliers.find(encoded, labels, inputs.num_classes)]

        def predict(images: Images, rows: np.ndarray) -> np.ndarray:
            if images is inputs.train:  # The probe has labelled these as it was fitted.
                return fitted.probabilities[np.searchsorted(encoded_rows, rows)]
            return fitted.predict(features.encode(encoder, images.originals, rows))

        pseudo = inference.pseudo_label(
            inputs,
            predict,
            seconds=time.monotonic() - start,
            outside_data=encoder_name,
            check=cross_validated,
            input_size=features.input_size(encoder),
        )
        return pseudo._replace(outliers=outlier_rows)

    description = f"{encoder_name}, frozen, on {np.sum(labels >= 0)} labels. It brings outside data"
    return PreparedTeacher(description, pseudo_label)
