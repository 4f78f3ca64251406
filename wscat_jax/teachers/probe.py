"""Labels images from their features, by logistic regression. Its cost is linear in the images."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from wscat_jax.data.hashes import first_copies, short_hashes

L2_PENALTY = 0.1  # On half the squared weights, beside the summed cross-entropy.
MIN_FOLDS, MAX_FOLDS = 3, 10
MAX_FOLD_LABELS = 10_000  # Summed over the folds. Many labels miss a larger fold less.
CHUNK_SIZE = 4096


class ProbeResult(NamedTuple):
    probabilities: np.ndarray  # [N, K], from every label.
    held_out: np.ndarray  # The labelled rows that cross-validation could leave out.
    held_out_probabilities: np.ndarray  # Each from a model that did not see its label.
    predict: Callable[[np.ndarray], np.ndarray]  # The probabilities for other images' features.


def fit_predict(
    features: np.ndarray,
    labels: np.ndarray,
    num_classes: int,
    seed: int,
    first_copy: np.ndarray | None = None,
) -> ProbeResult:
    """Fits a probe, and calibrates its confidence by cross-validation.

    `labels` are -1 where there is none. Rows share a fold if `first_copy` is equal for them or,
    without that, if their features are equal.
    """
    centre = features.mean(axis=0, dtype=np.float64).astype(np.float32)

    def normalised(rows: np.ndarray) -> np.ndarray:
        centred = rows - centre
        return centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-6)

    known = np.flatnonzero(labels >= 0)
    inputs, targets = normalised(features[known]), labels[known]
    groups = short_hashes(inputs) if first_copy is None else first_copy[known]
    folds = _folds(targets, first_copies(groups), seed)
    logits = np.zeros((len(known), num_classes), np.float32)
    for fold in np.unique(folds[folds >= 0]):
        out = folds == fold
        logits[out] = inputs[out] @ _fit(inputs[~out], targets[~out], num_classes)
    held = folds >= 0
    scale = _calibration(logits[held], targets[held])
    weights = scale * _fit(inputs, targets, num_classes)

    def predict(rows: np.ndarray) -> np.ndarray:
        parts = np.array_split(rows, 1 + len(rows) // CHUNK_SIZE)
        return np.concatenate([special.softmax(normalised(x) @ weights, axis=1) for x in parts])

    held_out_probabilities = special.softmax(scale * logits[held], axis=1)
    return ProbeResult(predict(features), known[held], held_out_probabilities, predict)


def _fit(inputs: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """The weights [D, K]. Each class counts the same, however many labels it happens to have."""
    shape, indices = (inputs.shape[1], num_classes), (np.arange(len(labels)), labels)
    counts = np.bincount(labels)
    sample_weights = (counts.mean() / counts[labels]).astype(np.float32)

    def cost(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(shape)
        log_probs = special.log_softmax(inputs @ weights.astype(np.float32), axis=1)
        errors = np.exp(log_probs)
        errors[indices] -= 1
        grad = L2_PENALTY * weights + inputs.T @ (sample_weights[:, None] * errors)
        cross_entropy = -sample_weights @ log_probs[indices].astype(float)
        return cross_entropy + L2_PENALTY * flat @ flat / 2, grad.ravel()

    start, options = np.zeros(shape).ravel(), {"maxiter": 200}
    best = optimize.minimize(cost, start, jac=True, method="L-BFGS-B", options=options)
    return best.x.reshape(shape).astype(np.float32)


def _folds(labels: np.ndarray, first_copy: np.ndarray, seed: int) -> np.ndarray:
    """Deals each class out over the folds. A class's only image is in none, and gets -1.

    The copies of an image share its fold.
    """
    shuffled = np.random.default_rng(seed).permutation(np.unique(first_copy))
    rows = shuffled[np.argsort(labels[shuffled], kind="stable")]
    rows = rows[np.bincount(labels[rows])[labels[rows]] > 1]
    num_folds = np.clip(MAX_FOLD_LABELS // len(labels), MIN_FOLDS, MAX_FOLDS)
    folds = np.full(len(labels), -1)
    folds[rows] = np.arange(len(rows)) % num_folds
    return folds[first_copy]


def _calibration(logits: np.ndarray, labels: np.ndarray) -> float:
    """The scale of the logits that fits best. Smoothed labels keep it finite if all are right."""
    smoothing = 1 / (len(labels) + 2)

    def cost(scale: float) -> float:
        log_probs = special.log_softmax(scale * logits, axis=1)
        of_labels = log_probs[np.arange(len(labels)), labels]
        return -np.sum((1 - smoothing) * of_labels + smoothing * log_probs.mean(axis=1))

    return float(optimize.minimize_scalar(cost, bounds=(0.5, 20)).x) if len(labels) else 1.0
