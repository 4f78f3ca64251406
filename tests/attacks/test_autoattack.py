"""What is particular to AutoAttack: its schedules, its judge, and its strength."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.optimize import linprog

from tests.support import REFERENCE, linear_problem, truly_robust
from wscat_jax import attacks
from wscat_jax.attacks import apgd, fab, search, squares
from wscat_jax.attacks.threat import Threat

pytestmark = pytest.mark.usefixtures("one_device")

KEY = jax.random.key(0)


def test_the_schedules_are_the_standard_ones():
    assert np.flatnonzero(apgd.check_gaps(100)).tolist() == [22, 41, 57, 70, 80, 87, 93, 99]
    queries = [0, 10, 11, 51, 201, 501, 1001, 2001, 4001]
    sides = [squares.sides(32, 32)[squares.num_halvings(query)] for query in queries]
    assert sides == [29, 29, 20, 14, 10, 7, 5, 4, 3]


@pytest.mark.parametrize("seed", range(10))
def test_fabs_projection_solves_its_linear_program(seed):
    rng = np.random.default_rng(seed)
    point = rng.uniform(-0.2, 1.2, 48).clip(0, 1)
    normal = rng.normal(size=48) * np.exp(rng.normal(size=48)) * (rng.random(48) > 0.1)
    change = normal @ (rng.uniform(0, 1) * ((normal * (-1) ** seed > 0) - point))
    limits = np.block([[np.eye(48), -np.ones((48, 1))], [-np.eye(48), -np.ones((48, 1))]])
    bounds = [*zip(-point, 1 - point, strict=True), (0, None)]
    best = linprog(np.eye(49)[-1], limits, np.zeros(96), [[*normal, 0]], [change], bounds)
    inputs = (np.reshape(a, (1, -1, 1, 1)).astype(np.float32) for a in (point, normal, change))
    move = np.ravel(jax.jit(fab.shortest_move)(*inputs))
    assert (np.abs(move).max(), normal @ move) == pytest.approx((best.fun, change), rel=1e-4)


def test_a_random_model_gets_a_warning():
    model, images, labels = linear_problem()
    noise = np.random.default_rng(0).normal
    with pytest.warns(UserWarning, match="model is random"):
        attacks.autoattack(KEY, lambda x: model(x) + noise(size=4), images, labels, epsilon=1)


def test_scaling_the_logits_changes_nothing(short_square):
    model, images, labels = linear_problem(num_classes=8)
    points = attacks.autoattack(KEY, lambda x: 1000 * model(x), images, labels, epsilon=0.04)
    robust = truly_robust(model, images, labels, 0.04)
    np.testing.assert_array_equal(model(points).argmax(axis=-1) == labels, robust)


@pytest.mark.parametrize("attack", [attacks.apgd_ce, partial(attacks.square, num_queries=1000)])
def test_a_success_that_is_only_rounding_does_not_end_the_search(attack, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # Only there do steps round more.
    model, images, _ = linear_problem(num_classes=2)
    images = images[model(images).argmax(axis=-1) == 0]
    labels = np.zeros(len(images), int)
    seen = set()

    def coarse_outside_the_judge(model, x):
        exact = jax.config.jax_default_matmul_precision == "float32"
        seen.add(exact)
        return model(x) + jnp.array([0, 0 if exact else 100])

    points = attack(KEY, Partial(coarse_outside_the_judge, model), images, labels, epsilon=0.1)
    assert seen == {True, False}
    robust = truly_robust(model, images, labels, 0.1)
    assert np.sum(model(points).argmax(axis=-1) == labels) <= robust.sum() + 1 < len(labels) - 2


def test_the_judge_rejects_points_outside_the_box_or_the_pixel_range():
    images = np.full((4, 1, 1, 1), 0.95, np.float32)
    points = np.array([0.96, 0.9, 0.8, 1.01], np.float32).reshape(images.shape)

    def wrong_unless_near(x):
        distance = jnp.abs(x.reshape(-1, 1) - 0.95)
        return jnp.concatenate([jnp.full_like(distance, 0.02), distance], axis=1)

    batch = search.make_batch(KEY, images, np.zeros(4), Threat(0.1))
    verdicts, _ = search.is_adversarial(wrong_unless_near, (batch, points))
    assert verdicts.tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("attack", "name", "size"),
    [
        (attacks.apgd_ce, "apgd_ce", 32),
        (attacks.apgd_targeted, "apgd_t", 8),
        (attacks.fab_targeted, "fab_t", 8),
    ],
)
@pytest.mark.usefixtures("optimized")
@pytest.mark.slow
def test_as_strong_as_the_reference(attack, name, size, reference_model, cifar_test):
    """On few images, to be quick. `benchmarks/attack_strength.py` takes all 256, and Square."""
    images, labels = (array[:size] for array in cifar_test)
    points = attack(KEY, reference_model, images, labels, epsilon=8 / 255, batch_size=4)
    left = jax.jit(reference_model)(points).argmax(axis=-1) == labels
    assert left.sum() <= np.load(REFERENCE / "autoattack.npz")[name][:size].sum()
