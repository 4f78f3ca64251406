import functools
import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.support import normal
from wscat_jax import attacks, losses, objectives
from wscat_jax.attacks import maximize_linf

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).random((8, 2, 2, 3), np.float32)
LABELS = np.array([0, 1, -1, -1, 2, 0, 1, 1])
WEIGHTS = normal(1, 12, 3)
OPTIONS = {"epsilon": 0.1, "num_steps": 2, "label_smoothing": 0.1}
every_objective = pytest.mark.parametrize("name", ["wscat", "trades", "pgd_at"])
assert_close = functools.partial(
    jax.tree.map, functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-4)
)


def linear(weights, images):
    features = images.reshape(len(images), -1)
    return features @ weights, jnp.tanh(features @ weights)


def measure(name, weights, images, labels, **options):
    """The loss, its gradient and the attacked images."""

    def loss(weights):
        forward = functools.partial(linear, weights)
        return getattr(objectives, name)(KEY, forward, images, labels, **OPTIONS | options)

    (value, aux), grad = jax.value_and_grad(loss, has_aux=True)(weights)
    return value, grad, aux.adversarial


def formula(name, weights, adversarial):
    (logits, z), (adv_logits, z_adv) = linear(weights, IMAGES), linear(weights, adversarial)
    trained = adv_logits if name == "pgd_at" else logits
    ce = losses.cross_entropy(trained, LABELS, label_smoothing=0.1).sum() / 6
    beta = 0.05 if name == "wscat" else 0
    robust = losses.wscat_regularizer(logits, adv_logits, z, z_adv, beta=beta).mean()
    return ce if name == "pgd_at" else ce + 5 * robust


@every_objective
@pytest.mark.parametrize(("norm", "order"), [("linf", np.inf), ("l2", 2)])
def test_it_is_its_formula_at_images_that_raise_it(name, norm, order):
    value, grad, adversarial = jax.jit(functools.partial(measure, name, norm=norm))(
        WEIGHTS, IMAGES, LABELS
    )
    expected = jax.jit(jax.value_and_grad(functools.partial(formula, name)))
    assert_close((value, grad), expected(WEIGHTS, adversarial))
    assert value > expected(WEIGHTS, IMAGES)[0] + 0.02
    lengths = np.linalg.norm((adversarial - IMAGES).reshape(8, -1), order, axis=1)
    assert lengths.max() == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize("name", ["wscat", "trades"])
def test_the_cross_entropy_replaces_kl_in_the_attack_alone(name):
    variant = functools.partial(measure, name, attack_loss="cross_entropy")
    value, grad, adversarial = jax.jit(variant)(WEIGHTS, IMAGES, LABELS)
    expected = jax.jit(jax.value_and_grad(functools.partial(formula, name)))
    assert_close((value, grad), expected(WEIGHTS, adversarial))

    logits, z = linear(WEIGHTS, IMAGES)
    predicted, beta = logits.argmax(axis=-1), 0.05 if name == "wscat" else 0

    def objective(images):
        adv_logits, z_adv = linear(WEIGHTS, images)
        ce = losses.cross_entropy(adv_logits, np.where(LABELS < 0, predicted, LABELS))
        return ce + beta * losses.supervised_contrastive(z, z_adv, predicted)

    keys = jax.vmap(jax.random.fold_in, (None, 0))(KEY, np.arange(8))
    assert_close(adversarial, maximize_linf(keys, objective, IMAGES, epsilon=0.1, num_steps=2))


@every_objective
def test_any_number_of_devices_gives_the_result_of_one(name):
    one = jax.jit(functools.partial(measure, name))(WEIGHTS, IMAGES, LABELS)

    def on_device(*arrays):
        value, grad, adversarial = measure(name, *arrays, axis_name="i")
        return value, jax.lax.pmean(grad, "i"), adversarial

    shards = IMAGES.reshape(4, 2, 2, 2, 3), LABELS.reshape(4, 2)
    value, grad, adversarial = jax.pmap(on_device, "i", in_axes=(None, 0, 0))(WEIGHTS, *shards)
    assert_close(
        one, jax.tree.map(np.asarray, (value[0], grad[0], adversarial.reshape(IMAGES.shape)))
    )
    specs = {
        "in_specs": (jax.P(), jax.P("i"), jax.P("i")),
        "out_specs": (jax.P(), jax.P(), jax.P("i")),
    }
    mapped = jax.shard_map(on_device, mesh=jax.sharding.Mesh(jax.devices(), ("i",)), **specs)
    assert_close(one, jax.jit(mapped)(WEIGHTS, IMAGES, LABELS))


