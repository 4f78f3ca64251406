"""The teacher that trains no network: a pretrained encoder, with a probe on its features."""

import math
import time
from typing import NamedTuple

import numpy as np

from wscat_jax.data.hashes import short_hashes
from wscat_jax.models import pretrained
from wscat_jax.teachers import colors, features, inference, outliers
from wscat_jax.teachers.interface import Images, PreparedTeacher, TeacherInputs
from wscat_jax.teachers.pseudo_labels import LabeledPredictions, PseudoLabels

DEFAULT_ENCODER = "facebook/dinov2-small"
# A probe that only decides a setting, such as whether colours help, takes at most this many images.
MAX_CHECK_IMAGES = 2000
MIN_COLOR_GAIN = 2  # The standard errors by which colours must raise the probe's accuracy.
MIN_SPREAD = 1e-6  # Keeps equal histograms from being divided by zero.


class FittedTeacher(NamedTuple):
    """A frozen teacher whose probe has been fitted to some rows of the training images.

    Attributes:
        encoded: the encoder's features of those rows.
        probabilities: the teacher's class probabilities for those rows.
        check: its cross-validated predictions for the labelled ones among them.
        predict: gives its probabilities for other images.
    """

    encoded: np.ndarray
    probabilities: np.ndarray
    check: LabeledPredictions
    predict: inference.Predict


def frozen(inputs: TeacherInputs) -> PreparedTeacher:
    """Loads a pretrained encoder, and returns a teacher that fits a linear probe to its features.

    The probe learns from every known label, the validation images' included. The teacher also
    finds the unlabelled images that resemble no class.
    """
    features.check_channels(inputs.train.pixels.shape[-1])
    encoder_name = inputs.source.name
    encoder = pretrained.load(inputs.source, inputs.encoder_dtype)
    # The probe sees only these rows, so its indices are positions among them.
    encoded_rows = np.union1d(inputs.rows, np.flatnonzero(inputs.known_labels >= 0))
    labels = inputs.known_labels[encoded_rows]

    def pseudo_label() -> PseudoLabels:
        start = time.monotonic()
        first_copy = None if inputs.first_copy is None else inputs.first_copy[encoded_rows]
        fitted = fit(
            encoder, inputs.train, encoded_rows, labels, inputs.num_classes, inputs.seed, first_copy
        )
        outlier_rows = encoded_rows[outliers.find(fitted.encoded, labels, inputs.num_classes)]

        def predict(images: Images, rows: np.ndarray) -> np.ndarray:
            if images is inputs.train:  # The probe has labelled these as it was fitted.
                return fitted.probabilities[np.searchsorted(encoded_rows, rows)]
            return fitted.predict(images, rows)

        pseudo = inference.pseudo_label(
            inputs,
            predict,
            seconds=time.monotonic() - start,
            outside_data=encoder_name,
            check=fitted.check,
            input_size=features.input_size(encoder),
        )
        return pseudo._replace(outliers=outlier_rows)

    description = f"{encoder_name}, frozen, on {np.sum(labels >= 0)} labels. It brings outside data"
    return PreparedTeacher(description, pseudo_label)


def fit(
    encoder: pretrained.Encoder,
    images: Images,
    rows: np.ndarray,
    labels: np.ndarray,
    num_classes: int,
    seed: int,
    first_copy: np.ndarray | None = None,
) -> FittedTeacher:
    """Encodes these `rows` of the images, and fits a linear probe to the labelled ones.

    An encoder such as DINOv2 was trained to ignore colour. So the probe gets colour histograms too,
    if cross-validation shows that they clearly help.

    Args:
        encoder: the frozen encoder.
        images: the training images.
        rows: those of them to encode.
        labels: the label of each of the `rows`, or -1 where there is none.
        num_classes: the number of classes.
        seed: draws the folds of the cross-validation.
        first_copy: for each of the `rows`, a number that all copies of one image share.
    """
    from wscat_jax.teachers import probe  # Slow to import, and only this teacher needs it.

    encoded = features.encode(encoder, images.originals, rows)
    if first_copy is None:
        first_copy = short_hashes(encoded)

    labeled = np.flatnonzero(labels >= 0)
    sample = np.random.default_rng(seed).permutation(labeled)[:MAX_CHECK_IMAGES]
    histograms = colors.histograms(images.pixels, rows[sample])
    color_scale = _color_scale(
        encoded[sample], histograms, labels[sample], num_classes, seed, first_copy[sample]
    )

    def probe_inputs(vectors: np.ndarray, source: Images, source_rows: np.ndarray) -> np.ndarray:
        """Returns the images' features, followed by their colours if the probe uses those."""
        if not color_scale:
            return vectors
        scaled = color_scale * colors.histograms(source.pixels, source_rows)
        return np.hstack([vectors, scaled], dtype=vectors.dtype)

    inputs = probe_inputs(encoded, images, rows)
    fitted = probe.fit_predict(inputs, labels, num_classes, seed, first_copy)

    def predict(other: Images, other_rows: np.ndarray) -> np.ndarray:
        vectors = features.encode(encoder, other.originals, other_rows)
        return fitted.predict(probe_inputs(vectors, other, other_rows))

    check = LabeledPredictions(
        rows=rows[fitted.held_out],
        probabilities=fitted.held_out_probabilities,
        unseen=np.ones(len(fitted.held_out), bool),
    )
    return FittedTeacher(encoded, fitted.probabilities, check, predict)


def _color_scale(
    encoded: np.ndarray,
    histograms: np.ndarray,
    labels: np.ndarray,
    num_classes: int,
    seed: int,
    first_copy: np.ndarray,
) -> float:
    """Returns the factor by which the probe takes colour histograms, or 0 if they do not help.

    The factor gives the histograms the same spread as the features. Each array has a row for each
    of some labelled images, on which a probe is cross-validated with and without the histograms.
    """
    from wscat_jax.teachers import probe  # Slow to import.

    def is_right(vectors: np.ndarray) -> np.ndarray:
        fitted = probe.fit_predict(vectors, labels, num_classes, seed, first_copy)
        return fitted.held_out_probabilities.argmax(axis=1) == labels[fitted.held_out]

    scale = _spread(encoded) / max(_spread(histograms), MIN_SPREAD)
    with_colors = np.hstack([encoded, scale * histograms])
    return scale if _is_clearly_better(is_right(with_colors), is_right(encoded)) else 0.0


def _spread(vectors: np.ndarray) -> float:
    """Returns the root mean square of the distances from the `vectors` [N, D] to their mean."""
    return math.sqrt(vectors.var(axis=0, dtype=np.float64).sum())


def _is_clearly_better(first_is_right: np.ndarray, second_is_right: np.ndarray) -> bool:
    """Returns whether one classifier beats another on the same images, by McNemar's test."""
    gained = int(np.sum(first_is_right & ~second_is_right))
    lost = int(np.sum(second_is_right & ~first_is_right))
    return gained - lost > MIN_COLOR_GAIN * math.sqrt(gained + lost)
