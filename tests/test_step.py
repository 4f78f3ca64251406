import dataclasses
import functools

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support import SETTINGS, LinearCase, assert_trees_equal, digits_arrays, relative_error
from wscat_jax import attacks, feed, losses, methods, models, steps
from wscat_jax.models import state_dict

pytestmark = pytest.mark.xdist_group("steps")

NETWORK = models.Network("wrn-10-1", 10, (0.3,), (0.4,))


@pytest.mark.parametrize(
    ("kind", "method"), [("predicted", "wscat"), ("fixed", "wscat_fixed"), ("self", "wscat_self")]
)
def test_the_step_matches_the_authors(kind, method, shared, reference_model, monkeypatch):
    stored = load_file(shared / "reference/step.safetensors")
    heads = {
        name: {"kernel": stored[f"head_{name}.weight"].T, "bias": stored[f"head_{name}.bias"]}
        for name in ("clean", "adv")
    }
    seen, maximize_linf = {}, attacks.maximize_linf

    def attack_from_the_stored_start(key, objective, images, **options):
        seen["gradient"] = jax.grad(objective)(stored["start"])
        seen["points"] = maximize_linf(
            key, objective, images, **options | {"init": stored["start"]}
        )
        return stored[f"{kind}.adversarial"]

    def loss(params):
        forward = functools.partial(steps.forward_pass, reference_model.network)
        keys = jax.random.split(jax.random.key(0), 16)
        batch = methods.Batch(stored["images"], stored["labels"].astype(int), keys)
        context = methods.Context(forward, None, 0, None)
        outcome = methods.METHODS[method].loss(methods.Settings(), context, params, batch)
        return outcome.loss, (outcome, seen)

    monkeypatch.setattr(attacks, "maximize_linf", attack_from_the_stored_start)
    params = {"model": reference_model.variables["params"], "heads": heads}
    grads, (outcome, attack) = jax.jit(jax.grad(loss, has_aux=True))(params)

    np.testing.assert_allclose(outcome.passes[0].logits, stored["clean_logits"], atol=1e-4)
    assert relative_error(attack["gradient"], stored[f"{kind}.attack_gradient"]) < 1e-2
    assert np.mean(np.abs(attack["points"] - stored[f"{kind}.adversarial"]) < 1e-6) >= 0.9
    for name, value in {"loss": outcome.loss, **outcome.metrics}.items():
        np.testing.assert_allclose(value, stored[f"{kind}.{name}"], rtol=1e-4)
    if kind == "predicted":
        named = {**grads["model"], **{f"head_{k}": v for k, v in grads["heads"].items()}}
        ours = state_dict.to_state_dict({"params": named})
        assert len(ours) == sum(name.startswith("predicted.gradient.") for name in stored)
        for name, gradient in ours.items():
            assert relative_error(gradient, stored[f"predicted.gradient.{name}"]) < 2e-2, name


def step_inputs(method):
    """16 rows. For the mean teacher only the first 3 have labels, so three devices get none."""
    arrays = digits_arrays()
    labels = arrays["y_train"].copy()
    if method == "mean_teacher":
        labels[3:] = -1
    return jax.random.key(1), arrays["x_train"], labels


def recipe_for(method, **changes):
    recipe = steps.Recipe(NETWORK, methods.METHODS[method], SETTINGS, 4000, crop_padding=1)
    return dataclasses.replace(recipe, **changes)


@functools.cache
def first_step(method, num_devices, precision):
    recipe = recipe_for(method, precision=precision)
    start, step = steps.init_state(recipe, jax.random.key(0)), steps.compile_train_step(recipe)
    rows = np.arange(16).reshape(num_devices, -1)
    return jax.device_get(step(start, *step_inputs(method), rows))


@pytest.mark.parametrize("method", ["wscat", "mean_teacher"])
def test_one_and_four_devices_take_the_same_step(method):
    (one, one_metrics), (four, four_metrics) = (first_step(method, n, "float32") for n in (1, 4))
    for name, value in one_metrics.items():
        np.testing.assert_allclose(four_metrics[name], value, atol=1e-4, rtol=0)
    for part in ("opt_state", "batch_stats"):
        flat = [np.concatenate(jax.tree.leaves(getattr(s, part)), axis=None) for s in (four, one)]
        assert relative_error(*flat) < 1e-2


