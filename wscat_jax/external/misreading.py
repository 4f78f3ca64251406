"""Tests whether another way to read a model is clearly more accurate than the one in use.

An alternative is a way to prepare the images, together with an order of the classes. The best of
many alternatives would win by luck on the images that chose it. So the images fall into two halves:
each half chooses an alternative, and the other half scores that choice.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

IN_USE = ""  # The name of the way in which the images are prepared now.

# An alternative must gain this much accuracy, and this many standard errors of the paired gains.
MIN_LEAD = 0.1
MIN_STANDARD_ERRORS = 3
# It must also gain this many images, since fewer say little about their own standard error.
MIN_IMAGES_GAINED = MIN_STANDARD_ERRORS**2 / 2
# The accuracy that each change costs, so that the simpler of two similar alternatives wins.
COST_OF_CHANGE = 0.03
TIE_BREAK = 1e-9  # Keeps a class in its place unless the images speak for another place.


class Alternative(NamedTuple):
    """One way to read a model, and how accurate the model then is.

    Attributes:
        name: the name of its way to prepare the images.
        order: the class that each logit stands for.
        accuracy: the share of the images that it gets right, from 0 to 1.
    """

    name: str
    order: np.ndarray
    accuracy: float


def may_be_beaten(correct: np.ndarray) -> bool:
    """Returns whether enough images are wrong for an alternative to lead by `MIN_LEAD`.

    Args:
        correct: for each image, whether the model gets it right as it is read now.
    """
    return bool(correct.mean() <= 1 - MIN_LEAD)


def find(
    predictions: Mapping[str, np.ndarray], labels: np.ndarray, num_classes: int
) -> Alternative | None:
    """Returns the best alternative if it is clearly more accurate than the way in use, or None.

    It must also lead when every class counts the same. Otherwise a model that merely confuses a
    common class with a rare one would be taken to have them in the wrong order.

    Args:
        predictions: for each way to prepare the images, by its name, the index of each image's
            largest logit. The way in use has the name `IN_USE`.
        labels: the true classes.
        num_classes: the number of logits.
    """
    if len(labels) < 2:  # There are no two halves.
        return None
    gains = _held_out_gains(predictions, labels, num_classes)
    lead = gains.mean()
    balanced_lead = gains @ _balancing_weights(labels)
    standard_error = gains.std() / np.sqrt(len(gains))
    if min(lead, balanced_lead) < MIN_LEAD or lead < MIN_STANDARD_ERRORS * standard_error:
        return None
    if gains.sum() < MIN_IMAGES_GAINED:
        return None
    return _best_alternative(predictions, labels, num_classes)


def _held_out_gains(
    predictions: Mapping[str, np.ndarray], labels: np.ndarray, num_classes: int
) -> np.ndarray:
    """Returns what each image gains from the alternative that the other half of the images chooses.

    The gain is 1 if only the alternative gets the image right, -1 if only the way in use does, and
    otherwise 0.
    """
    rank_by_class = np.argsort(np.argsort(labels, stable=True))
    is_first_half = rank_by_class % 2 == 0  # So each class is split evenly.
    gains = -(predictions[IN_USE] == labels).astype(float)
    for is_scored in (is_first_half, ~is_first_half):
        of_other_half = {name: predicted[~is_scored] for name, predicted in predictions.items()}
        chosen = _best_alternative(of_other_half, labels[~is_scored], num_classes)
        gains[is_scored] += chosen.order[predictions[chosen.name][is_scored]] == labels[is_scored]
    return gains


def _best_alternative(
    predictions: Mapping[str, np.ndarray], labels: np.ndarray, num_classes: int
) -> Alternative:
    """Returns the preparation and class order with the best accuracy by class, less their cost.

    Another preparation and another order each cost `COST_OF_CHANGE`. The result may be the way
    that is in use.
    """
    weights = _balancing_weights(labels)
    candidates = []
    scores = []
    for name, predicted in predictions.items():
        for is_reordered in (False, True):
            if is_reordered:
                order = _best_order(predicted, labels, num_classes)
            else:
                order = np.arange(num_classes)
            correct = order[predicted] == labels
            num_changes = int(name != IN_USE) + int(is_reordered)
            candidates.append(Alternative(name, order, float(correct.mean())))
            scores.append(correct @ weights - COST_OF_CHANGE * num_changes)
    return candidates[int(np.argmax(scores))]


def _best_order(predicted: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Returns the class for each logit under which the predictions best agree with the labels.

    The result is a permutation. If the data has fewer than half of the model's classes, only those
    change places.
    """
    from scipy import optimize  # It takes a second to import.

    present = np.unique(labels)
    movable = np.arange(num_classes) if num_classes <= 2 * len(present) else present
    is_counted = np.isin(predicted, movable)
    rows = np.searchsorted(movable, predicted[is_counted])
    columns = np.searchsorted(movable, labels[is_counted])
    confusion = TIE_BREAK * np.eye(len(movable))
    np.add.at(confusion, (rows, columns), _balancing_weights(labels)[is_counted])
    _, assigned_columns = optimize.linear_sum_assignment(confusion, maximize=True)
    order = np.arange(num_classes)
    order[movable] = movable[assigned_columns]
    return order


def _balancing_weights(labels: np.ndarray) -> np.ndarray:
    """Returns a weight for each image, such that all classes weigh the same and the sum is 1."""
    counts = np.bincount(labels)
    return 1 / (counts[labels] * np.count_nonzero(counts))
