"""Finds the unlabelled images whose features resemble no class."""

import numpy as np

# An outlier is less like every class than all but this fraction of the labelled images are.
QUANTILE = 0.01
CHUNK_SIZE = 4096  # About this many unlabelled images are compared with the classes at once.
MIN_NORM = 1e-6  # Keeps a vector of zeros from being divided by zero.


def find(features: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Returns the rows of the unlabelled images that resemble no class, with the least alike first.

    An image's likeness is its highest cosine similarity to the mean of a class. An outlier has a
    lower likeness than nearly all labelled images. If no class has two labels, there is none.

    Args:
        features: [N, D].
        labels: [N], with -1 for an unlabelled image.
        num_classes: the number of classes.
    """
    labeled_rows = np.flatnonzero(labels >= 0)
    unlabeled_rows = np.flatnonzero(labels < 0)
    labeled_features = unit_vectors(features[labeled_rows])
    classes = labels[labeled_rows]
    class_sums = np.zeros((num_classes, features.shape[1]), np.float32)
    np.add.at(class_sums, classes, labeled_features)
    class_directions = unit_vectors(class_sums)

    # A labelled image is left out of its own class's mean, so that it is judged as an unlabelled
    # one would be. The only image of a class cannot be judged so.
    has_peers = np.bincount(classes)[classes] > 1
    if not has_peers.any():
        return unlabeled_rows[:0]
    similarity = labeled_features @ class_directions.T
    peer_directions = unit_vectors(class_sums[classes] - labeled_features)
    similarity_to_peers = np.sum(labeled_features * peer_directions, axis=1)
    similarity[np.arange(len(classes)), classes] = similarity_to_peers
    threshold = np.quantile(similarity[has_peers].max(axis=1), QUANTILE, method="lower")

    likeness_by_chunk = []
    for chunk in np.array_split(unlabeled_rows, 1 + len(unlabeled_rows) // CHUNK_SIZE):
        likeness_by_chunk.append((unit_vectors(features[chunk]) @ class_directions.T).max(axis=1))
    likeness = np.concatenate(likeness_by_chunk)
    order = np.argsort(likeness, kind="stable")
    return unlabeled_rows[order[likeness[order] < threshold]]


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    """Returns the rows of `vectors` in float32, each scaled to length 1. Zeros stay zeros."""
    vectors = vectors.astype(np.float32)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), MIN_NORM)