def test_the_step_traces_once_donates_its_state_and_keeps_the_averages():
    traces = []

    def counted(*args):
        traces.append(1)
        return methods.METHODS["standard"].loss(*args)

    recipe = dataclasses.replace(
        recipe_for("standard", crop_padding=0, flip=False), method=methods.Method(counted)
    )
    state = steps.replicate(steps.init_state(recipe, jax.random.key(0)))
    inputs, step = steps.replicate(step_inputs("standard")), steps.compile_train_step(recipe)
    forward, statistics = jax.jit(functools.partial(steps.forward_pass, NETWORK)), []
    for rows in np.arange(32).reshape(2, 16):
        images = digits_arrays()["x_train"][rows] / 255
        statistics.append(forward(steps.to_host(state.params["model"]), images).statistics)
        before, (state, _) = state, step(state, *inputs, steps.shard(rows))
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(before.params))
    assert len(traces) == 1
    assert_trees_equal(state.average, state.params["model"])
    expected = jax.tree.map(lambda first, second: 0.99 * first + 0.01 * second, *statistics)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(close, state.batch_stats, expected)


def test_streamed_images_give_the_step_of_resident_ones():
    key, images, labels = step_inputs("mean_teacher")
    batches = [np.arange(16), *np.random.default_rng(0).integers(0, 256, (9, 16))]
    streamed = list(feed.streamed(images, batches))
    for (pixels, rows), batch in zip(streamed, batches, strict=True):
        assert_trees_equal((pixels.reshape(16, 8, 8, 1), rows.ravel()), (images[batch], batch))
    recipe, (pixels, rows) = recipe_for("mean_teacher", streams=True), streamed[0]
    start, step = steps.init_state(recipe, jax.random.key(0)), steps.compile_train_step(recipe)
    _, figures = step(start, key, pixels, labels, rows)
    assert figures["loss"] == pytest.approx(first_step("mean_teacher", 4, "float32")[1]["loss"])


def test_the_accelerators_step_gives_nearly_the_float32_loss(monkeypatch):
    _, full = first_step("wscat", 1, "float32")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    state, half = first_step("wscat", 1, "bfloat16")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32", "int32"}
    assert 0 < abs(half["loss"] / full["loss"] - 1) < 0.03


def test_the_attacks_loop_casts_no_weight_and_takes_no_weight_gradient(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    recipe = recipe_for("wscat", precision="bfloat16")
    step = functools.partial(steps.train_step, recipe)
    inputs = steps.init_state(recipe, jax.random.key(0)), *step_inputs("wscat"), np.arange(5)
    program = jax.make_jaxpr(step, axis_env=[(steps.AXIS, 1)])(*inputs)
    (loop,) = (str(eqn.params["jaxpr"]) for eqn in program.eqns if eqn.primitive.name == "scan")
    assert "bf16[3,3," in loop
    assert "f32[3,3," not in loop
    assert loop.count("conv_general_dilated") == 2 * 9


def test_the_mean_teachers_loss():
    case = LinearCase(labels=(2, 0, -1, -1, -1, -1))
    own, averaged = (case.batch.images.reshape(6, 4) @ w for w in (case.weights, case.average))
    ce = losses.cross_entropy(own[:2], np.array([2, 0]), label_smoothing=0.1).mean()
    distance = np.mean((jax.nn.softmax(own[2:]) - jax.nn.softmax(averaged[2:])) ** 2)
    expected = ce + np.exp(-1.25) * 50 * distance
    np.testing.assert_allclose(case.outcome("mean_teacher").loss, expected, rtol=1e-5)


def test_one_clean_pass_serves_the_attack_and_the_loss():
    case = LinearCase()
    assert len(case.outcome("wscat").passes) == 2
    assert len(case.given_statistics) == 3  # Clean, the attack's loop body, adversarial.


def test_trades_is_wscat_without_beta():
    case = LinearCase()
    np.testing.assert_allclose(case.outcome("trades").loss, case.outcome("wscat", beta=0.0).loss)
    assert case.outcome("trades").loss < case.outcome("wscat").loss


def test_the_papers_contrast_is_zero_without_an_attack_and_rises_under_one():
    case = LinearCase()
    assert case.outcome("wscat", contrast="paper", epsilon=0.0).metrics["con"] == 0
    assert case.outcome("wscat", contrast="paper", beta=10.0, attack_steps=10).metrics["con"] > 0
