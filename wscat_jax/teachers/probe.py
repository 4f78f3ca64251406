"""Labels images from their features, by logistic regression. Its cost is linear in the images."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from wscat_jax.data.hashes import first_copies, short_hashes
from wscat_jax.teachers.outliers import unit_vectors

L2_PENALTY = 0.1  # The weight of half the squared weights, beside the summed cross-entropy.
MAX_ITERATIONS = 200  # The most iterations of L-BFGS in one fit.
MIN_FOLDS = 3
MAX_FOLDS = 10
# The number of folds times the number of labels aims at this. With many labels, a fit loses little
# by leaving out a large fold, and few folds save time.
MAX_FOLD_LABELS = 10_000
SCALE_BOUNDS = (0.5, 20)  # The range in which the calibration looks for the logits' scale.
CHUNK_SIZE = 4096  # About this many images are labelled at once.


class ProbeResult(NamedTuple):
    """A fitted probe and its predictions.

    Attributes:
        probabilities: [N, K] for all the images, from the probe that was fitted to every label.
        held_out: the indices of the labelled images that cross-validation could leave out.
        held_out_probabilities: [len(held_out), K], each from a probe that did not see its label.
        predict: maps the features [M, D] of other images to their probabilities [M, K].
    """

    probabilities: np.ndarray
    held_out: np.ndarray
    held_out_probabilities: np.ndarray
    predict: Callable[[np.ndarray], np.ndarray]


def fit_predict(
    features: np.ndarray,
    labels: np.ndarray,
    num_classes: int,
    seed: int,
    first_copy: np.ndarray | None = None,
) -> ProbeResult:
    """Fits a linear probe to the labelled features, and returns its predictions for all of them.

    Cross-validation calibrates the probe's confidence.

    Args:
        features: [N, D].
        labels: [N], with -1 for an unlabelled image.
        num_classes: K.
        seed: draws the folds.
        first_copy: [N], a number that all copies of one image share, so that they share a fold.
            With None, images count as copies if their features are equal.
    """
    centre = features.mean(axis=0, dtype=np.float64).astype(np.float32)

    def normalised(vectors: np.ndarray) -> np.ndarray:
        return unit_vectors(vectors - centre)

    labeled_rows = np.flatnonzero(labels >= 0)
    inputs = normalised(features[labeled_rows])
    targets = labels[labeled_rows]

    copy_groups = short_hashes(inputs) if first_copy is None else first_copy[labeled_rows]
    folds = _folds(targets, first_copies(copy_groups), seed)
    is_held_out = folds >= 0
    held_out_logits = _cross_validated_logits(inputs, targets, folds, num_classes)[is_held_out]
    scale = _calibrated_scale(held_out_logits, targets[is_held_out])
    weights = scale * _fit(inputs, targets, num_classes)

    def predict(vectors: np.ndarray) -> np.ndarray:
        chunks = np.array_split(vectors, 1 + len(vectors) // CHUNK_SIZE)
        probabilities = [special.softmax(normalised(chunk) @ weights, axis=1) for chunk in chunks]
        return np.concatenate(probabilities)

    return ProbeResult(
        probabilities=predict(features),
        held_out=labeled_rows[is_held_out],
        held_out_probabilities=special.softmax(scale * held_out_logits, axis=1),
        predict=predict,
    )


def _cross_validated_logits(
    inputs: np.ndarray, labels: np.ndarray, folds: np.ndarray, num_classes: int
) -> np.ndarray:
    """Returns each image's logits from a probe that was fitted without the image's fold.

    An image whose fold is -1 is in every fit, and gets logits of zero.
    """
    logits = np.zeros((len(labels), num_classes), np.float32)
    for fold in np.unique(folds[folds >= 0]):
        in_fold = folds == fold
        logits[in_fold] = inputs[in_fold] @ _fit(inputs[~in_fold], labels[~in_fold], num_classes)
    return logits


def _fit(inputs: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Returns the weights [D, K] of a logistic regression with an L2 penalty and no bias.

    Each class counts the same, however many labels it happens to have.
    """
    shape = (inputs.shape[1], num_classes)
    label_entries = (np.arange(len(labels)), labels)
    class_counts = np.bincount(labels)
    sample_weights = (class_counts.mean() / class_counts[labels]).astype(np.float32)

    def cost_and_gradient(flat_weights: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat_weights.reshape(shape)
        log_probs = special.log_softmax(inputs @ weights.astype(np.float32), axis=1)
        errors = np.exp(log_probs)
        errors[label_entries] -= 1
        gradient = L2_PENALTY * weights + inputs.T @ (sample_weights[:, None] * errors)
        cross_entropy = -sample_weights @ log_probs[label_entries].astype(float)
        return cross_entropy + L2_PENALTY * flat_weights @ flat_weights / 2, gradient.ravel()

    result = optimize.minimize(
        cost_and_gradient,
        np.zeros(shape).ravel(),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": MAX_ITERATIONS},
    )
    return result.x.reshape(shape).astype(np.float32)


def _folds(labels: np.ndarray, first_copy: np.ndarray, seed: int) -> np.ndarray:
    """Returns each image's fold for cross-validation, with every class spread over the folds.

    The only image of a class is in no fold, and gets -1.

    Args:
        labels: [N], none of which is -1.
        first_copy: [N], the index of each image's first copy. Copies share a fold.
        seed: shuffles the images of each class.
    """
    shuffled = np.random.default_rng(seed).permutation(np.unique(first_copy))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    class_counts = np.bincount(labels[by_class])
    rows = by_class[class_counts[labels[by_class]] > 1]

    num_folds = np.clip(MAX_FOLD_LABELS // len(labels), MIN_FOLDS, MAX_FOLDS)
    folds = np.full(len(labels), -1)
    folds[rows] = np.arange(len(rows)) % num_folds
    return folds[first_copy]


def _calibrated_scale(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the factor for the `logits` that minimises their cross-entropy, or 1 with no labels.

    The labels are smoothed, which keeps the factor finite if every prediction is right.
    """
    if not len(labels):
        return 1.0
    smoothing = 1 / (len(labels) + 2)

    def cross_entropy(scale: float) -> float:
        log_probs = special.log_softmax(scale * logits, axis=1)
        label_log_probs = log_probs[np.arange(len(labels)), labels]
        return -np.sum((1 - smoothing) * label_log_probs + smoothing * log_probs.mean(axis=1))

    return float(optimize.minimize_scalar(cross_entropy, bounds=SCALE_BOUNDS).x)
