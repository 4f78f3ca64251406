"""Every attack and objective takes images that a mesh's explicit axes split."""

import contextlib
import functools

import jax
import numpy as np
import pytest

from tests.support import normal
from wscat_jax import attacks, losses, objectives

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).random((8, 4, 4, 3), np.float32)
KERNEL = normal(1, 3, 3, 3, 4)


def network(kernel, images):
    layout = ("NHWC", "HWIO", "NHWC")
    maps = jax.lax.conv_general_dilated(images, kernel, (1, 1), "VALID", dimension_numbers=layout)
    return jax.nn.tanh(maps - kernel.sum(axis=(0, 1, 2)) / 2).mean(axis=(1, 2))


def maximizing(maximize):
    def attack(key, model, images, labels, **options):
        return maximize(key, lambda x: losses.cross_entropy(model(x), labels), images, **options)

    return attack


def assert_same_on_a_mesh(function, is_mesh_set, transform, *, split_labels=True, atol=1e-4):
    """`function(kernel, images, labels)` gives on a mesh what it gives on one device."""
    function = transform(function) if transform else function
    labels = np.array(network(KERNEL, IMAGES).argmax(axis=-1))
    expected = function(KERNEL, IMAGES, labels)
    mesh = jax.make_mesh((2, 2), ("batch", "model"))
    kernel = jax.device_put(KERNEL, jax.NamedSharding(mesh, jax.P()))
    images, split = jax.device_put((IMAGES, labels), jax.NamedSharding(mesh, jax.P("batch")))
    with jax.set_mesh(mesh) if is_mesh_set else contextlib.nullcontext():
        actual = function(kernel, images, split if split_labels else labels)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=atol), actual, expected)


@pytest.mark.parametrize(
    ("is_mesh_set", "transform"), [(False, None), (True, None), (True, jax.jit)]
)
@pytest.mark.parametrize(
    "attack",
    [
        attacks.fgsm,
        functools.partial(attacks.pgd, num_steps=2),
        functools.partial(attacks.cw, num_steps=2, norm="l2", unroll=False),
        functools.partial(maximizing(attacks.maximize_linf), num_steps=2),
        functools.partial(maximizing(attacks.maximize_l2), num_steps=2),
        pytest.param(functools.partial(attacks.apgd_ce, num_steps=3), marks=pytest.mark.slow),
        pytest.param(functools.partial(attacks.apgd_targeted, num_steps=3), marks=pytest.mark.slow),
        pytest.param(functools.partial(attacks.fab_targeted, num_steps=3), marks=pytest.mark.slow),
        pytest.param(functools.partial(attacks.square, num_queries=9), marks=pytest.mark.slow),
        pytest.param(attacks.autoattack, marks=pytest.mark.slow),
    ],
)
def test_an_attack_gives_the_images_of_one_device(attack, is_mesh_set, transform, short_square):
    def run(kernel, images, labels):
        return attack(KEY, functools.partial(network, kernel), images, labels, epsilon=0.1)

    # A mesh may round differently. Over AutoAttack's 100 steps of APGD, a change in the last bit of
    # the kernel moves a pixel by up to 7e-4. Another random start would move it by about epsilon.
    atol = 5e-3 if attack is attacks.autoattack else 1e-4
    assert_same_on_a_mesh(run, is_mesh_set, transform, atol=atol)


@pytest.mark.parametrize(
    ("is_mesh_set", "transform"),
    [
        pytest.param(False, None, marks=pytest.mark.slow),
        pytest.param(True, jax.value_and_grad, marks=pytest.mark.slow),
        (
            True,
            lambda loss: jax.jit(jax.value_and_grad(loss)),
        ),  # JAX's gradients need the mesh set.
    ],
)
@pytest.mark.parametrize(
    ("objective", "split_labels"),
    [
        (objectives.pgd_at, True),
        (functools.partial(objectives.trades, attack_loss="cross_entropy"), False),
        (functools.partial(objectives.wscat, where=np.arange(8) < 7), True),
    ],
)
def test_an_objective_gives_the_result_of_one_device(
    objective, split_labels, is_mesh_set, transform
):
    def loss(kernel, images, labels):
        def forward(images):
            return network(kernel, images), network(2 * kernel, images)

        return objective(KEY, forward, images, labels, epsilon=0.1, num_steps=1)[0]

    assert_same_on_a_mesh(loss, is_mesh_set, transform, split_labels=split_labels)


def test_a_model_that_mixes_a_split_batch_is_still_warned_of():
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("batch",)), jax.P("batch"))
    images, labels = jax.device_put((IMAGES, np.zeros(8, int)), sharding)
    with pytest.warns(UserWarning, match="other images of its batch"):
        attacks.fgsm(KEY, lambda x: network(KERNEL, x - x.mean(0)), images, labels, epsilon=0.1)
