"""Which objectives give the whole batch's gradient as the mean over its two halves."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import normal, relative_error
from wscat_jax import losses, objectives

IMAGES = np.random.default_rng(0).random((8, 2, 2, 1), np.float32)
WEIGHTS = {"hidden": normal(1, 4, 6), "output": normal(2, 6, 3)}
LABELED = (0, 1, 2, 0, 1, 2, 0, 1)
EVENLY_LABELED = (0, 1, -1, -1, 1, 2, -1, -1)
UNEVENLY_LABELED = (0, 1, 2, -1, 1, -1, -1, -1)
BATCH_NORM, LAYER_NORM = 0, 1  # The axis that the features are normalised over.


def accumulation_error(objective, labels=LABELED, norm_axis=LAYER_NORM):
    """Returns the relative error of the halves' mean gradient, against the whole batch's."""

    def loss(weights, keys, images, labels):
        def forward(images):
            hidden = images.reshape(len(images), -1) @ weights["hidden"]
            features = jnp.tanh(jax.nn.standardize(hidden, axis=norm_axis))
            return features @ weights["output"], features

        return objective(keys, forward, images, labels, epsilon=0.1, num_steps=2)[0]

    @jax.jit
    def gradients(*batch):
        gradient = functools.partial(jax.grad(loss), WEIGHTS)
        halves = [array.reshape(2, 4, *array.shape[1:]) for array in batch]
        return jax.vmap(gradient)(*halves)["hidden"].mean(axis=0), gradient(*batch)["hidden"]

    keys = jax.random.split(jax.random.key(0), len(IMAGES))
    return relative_error(*gradients(keys, IMAGES, np.array(labels)))


@pytest.mark.parametrize(
    ("objective", "labels"),
    [
        (objectives.pgd_at, LABELED),
        (objectives.trades, EVENLY_LABELED),
        (functools.partial(objectives.trades, norm="l2"), LABELED),
        (functools.partial(objectives.wscat, beta=0.0), LABELED),
    ],
)
def test_an_objective_that_keeps_the_images_apart_accumulates_exactly(objective, labels):
    assert accumulation_error(objective, labels) < 1e-5


@pytest.mark.parametrize(
    "options", [{}, {"positives": objectives.other_view}, {"contrast": losses.contrastive_shift}]
)
def test_the_contrastive_term_couples_the_batch(options):
    assert accumulation_error(functools.partial(objectives.wscat, **options)) > 1e-2


@pytest.mark.parametrize("objective", [objectives.pgd_at, objectives.trades])
def test_batch_norm_couples_the_batch(objective):
    assert accumulation_error(objective, norm_axis=BATCH_NORM) > 1e-2


def test_halves_with_different_numbers_of_labels_weight_them_differently():
    assert accumulation_error(objectives.trades, UNEVENLY_LABELED) > 1e-2
