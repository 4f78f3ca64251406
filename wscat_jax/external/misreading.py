"""Finds out whether another way to read a model is clearly more accurate than the one in use.

The images fall into two halves. Each half chooses an alternative, and the other half scores it.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

MIN_LEAD = 0.1  # In accuracy.
MIN_STANDARD_ERRORS = 3
COST_OF_CHANGE = 0.03  # In accuracy. Of two alternatives that are about as good, the simpler wins.


class Alternative(NamedTuple):
    name: str  # Of its way to prepare the images. The one in use is called "".
    order: np.ndarray  # The class that each logit stands for.
    accuracy: float


def may_be_beaten(correct: np.ndarray) -> bool:
    return bool(correct.mean() <= 1 - MIN_LEAD)


def find(
    predictions: Mapping[str, np.ndarray], labels: np.ndarray, num_classes: int
) -> Alternative | None:
    """The best alternative, if it leads by `MIN_LEAD` and by `MIN_STANDARD_ERRORS` paired ones.

    It must also lead when every class counts the same. Otherwise a model that merely confuses a
    common class with a rare one would be taken to have them in the wrong order.

    Args:
        predictions: the largest logit of each image, for each way to prepare the images.
        labels: the true classes.
        num_classes: the number of logits.
    """
    is_first_half = np.argsort(np.argsort(labels, stable=True)) % 2 == 0
    gains = -(predictions[""] == labels).astype(float)
    for half in (is_first_half, ~is_first_half) if len(labels) > 1 else ():
        chosen = _choose({k: v[~half] for k, v in predictions.items()}, labels[~half], num_classes)
        gains[half] += chosen.order[predictions[chosen.name][half]] == labels[half]
    lead, error = gains.mean(), gains.std() / np.sqrt(len(gains))
    if min(lead, gains @ _weights(labels)) < MIN_LEAD or lead < MIN_STANDARD_ERRORS * error:
        return None
    if gains.sum() < MIN_STANDARD_ERRORS**2 / 2:  # So few images say little of their own spread.
        return None
    return _choose(predictions, labels, num_classes)


def _choose(
    predictions: Mapping[str, np.ndarray], labels: np.ndarray, num_classes: int
) -> Alternative:
    scored, weights, as_it_is = [], _weights(labels), np.arange(num_classes)
    for name, predicted in predictions.items():
        orders = [as_it_is, _best_order(predicted, labels, num_classes)]
        for num_changes, order in enumerate(orders, bool(name)):
            correct = order[predicted] == labels
            score = correct @ weights - COST_OF_CHANGE * num_changes
            scored.append((score, Alternative(name, order, float(correct.mean()))))
    return max(scored, key=lambda each: each[0])[1]


def _best_order(predicted: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """If the data has only a few of the model's classes, only those change places."""
    from scipy import optimize  # It takes a second to import.

    order, present = np.arange(num_classes), np.unique(labels)
    moved = order.copy() if num_classes <= 2 * len(present) else present
    is_moved, agreement = np.isin(predicted, moved), 1e-9 * np.eye(len(moved))
    cells = (np.searchsorted(moved, classes[is_moved]) for classes in (predicted, labels))
    np.add.at(agreement, tuple(cells), _weights(labels)[is_moved])
    order[moved] = moved[optimize.linear_sum_assignment(agreement, maximize=True)[1]]
    return order


def _weights(labels: np.ndarray) -> np.ndarray:
    """They add up to 1, and to the same for each class."""
    counts = np.bincount(labels)
    return 1 / (counts[labels] * np.count_nonzero(counts))