@every_objective
def test_padding_rows_and_one_hot_labels_change_nothing(name):
    run = jax.jit(functools.partial(measure, name))
    value, grad, adversarial = run(
        WEIGHTS, IMAGES, jax.nn.one_hot(LABELS, 3), where=np.arange(8) < 6
    )
    assert_close((value, grad, adversarial[:6]), run(WEIGHTS, IMAGES[:6], LABELS[:6]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("pgd_at", {}),
        ("trades", {"attack_loss": "cross_entropy"}),
        ("wscat", {"positives": objectives.stored_label}),
    ],
)
def test_uint8_labels_reach_their_class_among_300(name, options):
    run, labels = jax.jit(functools.partial(measure, name, **options)), np.arange(8) % 4 * 85
    weights = normal(2, 12, 300)
    assert_close(run(weights, IMAGES, labels.astype(np.uint8)), run(weights, IMAGES, labels))


@pytest.mark.parametrize("attack", [attacks.fgsm, attacks.pgd, attacks.cw])
def test_uint8_labels_lead_an_attack_as_wide_ones_do(attack):
    weights, labels = normal(2, 12, 300), np.arange(8)
    run = functools.partial(attack, KEY, lambda x: linear(weights, x)[0], IMAGES, epsilon=0.1)
    np.testing.assert_array_equal(run(labels.astype(np.uint8)), run(labels))


@every_objective
def test_a_column_of_labels_is_refused(name):
    with pytest.raises(AssertionError, match="column of class numbers"):
        measure(name, WEIGHTS, IMAGES, LABELS[:, None])


@every_objective
def test_every_argument_is_in_the_signature_and_explained(name):
    parameters = inspect.signature(getattr(objectives, name)).parameters
    assert set(objectives._Step._fields) <= set(parameters)
    assert all(f"    {argument}: " in objectives.wscat.__doc__ for argument in parameters)
    with pytest.raises(TypeError, match=rf"^{name}\(\) got an unexpected keyword argument 'lam'"):
        measure(name, WEIGHTS, IMAGES, LABELS, lam=6)


def test_a_linen_models_statistics_move_in_the_two_passes_and_not_in_the_attack():
    norm = nn.BatchNorm(use_running_average=False, momentum=0.5)
    params = dict(norm.init(KEY, IMAGES))
    state = {"batch_stats": params.pop("batch_stats")}

    def forward(images, state):
        normalised, state = norm.apply(params | state, images, mutable=["batch_stats"])
        return linear(WEIGHTS, normalised), state

    _, aux = jax.jit(
        lambda: objectives.wscat(KEY, forward, IMAGES, LABELS, state=state, **OPTIONS)
    )()
    expected = IMAGES.mean((0, 1, 2)) / 4 + aux.adversarial.mean((0, 1, 2)) / 2
    assert_close(aux.state["batch_stats"]["mean"], expected)
    with pytest.raises(ValueError, match="pass state="):
        objectives.wscat(KEY, lambda x: forward(x, state), IMAGES, LABELS, epsilon=0.1)


def test_an_nnx_module_is_given_as_it_is():
    rngs = nnx.Rngs(0)
    layers = nnx.BatchNorm(3, momentum=0.5, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    model = nnx.Sequential(*layers, lambda x: linear(WEIGHTS, x)[0])

    def loss(model):
        return objectives.trades(KEY, model, IMAGES, LABELS, **OPTIONS)

    grads, aux = nnx.jit(nnx.grad(loss, has_aux=True))(model)
    assert all(leaf.any() for leaf in jax.tree.leaves(grads))
    expected = IMAGES.mean((0, 1, 2)) / 4 + aux.adversarial.mean((0, 1, 2)) / 2
    assert_close(layers[0].mean[...], expected)
    with pytest.raises(ValueError, match="give an objective the module itself"):
        loss(lambda x: model(x))


def test_the_attack_is_never_differentiated():
    @jax.custom_vjp
    def once(x):
        return x

    def backward(_, grad):
        return (jax.pure_callback(lambda x: x, grad, grad),)  # It has no derivative of its own.

    once.defvjp(lambda x: (x, None), backward)

    def loss(weights):
        def forward(images):
            return once(linear(weights, images)[0])

        return objectives.pgd_at(KEY, forward, IMAGES, LABELS, **OPTIONS)[0]

    assert "pure_callback" in str(jax.make_jaxpr(jax.grad(loss))(WEIGHTS))
