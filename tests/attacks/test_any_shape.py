"""Inputs that are not images, such as vectors and sequences, and inputs without bounds."""

import jax
import numpy as np
import pytest

import wscat_jax
from tests.support import linear_problem
from wscat_jax import attacks, objectives
from wscat_jax.utils.errors import UserError

KEY = jax.random.key(0)
UNBOUNDED = (-np.inf, np.inf)
SHAPES = [(12,), (4, 3), (2, 1, 2, 3)]
EPSILON = {"linf": 10.0, "l2": 30.0}


def problem(shape, norm="linf"):
    """Two classes, inputs far outside [0, 1], and the closed form of which of them are robust."""
    model, inputs, _ = linear_problem(num_classes=2, shape=shape, size=32)
    inputs = 200 * inputs - 100
    logits = model(inputs)
    normal = model.args[0] @ [-1, 1]
    slope = np.linalg.norm(normal, 1 if norm == "linf" else 2)
    truth = np.ptp(logits, axis=-1) > EPSILON[norm] * slope
    assert 0 < truth.sum() < 32
    return model, inputs, logits.argmax(axis=-1), truth


def distances(points, inputs, norm):
    moves = np.reshape(points - inputs, (len(inputs), -1))
    return np.linalg.norm(moves, np.inf if norm == "linf" else 2, axis=-1)


@pytest.mark.parametrize(("shape", "norm"), list(zip(SHAPES, ["l2", "linf", "l2"], strict=True)))
@pytest.mark.parametrize("name", ["fgsm", "pgd", "cw", "apgd_ce", "apgd_targeted", "fab_targeted"])
def test_every_gradient_attack_finds_the_truth(name, shape, norm):
    model, inputs, labels, truth = problem(shape, norm)
    model = jax.tree.map(lambda weights: weights / 100, model)  # Else the softmax is flat.
    options = {"epsilon": EPSILON[norm], "norm": norm, "bounds": UNBOUNDED}
    if name in ("pgd", "cw"):
        options["step_size"] = EPSILON[norm]
    points = getattr(attacks, name)(KEY, model, inputs, labels, **options)
    np.testing.assert_array_equal(model(points).argmax(axis=-1) == labels, truth)
    assert distances(points, inputs, norm).max() <= EPSILON[norm] * (1 + 1e-5)


@pytest.mark.parametrize("name", ["wscat", "trades", "pgd_at"])
def test_an_objective_treats_any_shape_as_it_does_images(name):
    model, inputs, labels = linear_problem(shape=(2, 2, 3))

    @jax.jit
    def loss(inputs):
        def forward(x):
            return model(x), x.reshape(len(x), -1)

        return getattr(objectives, name)(KEY, forward, inputs, labels, epsilon=0.1, num_steps=2)

    expected, expected_aux = loss(inputs)
    for shape in SHAPES[:2]:
        value, aux = loss(inputs.reshape(-1, *shape))
        np.testing.assert_allclose(value, expected, rtol=1e-5)
        np.testing.assert_allclose(aux.adversarial, expected_aux.adversarial.reshape(-1, *shape))


def test_each_feature_has_its_own_bounds_of_which_some_are_infinite():
    bounds = np.array([0, -np.inf, -1]), np.array([np.inf, 0.5, 1])
    inputs = np.float32([[0.5, 0.25, 0.5]])
    for sign, expected in ((1, [2.5, 0.5, 1]), (-1, [0, -1.75, -1])):
        points = attacks.maximize_linf(
            KEY, lambda x, sign=sign: sign * x.sum(), inputs, epsilon=2.0, bounds=bounds
        )
        np.testing.assert_allclose(points, [expected])


def test_evaluate_leaves_out_square_and_the_pictures_with_a_reason(tmp_path):
    model, inputs, labels, truth = problem((12,))
    too_far = {"too far": lambda key, model, inputs, labels, epsilon: -inputs}
    results = wscat_jax.evaluate(
        model,
        inputs,
        labels,
        epsilon=10.0,
        bounds=UNBOUNDED,
        attacks=["apgd_adaptive,autoattack,square", too_far],
        report=tmp_path / "report.html",
        cache=tmp_path / "cache.npz",
        curve_scales=(),
        fail_under=1,
    )
    assert list(results.accuracy) == ["natural", "apgd_adaptive", "apgd_fab", "too far"]
    for name in ("apgd_adaptive", "apgd_fab", "robust"):
        np.testing.assert_array_equal(results.outcomes[name], truth)
    assert results.accuracy["too far"] == 100
    assert (results.robust_kind, results.gate["passed"]) == ("upper bound", False)
    assert "Square is left out, since it needs images" in " ".join(results.warnings)
    assert "inputs are not images" in (tmp_path / "report.html").read_text()


def test_what_cannot_be_attacked_is_refused():
    model, inputs, labels = linear_problem(shape=(12,))
    for attack in (attacks.square, attacks.autoattack):
        with pytest.raises(UserError, match=r"Square.*needs images"):
            attack(KEY, model, inputs, labels, epsilon=0.1)
    with pytest.raises(UserError, match=r"x\[:, None\]"):
        attacks.pgd(KEY, model, inputs[:, 0], labels, epsilon=0.1)
    with pytest.raises(UserError, match="epsilon is inf"):
        attacks.pgd(KEY, model, inputs, labels, epsilon=np.inf, bounds=UNBOUNDED)
    inputs[0, 0] = np.inf
    with pytest.raises(UserError, match="must lie in"):
        attacks.pgd(KEY, model, inputs, labels, epsilon=0.1, bounds=UNBOUNDED)
