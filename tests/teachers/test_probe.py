import tracemalloc

import numpy as np
import pytest

from wscat_jax.teachers import outliers, probe


def clusters(size, num_classes, per_class, noise):
    """Features far from the origin, their classes, and a few of those as labels."""
    rng, truth = np.random.default_rng(0), np.arange(size) % num_classes
    features = 50 + rng.normal(size=(num_classes, 32))[truth] + noise * rng.normal(size=(size, 32))
    labels = np.where(np.arange(size) < per_class * num_classes, truth, -1)
    return features.astype(np.float16), truth, labels


def test_cross_validation_and_confidence_foretell_the_accuracy():
    features, truth, labels = clusters(4000, 10, 40, noise=2.5)
    answers = probe.fit_predict(features, labels, 10, seed=0)
    accuracy = np.mean((answers.probabilities.argmax(axis=1) == truth)[400:])
    foretold = np.mean(answers.held_out_probabilities.argmax(axis=1) == truth[answers.held_out])
    assert 0.5 < accuracy < 0.8
    assert answers.held_out.tolist() == list(range(400))
    assert foretold == pytest.approx(accuracy, abs=0.05)
    assert answers.probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.05)


def test_cross_validation_of_random_labels_is_a_guess():
    features, _, labels = clusters(200, 4, 10, noise=100)
    answers = probe.fit_predict(features, labels, 4, seed=0)
    assert np.mean(answers.probabilities.argmax(axis=1)[:40] == labels[:40]) > 0.8
    assert np.mean(answers.held_out_probabilities.argmax(axis=1) == labels[:40]) < 0.45


def test_copies_of_an_image_do_not_vouch_for_each_other():
    features, _, labels = clusters(40, 4, 10, noise=100)
    answers = probe.fit_predict(np.tile(features, (3, 1)), np.tile(labels, 3), 4, seed=0)
    assert np.mean(answers.held_out_probabilities.argmax(axis=1) == np.tile(labels, 3)) < 0.45


def test_many_labels_take_fewer_folds():
    folds = [probe._folds(np.arange(n) % 100, np.arange(n), 0).max() + 1 for n in (1000, 3000)]
    assert folds == [10, 3]


def test_images_of_no_class_are_found_and_few_others():
    features, truth, labels = clusters(2000, 10, 20, noise=0.5)
    labels[truth == 9] = -1
    found = outliers.find(features - np.float16(50), labels, 9)
    assert np.sum(truth[found] == 9) > 190
    assert np.sum(truth[found] != 9) < 40


@pytest.mark.parametrize("many", [1, 30])
def test_a_class_with_one_label_is_learnt_and_never_left_out(many):
    features, truth, labels = clusters(400, 4, many, noise=0.5)
    labels[4:][labels[4:] > 0] = -1
    answers = probe.fit_predict(features, labels, 4, seed=0)
    assert np.mean(answers.probabilities.argmax(axis=1) == truth) > 0.97
    assert labels[answers.held_out].tolist() == [0] * (many if many > 1 else 0)


def test_memory_is_that_of_the_answers():
    features, _, labels = clusters(100_000, 4, 5, noise=1)
    tracemalloc.start()
    probe.fit_predict(features, labels, 4, seed=0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < features.nbytes


def test_the_variants_of_an_image_share_a_fold():
    rng, shown = np.random.default_rng(0), np.tile(np.arange(60), 5)
    features = rng.normal(size=(60, 64))[shown] + rng.normal(0, 0.01, (300, 64))
    labels = rng.integers(0, 4, 60)[shown]
    answers = probe.fit_predict(features.astype(np.float32), labels, 4, 0, first_copy=shown)
    guesses = answers.held_out_probabilities.argmax(axis=1)
    assert np.mean(guesses == labels[answers.held_out]) < 0.5
