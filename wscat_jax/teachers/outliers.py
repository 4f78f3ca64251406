"""Finds the unlabelled images whose features resemble no class."""

import numpy as np

QUANTILE = 0.01  # An outlier is less like any class than all but so many of the labelled images.
CHUNK_SIZE = 4096


def find(features: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Rows whose label is -1, with the least alike first.

    An image's likeness is its highest cosine similarity to the mean of a class. A labelled image
    is left out of its own class's mean, so that it is judged as an unlabelled one would be.
    """
    known, unlabeled = np.flatnonzero(labels >= 0), np.flatnonzero(labels < 0)
    own, classes = _unit(features[known]), labels[known]
    sums = np.zeros((num_classes, features.shape[1]), np.float32)
    np.add.at(sums, classes, own)
    similarity = own @ _unit(sums).T
    similarity[np.arange(len(own)), classes] = np.sum(own * _unit(sums[classes] - own), axis=1)
    has_peers = np.bincount(classes)[classes] > 1
    if not has_peers.any():
        return unlabeled[:0]
    threshold = np.quantile(similarity[has_peers].max(axis=1), QUANTILE, method="lower")
    parts = np.array_split(unlabeled, 1 + len(unlabeled) // CHUNK_SIZE)
    likeness = np.concatenate([(_unit(features[p]) @ _unit(sums).T).max(axis=1) for p in parts])
    order = np.argsort(likeness, kind="stable")
    return unlabeled[order[likeness[order] < threshold]]


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)
