"""Another reading of a model is found only if it is clearly more accurate."""

import collections

import numpy as np

from wscat_jax.external import misreading


def find(predicted, labels, num_classes=12):
    return misreading.find({"": predicted}, labels, num_classes)


def test_another_order_of_the_classes_is_found():
    labels, order = np.arange(60) % 12, np.argsort(list(map(str, range(12))))
    found = find(np.argsort(order)[labels], labels)
    assert (found.order.tolist(), found.accuracy) == (order.tolist(), 1)


def test_a_model_that_is_merely_bad_is_not_taken_to_be_misread():
    uneven, rng = np.repeat([0, 1, 2], [20, 140, 40]), np.random.default_rng(0)
    assert not find(np.zeros(200, int), uneven, 3)
    assert not find(np.where(uneven == 1, 0, uneven), uneven, 3)
    sizes = [(2, 12), (3, 30), (12, 24), (12, 200)] * 50
    guesses = (find(*rng.integers(k, size=(2, n)), k) for k, n in sizes)
    assert collections.Counter(map(bool, guesses))[True] <= 2
