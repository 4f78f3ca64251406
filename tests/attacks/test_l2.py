"""The attacks in L2, on linear models, whose worst case can be computed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.optimize import minimize

import wscat_jax
from tests.support import linear_problem
from wscat_jax import attacks
from wscat_jax.attacks import fab, square_moves
from wscat_jax.attacks.threat import L2, UNIT

pytestmark = pytest.mark.usefixtures("one_device", "short_square")

KEY = jax.random.key(0)
EPSILON = 0.17
NAMES = ("fgsm", "pgd", "cw", "apgd_ce", "apgd_targeted", "fab_targeted", "square", "autoattack")


def truly_robust(model, images, labels, epsilon):
    """Against each class, the worst point is the gradient's ray, clipped, at length ε."""
    (weights, _), flat = model.args, images.reshape(len(images), -1)
    robust = np.ones(len(labels), bool)
    for rival in range(weights.shape[1]):
        slopes = (weights[:, [rival]] - weights[:, labels]).T
        low, high = np.zeros((len(flat), 1)), np.full((len(flat), 1), 1e3)
        for _ in range(60):
            points = np.clip(flat + (middle := (low + high) / 2) * slopes, 0, 1)
            is_inside = np.linalg.norm(points - flat, axis=1, keepdims=True) <= epsilon
            low, high = np.where(is_inside, middle, low), np.where(is_inside, high, middle)
        robust &= model(points.reshape(images.shape)).argmax(axis=-1) == labels
    return robust


def assert_in_ball(points, images, epsilon):
    points = np.asarray(points, np.float32)
    assert (
        np.linalg.norm((points - images).reshape(len(images), -1), axis=1).max() <= epsilon + 1e-5
    )
    assert 0 <= points.min() <= points.max() <= 1


@pytest.mark.parametrize("name", NAMES)
def test_attacks_stay_in_the_ball_and_break_what_can_be_broken(name):
    model, images, labels = linear_problem()
    robust = truly_robust(model, images, labels, EPSILON)
    assert 4 < robust.sum() < len(robust) - 4
    points = getattr(attacks, name)(KEY, model, images, labels, epsilon=EPSILON, norm="l2")
    assert_in_ball(points, images, EPSILON)
    left = model(np.asarray(points)).argmax(axis=-1) == labels
    if name in ("fab_targeted", "autoattack"):
        np.testing.assert_array_equal(left, robust)
    assert (~left).sum() >= 0.7 * (~robust).sum()


@pytest.mark.parametrize("seed", range(5))
def test_fabs_projection_solves_its_quadratic_program(seed):
    rng = np.random.default_rng(seed)
    point = rng.uniform(-0.2, 1.2, 24).clip(0, 1)
    normal = rng.normal(size=24) * np.exp(rng.normal(size=24)) * (rng.random(24) > 0.1)
    change = normal @ (rng.uniform(0, 1) * ((normal * (-1) ** seed > 0) - point))
    plane = {"type": "eq", "fun": lambda move: normal @ move - change}
    bounds = [*zip(-point, 1 - point, strict=True)]
    best = minimize(
        lambda move: move @ move, 0 * point, bounds=bounds, constraints=plane, tol=1e-12
    )
    inputs = (np.reshape(a, (1, -1, 1, 1)).astype(np.float32) for a in (point, normal, change))
    move = jax.jit(functools.partial(fab.shortest_move, bounds=UNIT, ball=L2))(*inputs)
    np.testing.assert_allclose(np.ravel(move), best.x, atol=1e-3)


def test_the_dipole_has_the_papers_rings():
    upper = np.array([[1 / 4] * 3 + [0], [1 / 4, 5 / 4, 1 / 4, 0]])[:, :3] + 1 / 9
    upper = np.pad(upper, ((0, 0), (1, 1)), constant_values=1 / 9)
    np.testing.assert_allclose(
        square_moves.dipole(5)[:2], upper / np.linalg.norm(upper) / 2**0.5, rtol=1e-6
    )
    assert np.linalg.norm(square_moves.dipole(5)) == pytest.approx(1)


@pytest.mark.filterwarnings("ignore:The gradient is NaN")
def test_gradients_that_are_tiny_or_nan_and_a_radius_above_one():
    model, images, labels = linear_problem()
    broken = Partial(lambda model, x: model(x + jnp.sqrt(0 * x)), model)
    assert_in_ball(attacks.pgd(KEY, broken, images, labels, epsilon=2, norm="l2"), images, 2)
    assert L2.length(L2.steepest_ascent(1e-30 * images)) == pytest.approx(1)


def test_evaluate_takes_the_norm():
    model, images, labels = linear_problem()
    results = wscat_jax.evaluate(
        model, images, labels, epsilon=EPSILON, norm="l2", attacks="fab_targeted"
    )
    robust = truly_robust(model, images, labels, EPSILON)
    np.testing.assert_array_equal(results.outcomes["fab_targeted"], robust)
    assert results.identity.threat.describe() == "0.17 in L2"
