"""The example of SRST-AWR, against its formula in NumPy."""

import dataclasses

import jax
import numpy as np
import pytest

from examples.srst_awr import SrstAwrSettings, loss
from tests.support import SETTINGS, LinearCase
from wscat_jax import methods, objectives

OWN = SrstAwrSettings(weight=7.0, distillation=3.0, temperature=1.5, clean_share=0.3)
SMOOTHED = dataclasses.replace(SETTINGS, epsilon=0.2, label_smoothing=0.2, own=OWN)
IS_LABELED = np.array([True, True, False, False, False, False])
CASE = LinearCase()


def make_batch(is_soft):
    """The batch of `CASE`, in which the last four labels are a teacher's."""
    probs = np.eye(3, dtype=np.float32)[CASE.batch.labels]
    probs[2:] = 0.6 * probs[2:] + 0.4 * np.random.default_rng(0).dirichlet(np.ones(3), 4)
    return CASE.batch._replace(soft_labels=probs if is_soft else None, is_labeled=IS_LABELED)


def outcome_of(weights, batch, settings=SMOOTHED, axis_name=None):
    context = methods.Context(CASE.forward, None, 0.5, axis_name)
    return loss(settings, context, {"model": weights}, batch)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


def kl(target, probs):
    return sum(t * np.log(t / p) for t, p in zip(target, probs, strict=True) if t > 0)


def formula(weights, batch, adversarial):
    """The loss in float64, one image at a time."""
    supervised, unsupervised = [], []
    for row, label in enumerate(batch.labels):
        logits = batch.images[row].ravel().astype(float) @ weights
        clean, attacked = softmax(logits), softmax(adversarial[row].astype(float) @ weights)
        one_hot = np.eye(3)[label]
        if batch.is_labeled[row]:
            supervised.append(-(0.8 * one_hot + 0.2 / 3) @ np.log(clean))
            continue
        teacher = one_hot if batch.soft_labels is None else batch.soft_labels[row].astype(float)
        softened = teacher ** (1 / 1.5) / np.sum(teacher ** (1 / 1.5))
        weight = 0.3 * teacher @ clean + 0.7 * (1 - teacher @ attacked)
        distillation = kl(softened, softmax(logits / 1.5))
        unsupervised.append(3 * distillation + 7 * weight * kl(clean, attacked))
    return np.mean(supervised) + np.mean(unsupervised)


@pytest.mark.parametrize("is_soft", [True, False])
def test_the_loss_and_its_gradient_are_the_formulas(is_soft):
    batch = make_batch(is_soft)

    def value(weights):
        outcome = outcome_of(weights, batch)
        return outcome.loss, outcome

    grad, outcome = jax.jit(jax.grad(value, has_aux=True))(CASE.weights)
    adversarial = np.asarray(outcome.passes[1].features)
    assert outcome.metrics["awr"] > 1e-3
    assert outcome.loss == pytest.approx(formula(CASE.weights, batch, adversarial), rel=1e-5)
    slopes = []
    for step in 1e-6 * np.eye(12).reshape(12, 4, 3):
        above = formula(CASE.weights + step, batch, adversarial)
        below = formula(CASE.weights - step, batch, adversarial)
        slopes.append((above - below) / 2e-6)
    np.testing.assert_allclose(grad.ravel(), slopes, atol=1e-4)


@pytest.mark.parametrize("attack_loss", ["kl", "cross_entropy"])
def test_its_attack_is_the_one_that_trades_has_in_the_same_run(attack_loss):
    settings = dataclasses.replace(SMOOTHED, attack_loss=attack_loss)
    batch = make_batch(is_soft=True)

    @jax.jit
    def attacked_images(weights):
        context = methods.Context(CASE.forward, None, 0.5, None)
        params = {"model": weights}
        trades = methods.apply_objective(objectives.trades, settings, context, params, batch)
        return outcome_of(weights, batch, settings).passes[1].features, trades.passes[1].features

    np.testing.assert_allclose(*attacked_images(CASE.weights), atol=1e-6)


def test_the_loss_is_the_same_if_one_device_has_all_the_labelled_images():
    batch = make_batch(is_soft=True)
    shards = jax.tree.map(lambda array: array.reshape(3, 2, *array.shape[1:]), batch)

    def on_device(shard):
        return outcome_of(CASE.weights, shard, axis_name="devices").loss

    by_device = jax.jit(jax.vmap(on_device, axis_name="devices"))(shards)
    whole = jax.jit(outcome_of)(CASE.weights, batch).loss
    assert by_device.mean() == pytest.approx(float(whole), rel=1e-5)
