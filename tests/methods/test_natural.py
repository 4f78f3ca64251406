import jax
import numpy as np

from tests.support import LinearCase
from wscat_jax import losses
from wscat_jax.data import augment, randaugment


def test_cutmix_mixes_the_labels_as_it_mixes_the_pixels(monkeypatch):
    corner = np.arange(4).reshape(2, 2, 1) == 0
    monkeypatch.setattr(augment, "random_box", lambda *_, max_area: corner)
    monkeypatch.setattr(augment, "zoom", lambda key, image, max_change: image)
    monkeypatch.setattr(augment, "jitter", lambda key, image, max_change: 1 - image)
    case = LinearCase()
    images, labels = case.batch.images, np.eye(3)[case.batch.labels]
    mixed = 1 - np.where(corner, np.roll(images, 1, axis=0), images)
    targets = 0.75 * labels + 0.25 * np.roll(labels, 1, axis=0)
    logits = mixed.reshape(6, 4) @ case.weights
    expected = losses.cross_entropy(logits, targets, label_smoothing=0.1).mean()
    outcome = case.outcome("cutmix")
    np.testing.assert_allclose(outcome.loss, expected, rtol=1e-5)
    np.testing.assert_allclose(outcome.passes[0].statistics, images[::4].mean(), rtol=1e-5)


def test_the_mean_teachers_loss():
    case = LinearCase(labels=(2, 0, -1, -1, -1, -1))
    own, averaged = (case.batch.images.reshape(6, 4) @ w for w in (case.weights, case.average))
    ce = losses.cross_entropy(own[:2], np.array([2, 0]), label_smoothing=0.1).mean()
    distance = np.mean((jax.nn.softmax(own[2:]) - jax.nn.softmax(averaged[2:])) ** 2)
    expected = ce + np.exp(-1.25) * 50 * distance
    np.testing.assert_allclose(case.outcome("mean_teacher").loss, expected, rtol=1e-5)


def test_fixmatch_trains_distorted_images_on_confident_guesses(monkeypatch):
    monkeypatch.setattr(randaugment, "strong_augment", lambda key, image: 1 - image)
    case = LinearCase(labels=(2, 0, -1, -1, -1, -1))
    flat = case.batch.images.reshape(6, 4)
    guesses = jax.nn.softmax(flat[2:] @ case.weights)
    threshold = float(np.median(guesses.max(axis=1)))
    each = losses.cross_entropy((1 - flat[2:]) @ case.weights, guesses.argmax(axis=1))
    ce = losses.cross_entropy(flat[:2] @ case.weights, np.array([2, 0])).mean()
    outcome = case.outcome("fixmatch", threshold=threshold)
    assert outcome.metrics["confident"] == 0.5
    expected = ce + np.mean(each * (guesses.max(axis=1) > threshold))
    np.testing.assert_allclose(outcome.loss, expected, rtol=1e-5)


def test_soft_labels_are_the_cross_entropys_targets():
    case = LinearCase()
    case.batch = case.batch._replace(soft_labels=np.full((6, 3), 1 / 3))
    expected = -jax.nn.log_softmax(case.batch.images.reshape(6, 4) @ case.weights).mean()
    np.testing.assert_allclose(case.outcome("wscat").metrics["ce"], expected, rtol=1e-5)
