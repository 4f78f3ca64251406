"""Small data and models that several test files use."""

import json
from pathlib import Path

import jax
import numpy as np
from jax.tree_util import Partial

from wscat_jax.data import sources

ROOT = Path(__file__).parents[1]
TINY = [
    "--config=digits:wscat",
    "--config.epsilon=0.05",
    "--config.data.num_labeled=80",
    "--config.data.crop_padding=1",
    "--config.teacher.epochs=3",
    "--config.train.epochs=3",
    "--config.train.batch_size=32",
    "--config.train.attack_steps=1",
    "--config.eval.attacks=pgd,cw",
    "--config.eval.batch_size=32",
    "--config.eval.num_report_images=16",
]


def digits_arrays():
    train, test, _ = sources.load("digits", "")
    return {
        "x_train": train.images[:256],
        "y_train": train.labels[:256],
        "x_test": test.images[:101],
        "y_test": test.labels[:101],
    }


def read_results(workdir):
    return json.loads((workdir / "results.json").read_text())


def _linear(weights, bias, images):
    return images.reshape(len(images), -1) @ weights + bias


def linear_problem(num_classes=4, shape=(4, 6, 1), size=24, seed=0):
    """A linear model, images that touch 0 and 1, and the model's own labels for them."""
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(np.prod(shape), num_classes)).astype(np.float32)
    model = Partial(_linear, weights, -0.5 * weights.sum(axis=0))
    images = rng.uniform(-0.1, 1.1, (size, *shape)).clip(0, 1).astype(np.float32)
    return model, images, model(images).argmax(axis=-1)


def truly_robust(model, images, labels, epsilon):
    """The closed form: against each class, the worst point is a corner of the box."""
    weights, _ = model.args
    robust = np.ones(len(labels), bool)
    for rival in range(weights.shape[1]):
        direction = np.sign(weights[:, [rival]] - weights[:, labels]).T.reshape(images.shape)
        robust &= model(np.clip(images + epsilon * direction, 0, 1)).argmax(axis=-1) == labels
    return robust


def assert_in_box(points, images, epsilon):
    points = np.asarray(points)
    assert points.shape == images.shape
    assert np.abs(points - images).max() <= epsilon + 1e-6
    assert 0 <= points.min() <= points.max() <= 1


def relative_error(actual, expected):
    return np.linalg.norm(np.ravel(actual - expected)) / np.linalg.norm(np.ravel(expected))


def assert_trees_equal(left, right):
    jax.tree.map(np.testing.assert_array_equal, left, right)
