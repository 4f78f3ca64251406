"""What every attack must do, on linear models, whose worst case has a closed form."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.tree_util import Partial

from tests.support import assert_in_box, linear_problem, truly_robust
from wscat_jax import attacks

KEY = jax.random.key(0)
EPSILON = 0.04
ATTACKS = {
    "fgsm": attacks.fgsm,
    "pgd": attacks.pgd,
    "cw": attacks.cw,
    "apgd_ce": attacks.apgd_ce,
    "apgd_targeted": attacks.apgd_targeted,
    "fab_targeted": attacks.fab_targeted,
    "square": functools.partial(attacks.square, num_queries=1500),
    "autoattack": attacks.autoattack,
}
every_attack = pytest.mark.parametrize("name", ATTACKS)
# Square's many small steps are quicker on one device. Alone, it keeps its 1,500 queries.
on_one_device = pytest.mark.usefixtures("one_device", "short_square")


def survivors(model, points, labels):
    return model(np.asarray(points)).argmax(axis=-1) == labels


@every_attack
@pytest.mark.parametrize(
    ("num_classes", "shape"), [(2, (4, 6, 1)), (3, (5, 5, 3)), (4, (4, 6, 1)), (8, (7, 2, 3))]
)
@on_one_device
def test_attacks_stay_in_the_box_and_break_what_can_be_broken(name, num_classes, shape):
    model, images, labels = linear_problem(num_classes, shape)
    robust = truly_robust(model, images, labels, EPSILON)
    assert 0 < robust.sum() < len(robust)
    points = ATTACKS[name](KEY, model, images, labels, epsilon=EPSILON)
    assert_in_box(points, images, EPSILON)
    left = survivors(model, points, labels)
    if name in ("apgd_targeted", "fab_targeted", "autoattack") or num_classes == 2:
        np.testing.assert_array_equal(left, robust)
    else:
        assert (~left).sum() >= (~robust).sum() / 2


@every_attack
@on_one_device
def test_zero_epsilon_changes_nothing(name):
    model, images, labels = linear_problem()
    np.testing.assert_array_equal(ATTACKS[name](KEY, model, images, labels, epsilon=0), images)


@every_attack
@on_one_device
def test_batches_that_are_all_wrong_or_all_broken_at_once(name):
    model, images, labels = linear_problem()
    wrong = (labels + 1) % 4
    assert_in_box(ATTACKS[name](KEY, model, images, wrong, epsilon=EPSILON), images, EPSILON)
    assert not survivors(model, ATTACKS[name](KEY, model, images, labels, epsilon=1), labels).any()


@every_attack
@on_one_device
def test_bad_input_is_named(name):
    model, images, labels = linear_problem()
    for bad in (255 * images, (images - 0.5) / 0.25, (255 * images).astype(np.uint8)):
        with pytest.raises(ValueError, match=r"\[0, 1\]"):
            ATTACKS[name](KEY, model, bad, labels, epsilon=EPSILON)
    with pytest.raises(ValueError, match="8/255"):
        ATTACKS[name](KEY, model, images, labels, epsilon=8)
    with pytest.raises(ValueError, match=r"labels must be 0\.\.3"):
        ATTACKS[name](KEY, model, images, labels + 1, epsilon=EPSILON)


@every_attack
@pytest.mark.slow
def test_attacks_work_under_jit_and_pmap(name):
    model, images, labels = linear_problem(num_classes=2)
    robust = truly_robust(model, images, labels, EPSILON)
    attack = functools.partial(ATTACKS[name], KEY, model, epsilon=EPSILON)
    spread = jax.pmap(attack)(images.reshape(4, 6, 4, 6, 1), labels.reshape(4, 6))
    for points in (jax.jit(attack)(images, labels), np.reshape(spread, images.shape)):
        assert_in_box(points, images, EPSILON)
        np.testing.assert_array_equal(survivors(model, points, labels), robust)


@pytest.mark.parametrize("name", ["fgsm", "pgd", "cw", "apgd_ce"])
@pytest.mark.parametrize("as_closure", [False, True])
def test_under_grad_the_adversarial_images_are_constants(name, as_closure):
    model, images, labels = linear_problem()

    def attack(model):
        given = (lambda x: model(x)) if as_closure else model
        return ATTACKS[name](KEY, given, images, labels, epsilon=EPSILON)

    through = jax.grad(lambda model: jnp.sum(model(attack(model)) ** 2))(model)
    beside = jax.grad(lambda other: jnp.sum(other(jax.jit(attack)(model)) ** 2))(model)
    np.testing.assert_allclose(through.args[0], beside.args[0], rtol=1e-4, atol=1e-4)


@every_attack
@on_one_device
@pytest.mark.filterwarnings("ignore:The gradient is NaN")
def test_nan_gradients_do_not_leave_the_box(name):
    model, images, labels = linear_problem()
    broken = Partial(lambda model, x: model(x + jnp.sqrt(0 * x)), model)
    assert_in_box(ATTACKS[name](KEY, broken, images, labels, epsilon=EPSILON), images, EPSILON)


@pytest.mark.parametrize("unroll", [False, True])
def test_maximize_linf_projects_its_start_and_every_step(unroll):
    images = np.array([0.0, 0.5, 0.5, 0.98], np.float32).reshape(1, 2, 2, 1)
    slopes = np.array([-1, 1, -1, 1], np.float32).reshape(images.shape)
    ascend = functools.partial(
        attacks.maximize_linf, KEY, lambda x: slopes * x, images, epsilon=0.1, step_size=0.03
    )
    np.testing.assert_allclose(
        ascend(num_steps=2, init=np.ones_like(images), unroll=unroll).ravel(),
        [0.04, 0.6, 0.54, 1],
        atol=1e-6,
    )
    start = ascend(num_steps=0, unroll=unroll)
    assert_in_box(start, images, 0.1)
    assert not np.allclose(start, images)


@every_attack
@pytest.mark.parametrize("as_closure", [False, True])
def test_no_product_of_the_model_is_left_to_a_tpus_default_precision(name, as_closure):
    model, images, labels = linear_problem()
    given = (lambda x: model(x)) if as_closure else model
    program = jax.make_jaxpr(lambda x: ATTACKS[name](KEY, given, x, labels, epsilon=EPSILON))(
        images
    )
    precisions = re.findall(r"precision=(.*)", str(program))
    assert precisions
    assert all("HIGHEST" in one for one in precisions)


@pytest.mark.parametrize("options", [{}, {"unroll": False}])
@pytest.mark.parametrize("name", ["pgd", "cw"])
def test_a_second_call_compiles_nothing_but_sees_new_weights(name, options, caplog):
    (first, images, labels), (second, _, _) = linear_problem(2), linear_problem(2, seed=1)
    models = [first]

    def attack(model):
        return ATTACKS[name](KEY, model, images, labels, epsilon=EPSILON, **options)

    attack(lambda x: models[-1](x))
    models.append(second)
    with jax.log_compiles():
        points = attack(lambda x: models[-1](x))
    assert "XLA compilation" not in caplog.text
    np.testing.assert_allclose(points, jax.jit(attack)(second), atol=1e-6)
    for model in models:  # A nested `jit` makes its weights part of the program.
        baked = attack(jax.jit(lambda x, model=model: model(x)))
        np.testing.assert_allclose(baked, jax.jit(attack)(model), atol=1e-6)


@pytest.mark.parametrize("attack", [attacks.pgd, attacks.cw])
@pytest.mark.parametrize("num_steps", [1, 7])
def test_few_steps_still_reach_the_edge(attack, num_steps):
    model, images, labels = linear_problem(num_classes=2)
    points = attack(KEY, model, images, labels, epsilon=EPSILON, num_steps=num_steps)
    expected = attacks.fgsm(KEY, model, images, labels, epsilon=EPSILON)
    np.testing.assert_allclose(points, expected, atol=1e-6)


@pytest.mark.parametrize("name", ["fgsm", "pgd", "cw"])
def test_a_model_in_training_mode_is_named(name):
    model, images, labels = linear_problem()
    attack = functools.partial(ATTACKS[name], KEY, images=images, labels=labels, epsilon=EPSILON)
    noise = np.random.default_rng(0).normal
    with pytest.warns(UserWarning, match="model is random"):
        attack(lambda x: model(x) + noise(size=4))
    with pytest.warns(UserWarning, match="depend on the other images"):
        attack(lambda x: model(x - x.mean(axis=0)))
    norm = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"model\.eval\(\)"):
        attack(lambda x: model(norm(x)))
