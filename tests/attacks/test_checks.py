"""Mistakes in a model or its images, and other people's ways of calling the attacks."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import Partial

from tests.support import assert_in_box, linear_problem, truly_robust
from wscat_jax import attacks

KEY = jax.random.key(0)
EPSILON = 0.04
MODEL, IMAGES, LABELS = linear_problem(num_classes=2)
ROBUST = truly_robust(MODEL, IMAGES, LABELS, EPSILON)
ATTACKS = {name: getattr(attacks, name) for name in attacks.__all__ if "maximize" not in name}
ATTACKS["square"] = partial(attacks.square, num_queries=1500)
every_attack = pytest.mark.parametrize("name", ATTACKS)
each_door = pytest.mark.parametrize("name", ["pgd", "apgd_ce"])  # The others go through these two.


def attack(name, model=MODEL, images=IMAGES, labels=LABELS, **options):
    return ATTACKS[name](KEY, model, images, labels, **{"epsilon": EPSILON, **options})


def survivors(points):
    return MODEL(np.asarray(points, np.float32)).argmax(axis=-1) == LABELS


@every_attack
def test_what_cannot_be_attacked_is_refused_with_the_fix(name):
    for mistake, message in (
        ({"model": lambda x: (MODEL(x), x)}, r"a tuple of the shapes \[\(24, 2\).*model\(x\)\[0\]"),
        ({"model": lambda x: {"logits": MODEL(x)}}, "a dict"),
        ({"model": lambda x: MODEL(x)[:, :1]}, r"two classes.*\(24, 1\)"),
        ({"model": lambda x: MODEL(x)[:, 0]}, r"shape \(24,\)"),
        ({"model": lambda x: MODEL(x).T}, r"shape \(2, 24\)"),
        ({"model": lambda x: (MODEL(x) > 0).astype(int)}, "floats"),
        ({"labels": np.eye(3 if name in ("fgsm", "pgd") else 2)[LABELS]}, r"argmax\(axis=-1\)"),
        ({"images": IMAGES[:, 0, 0, 0]}, r"\[B, H, W, C\].*None"),
        ({"images": np.full_like(IMAGES, np.nan)}, r"span \[nan"),
        ({"bounds": (1, 0)}, "the lower first"),
    ):
        with pytest.raises(ValueError, match=message):
            attack(name, **mistake)


@each_door
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda model, x: jax.nn.softmax(model(x)), "ends in a softmax"),
        (lambda model, x: model(x + jnp.sqrt(0 * x)), "gradient is NaN or infinite at 24 of 24"),
        (lambda model, x: model(x).at[3].set(jnp.nan), "logits are NaN or infinite at 1 of 24"),
        (lambda model, x: model(jnp.round(99 * x) / 99), "zero gradient at 24 of 24"),
    ],
)
def test_what_would_mislead_is_warned_of(name, function, message):
    with pytest.warns(UserWarning) as caught:
        attack(name, Partial(function, MODEL), num_steps=2)
    assert [one.filename for one in caught if message in str(one.message)] == [__file__]


@each_door
def test_a_gradient_that_breaks_only_away_from_the_image_is_seen(name):
    images, model = np.full_like(IMAGES, 0.02), Partial(lambda m, x: m(jnp.sqrt(x)), MODEL)
    with pytest.warns(UserWarning, match="gradient is NaN or infinite"):
        attack(name, model, images)


@each_door
def test_a_softmax_is_seen_inside_jit_too(name):
    def attacked(model):
        return attack(name, lambda x: jax.jit(jax.nn.softmax)(model(x)).astype(jnp.bfloat16))

    with pytest.warns(UserWarning, match="ends in a softmax"):
        jax.eval_shape(attacked, MODEL)


def test_the_remaining_warnings():
    with pytest.warns(UserWarning, match="gradient is NaN"):
        options = {"epsilon": 0.1, "step_size": 0.1, "num_steps": 1}
        attacks.maximize_linf(KEY, lambda x: jnp.sqrt(0 * x), IMAGES, **options)
    with pytest.warns(UserWarning, match="other images of its batch"):
        attack("apgd_ce", lambda x: MODEL(x - x.mean(axis=0)), num_steps=1)
    with pytest.warns(UserWarning, match="once too often"):
        attack("fgsm", images=IMAGES / 255)
    model, images, labels = linear_problem(shape=(3, 5, 5))
    with pytest.warns(UserWarning, match="channels first"):
        attack("square", model, images, labels, num_queries=1)


@every_attack
def test_other_bounds_give_the_same_figure_in_silence(name, one_device, short_square):
    def model(x):
        return MODEL((x + 100) / 255)

    with warnings.catch_warnings(action="error", category=UserWarning):
        points = attack(name, model, 255 * IMAGES - 100, epsilon=255 * EPSILON, bounds=(-100, 155))
    assert_in_box((np.asarray(points) + 100) / 255, IMAGES, EPSILON)
    np.testing.assert_array_equal(survivors((points + 100) / 255), ROBUST)


@pytest.mark.parametrize("name", ["pgd", "apgd_ce", "fab_targeted", "square"])
def test_inside_jit_images_beyond_the_bounds_still_move_by_epsilon_at_most(name):
    images = 2 * IMAGES - 1
    points = jax.jit(partial(attack, name, lambda x: MODEL((x + 1) / 2)))(images)
    assert EPSILON / 2 < np.abs(points - images).max() <= EPSILON + 1e-6


@each_door
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_half_precision_images_stay_in_the_ball_and_are_attacked_in_full(name, dtype, wrap):
    images = jnp.asarray(IMAGES, dtype)
    points = wrap(partial(attack, name, MODEL))(images)
    assert points.dtype == (dtype if name == "pgd" else np.float32)
    exact = np.asarray(images, np.float32)
    assert_in_box(np.asarray(points, np.float32), exact, EPSILON)
    assert survivors(points).sum() <= truly_robust(MODEL, exact, LABELS, EPSILON - 2**-8).sum()


@pytest.mark.parametrize("target", [2, np.arange(24) % 4])
def test_pgd_reaches_a_target(target):
    model, images, labels = linear_problem()
    points = attack("pgd", model, images, labels, epsilon=0.5, target=target)
    assert_in_box(points, images, 0.5)
    assert np.all(model(points).argmax(axis=-1) == target)
    with pytest.raises(ValueError, match=r"0\.\.3"):
        attack("pgd", model, images, labels, target=target + 2)


@pytest.mark.parametrize("name", ["fgsm", "pgd", "autoattack"])
@pytest.mark.slow
def test_attacks_work_in_shard_map_and_on_explicitly_sharded_arrays(name):
    mesh, split = jax.make_mesh((4,), ("batch",)), PartitionSpec("batch")
    arrays = jax.device_put((IMAGES, LABELS), NamedSharding(mesh, split))
    plain = partial(attack, name, lambda x: MODEL(x))
    for function in (jax.shard_map(plain, mesh=mesh, in_specs=split, out_specs=split), plain):
        with jax.set_mesh(mesh):
            points = jax.jit(function)(*arrays)
        np.testing.assert_array_equal(survivors(points), ROBUST)


def test_a_plain_function_is_judged_in_float32_whatever_the_callers_precision():
    seen = set()

    def model(x):
        if isinstance(x, jax.core.Tracer) and len(x) != len(IMAGES):  # In the attack's batches.
            seen.add(jax.config.jax_default_matmul_precision)
        return MODEL(x)

    with jax.default_matmul_precision("bfloat16"):
        attack("apgd_ce", model, num_steps=1)
    assert seen == {"float32"}
