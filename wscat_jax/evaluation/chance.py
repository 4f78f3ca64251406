"""Judges whether a model's answers are any better than chance.

Every class counts the same here, so that answering the commonest class gains nothing.
"""

import numpy as np

from wscat_jax.results import accuracy_interval


def is_clearly_better(predictions: np.ndarray, labels: np.ndarray, num_classes: int) -> bool:
    """Returns whether the 95% interval of the mean accuracy by class lies wholly above chance."""
    low, _ = accuracy_interval(_accuracy(predictions, labels), len(labels))
    return low > _chance(labels, num_classes)


def is_constant(predictions: np.ndarray, labels: np.ndarray) -> bool:
    """Returns whether the model gives one class to all the images, although they have several."""
    return len(set(predictions)) == 1 and len(set(labels)) > 1


def describe_failure(predictions: np.ndarray, labels: np.ndarray, num_classes: int) -> str | None:
    """Returns a phrase on how the answers are no better than chance, or None if they are better.

    Few images can show nothing clearly. So an accuracy that is nearer to 100% than to chance also
    counts as better.

    Args:
        predictions: the class that the model gives each image.
        labels: the true classes.
        num_classes: the number of logits.
    """
    if is_constant(predictions, labels):
        return f"gives one class to all of {len(labels)} images"
    accuracy = _accuracy(predictions, labels)
    chance = _chance(labels, num_classes)
    if accuracy >= (100 + chance) / 2 or is_clearly_better(predictions, labels, num_classes):
        return None
    return (
        f"is no better than chance: it is right on {accuracy:.1f}% of {len(labels)} images, by "
        f"the mean over the classes, where a guess gets {chance:.1f}%"
    )


def _accuracy(predictions: np.ndarray, labels: np.ndarray) -> float:
    """Returns the mean of the classes' accuracies, in percent."""
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return 100 * float(np.mean(np.bincount(classes, predictions == labels) / counts))


def _chance(labels: np.ndarray, num_classes: int) -> float:
    """Returns the accuracy of a random guess among the classes of the labels, in percent.

    If the labels have only one class, the guess is among the model's `num_classes`.
    """
    num_present = len(np.unique(labels))
    return 100 / (num_present if num_present > 1 else num_classes)
