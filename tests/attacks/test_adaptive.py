"""The attack that spends its gradients on the images that are about to break."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import wscat_jax
from benchmarks.counting import CountingBatcher
from tests.support import REFERENCE, assert_in_box, linear_problem, truly_robust
from wscat_jax.attacks import adaptive, search
from wscat_jax.attacks.threat import Threat
from wscat_jax.runtime.batching import Batcher, take


def _wavy(first, second, images):
    return jnp.sin(images.reshape(len(images), -1) @ first) @ second


def wavy_problem(size=48):
    """A small network with many local optima, so that the random starts decide some outcomes."""
    rng = np.random.default_rng(0)
    model = Partial(_wavy, *(rng.normal(size=s).astype(np.float32) for s in [(12, 16), (16, 5)]))
    images = rng.uniform(size=(size, 2, 2, 3)).astype(np.float32)
    return model, images, np.asarray(model(images).argmax(axis=-1))


def attack(model, images, labels, threat, batcher=None):
    batch = search.make_batch(jax.random.key(0), images, labels, threat)
    return adaptive.run(batcher or Batcher(model, images.shape[1:], 32), batch)


@pytest.mark.parametrize("num_classes", [2, 3, 30])
def test_it_finds_the_truth_of_a_linear_model(num_classes):
    model, images, labels = linear_problem(num_classes, size=96)
    points, robust = attack(model, images, labels, Threat(0.03))
    truth = truly_robust(model, images, labels, 0.03)
    assert 0 < truth.sum() < 96
    np.testing.assert_array_equal(robust, truth)
    np.testing.assert_array_equal(model(points).argmax(axis=-1) == labels, robust)
    np.testing.assert_array_equal(points[robust], images[robust])
    assert_in_box(points, images, 0.03)


def test_it_finds_the_truth_in_l2():
    model, images, labels = linear_problem(size=96)
    weights, _ = model.args
    logits = model(images)
    gaps = logits[np.arange(96), labels, None] - logits
    slopes = np.linalg.norm(weights.T[labels, None] - weights.T, axis=-1)
    truth = (gaps >= 0.2 * slopes).all(axis=-1)
    points, robust = attack(model, images, labels, Threat(0.2, (-1, 2), "l2"))
    assert 0 < truth.sum() < 96
    np.testing.assert_array_equal(robust, truth)
    assert np.linalg.norm((points - images).reshape(96, -1), axis=-1).max() <= 0.2 + 1e-6


def test_far_images_get_few_gradients_and_near_ones_get_all():
    """The one gap is 1 + x, so that an attack of ε = 0.5 leaves a known share of it."""
    model = Partial(lambda images: jnp.hstack([1 + images, 0 * images]))
    shares_left = np.float32([0.9, 0.3, 0.01])
    images = (0.5 / (1 - shares_left) - 1)[:, None]
    batcher = CountingBatcher(model, (1,), 4)
    _, robust = attack(model, images, np.zeros(3, int), Threat(0.5, (-9, 9)), batcher)
    steps = [attack_round.num_steps for attack_round in adaptive.ROUNDS]
    assert robust.all()
    assert [batcher.gradients_by_id[row] for row in range(3)] == [
        sum(steps[:2]),
        sum(steps[:3]),
        sum(steps),
    ]


def test_an_outcome_depends_on_neither_the_batch_nor_the_other_images(request):
    model, images, labels = wavy_problem()
    batch = search.make_batch(jax.random.key(0), images, labels, Threat(0.04))
    points, robust = adaptive.run(Batcher(model, (2, 2, 3), 32), batch)
    assert 0 < robust.sum() < 48
    request.getfixturevalue("one_device")
    rows = np.arange(47, 10, -2)
    other_points, other_robust = adaptive.run(Batcher(model, (2, 2, 3), 5), take(batch, rows))
    np.testing.assert_array_equal(other_robust, robust[rows])
    np.testing.assert_allclose(other_points, points[rows], atol=1e-6)


def test_it_resumes_from_the_cache(tmp_path, monkeypatch):
    problem = wavy_problem()
    options = {"epsilon": 0.04, "attacks": "apgd_adaptive", "batch_size": 32}
    whole = wscat_jax.evaluate(*problem, **options)
    wscat_jax.evaluate(*problem, **options, num_images=20, cache=tmp_path / "cache.npz")
    attacked = set()

    def run_once(attack_round, batcher, pairs, original=adaptive._run_once):
        attacked.update(pairs.ids)
        return original(attack_round, batcher, pairs)

    monkeypatch.setattr(adaptive, "_run_once", run_once)
    resumed = wscat_jax.evaluate(*problem, **options, cache=tmp_path / "cache.npz")
    assert len(attacked) == 28
    np.testing.assert_array_equal(resumed.outcomes["robust"], whole.outcomes["robust"])


@pytest.mark.slow
def test_it_leaves_no_more_than_the_reference_autoattack(reference_model, cifar_test, optimized):
    batcher = CountingBatcher(reference_model, (32, 32, 3))
    _, robust = attack(reference_model, *cifar_test, Threat(8 / 255), batcher)
    assert not (robust & ~np.load(REFERENCE / "autoattack.npz")["autoattack"]).any()
    assert batcher.gradients_by_id.total() <= 100 * robust.sum()
