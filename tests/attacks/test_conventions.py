"""The attacks take what a JAX user's own loop gives them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import linear_problem, truly_robust
from wscat_jax import attacks, evaluate

KEY = jax.random.key(0)
MEAN, STD = np.float32([0.2, 0.5, 0.7]), np.float32([0.2, 0.4, 0.3])
BOUNDS = -MEAN / STD, (1 - MEAN) / STD


@pytest.mark.parametrize(("name", "order"), [("maximize_linf", np.inf), ("maximize_l2", 2)])
def test_a_maximiser_reaches_the_best_point_and_gives_its_aux(name, order):
    images, slope = np.full((2, 1, 1, 2), 0.5, np.float32), np.float32([3, -4])
    points, aux = getattr(attacks, name)(
        KEY, lambda x: (x @ slope, {"seen": x}), images, epsilon=0.1, step_size=1, has_aux=True
    )
    move = np.sign(slope) if order == np.inf else slope / 5
    np.testing.assert_allclose(points, images + 0.1 * move, atol=1e-6)
    np.testing.assert_array_equal(aux["seen"], points)


@pytest.mark.parametrize("attack", [attacks.apgd_targeted, attacks.fab_targeted])
def test_masked_logits_leave_the_targeted_attacks_their_strength(attack):
    model, images, labels = linear_problem(num_classes=3)

    def masked(x):
        return jnp.pad(model(x), ((0, 0), (0, 3)), constant_values=-jnp.inf)

    points = attack(KEY, masked, images, labels, epsilon=0.05, num_steps=20)
    expected = truly_robust(model, images, labels, 0.05)
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(masked(points).argmax(axis=-1) == labels, expected)


def test_pgd_takes_soft_labels():
    model, images, labels = linear_problem()
    run = functools.partial(attacks.pgd, KEY, model, images, epsilon=0.05, num_steps=2)
    np.testing.assert_array_equal(run(jax.nn.one_hot(labels, 4)), run(labels))


@pytest.mark.parametrize(
    "attack",
    [
        attacks.pgd,
        functools.partial(attacks.apgd_ce, num_steps=5),
        functools.partial(attacks.fab_targeted, num_steps=5, num_targets=1),
        functools.partial(attacks.square, num_queries=20),
    ],
)
def test_each_channel_keeps_its_own_bounds(attack):
    model, pixels, labels = linear_problem(shape=(4, 2, 3))
    images = (pixels - MEAN) / STD
    points = attack(KEY, lambda x: model(x * STD + MEAN), images, labels, epsilon=1, bounds=BOUNDS)
    assert np.any(points != images) and np.abs(points - images).max() <= 1 + 1e-6
    assert np.all((BOUNDS[0] - 1e-6 <= points) & (points <= BOUNDS[1] + 1e-6))
    with pytest.raises(ValueError, match="in channel 1"):
        attack(KEY, model, images + np.float32([0, 0.1, 0]), labels, epsilon=1, bounds=BOUNDS)


def test_bounds_may_be_jax_arrays_that_jit_closes_over():
    bounds = jax.device_put(tuple(end.reshape(1, 1, 1, 3) for end in BOUNDS))
    climb = functools.partial(attacks.maximize_linf, KEY, jnp.sum, epsilon=4, bounds=bounds)
    np.testing.assert_array_equal(jax.jit(climb)(np.zeros((1, 1, 1, 3), np.float32)), bounds[1])


def test_an_evaluation_takes_bounds_by_channel_and_resumes(tmp_path):
    model, pixels, labels = linear_problem(shape=(4, 2, 3))
    options = {"bounds": (-MEAN, 1 - MEAN), "epsilon": 0.05, "cache": tmp_path / "cache.npz"}
    expected = 100 * truly_robust(model, pixels, labels, 0.05).mean()
    for name in ("apgd_short", "fgsm"):
        results = evaluate(
            lambda x: model(x + MEAN), pixels - MEAN, labels, attacks=name, **options
        )
        assert results.worst_case.accuracy["robust"] == pytest.approx(expected)
