import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

from examples import ikl
from tests.support import SETTINGS, assert_trees_equal, digits_arrays, relative_error
from wscat_jax import methods, models
from wscat_jax.methods import schedules
from wscat_jax.models.architectures import MODELS
from wscat_jax.training import devices, input_pipeline
from wscat_jax.training.optimizers import make_optimizer
from wscat_jax.training.state import StepSettings, StepSpec, TrainState, init_state
from wscat_jax.training.step import (
    compile_train_step,
    forward_pass,
    make_batch,
    relabel,
    train_step,
)
from wscat_jax.utils.pixels import to_float

pytestmark = pytest.mark.xdist_group("steps")

NETWORK = models.Network("wrn-10-1", 10, (0.3,), (0.4,))
NUM_STEPS = 4000
TINY = NETWORK.clone(architecture="tiny")


def step_inputs(method):
    """16 rows. For the mean teacher only the first 3 have labels, so three devices get none."""
    arrays = digits_arrays()
    labels = arrays["y_train"].copy()
    if method == "mean_teacher":
        labels[3:] = -1
    return jax.random.key(1), arrays["x_train"], labels


def recipe_for(method, network=NETWORK, streams=False, **step):
    step = StepSettings(**{"crop_padding": 1, "precision": "float32", **step})
    return StepSpec(network, methods.METHODS[method], SETTINGS, step, streams)


def flat(tree):
    return np.concatenate(jax.tree.leaves(tree), axis=None)


@functools.cache
def first_step(method, num_devices, precision, network):
    spec = recipe_for(method, network, precision=precision)
    start, step = init_state(spec, jax.random.key(0)), compile_train_step(spec)
    rows = np.arange(16).reshape(num_devices, -1)
    return jax.device_get(step(start, *step_inputs(method), rows, NUM_STEPS))


@pytest.mark.parametrize("method", ["wscat", "mean_teacher", "cutmix"])
@pytest.mark.parametrize("network", [TINY, pytest.param(NETWORK, marks=pytest.mark.slow)])
def test_one_and_four_devices_take_the_same_step(method, network):
    steps = (first_step(method, n, "float32", network) for n in (1, 4))
    (one, one_metrics), (four, four_metrics) = steps
    for name, value in one_metrics.items():
        np.testing.assert_allclose(four_metrics[name], value, atol=1e-4, rtol=0)
    for part in ("opt_state", "batch_stats"):
        assert relative_error(flat(getattr(four, part)), flat(getattr(one, part))) < 1e-2


@pytest.mark.parametrize(
    ("method", "number", "decay"),
    [("wscat", 190, 0.91), ("wscat", 3000, 0.995), ("mean_teacher", 10, 0.99)],
)
def test_the_weight_average_moves_towards_the_new_weights(method, number, decay):
    spec = recipe_for(method, TINY)
    start, other = (init_state(spec, jax.random.key(seed)) for seed in (0, 1))
    start = start._replace(step=np.int32(number), ema_params=other.ema_params)
    rows = np.arange(16).reshape(4, 4)
    state, _ = compile_train_step(spec)(start, *step_inputs(method), rows, NUM_STEPS)
    expected = decay * flat(start.ema_params) + (1 - decay) * flat(state.params["model"])
    np.testing.assert_allclose(flat(state.ema_params), expected, atol=2e-7, rtol=0)


def test_the_step_takes_the_configs_schedule_and_keeps_no_average_at_a_decay_of_0():
    spec = recipe_for("standard", TINY, schedule="step", ema_decay=0.0, crop_padding=0, flip=False)
    step = compile_train_step(spec)
    start, other = (init_state(spec, jax.random.key(seed)) for seed in (0, 1))
    moves = []
    for number in (1999, 2000):
        # The optimiser counts the steps itself.
        opt_state = optax.tree.set(start.opt_state, count=np.int32(number))
        state = start._replace(step=np.int32(number), opt_state=opt_state)
        state = state._replace(ema_params=other.ema_params)
        state, _ = step(state, *step_inputs("standard"), np.arange(16)[None], NUM_STEPS)
        assert_trees_equal(state.ema_params, state.params["model"])
        moves.append(flat(state.params) - flat(start.params))
    assert relative_error(10 * moves[1], moves[0]) < 1e-3


@pytest.mark.parametrize("architecture", ["resnet-18", "resnet-50"])
@pytest.mark.slow
def test_a_resnet_trains_every_weight(architecture, monkeypatch):
    # Both kinds of block, with and without a shortcut's convolution. `test_sizes` has the depths.
    monkeypatch.setitem(
        MODELS, architecture, functools.partial(MODELS[architecture], blocks=(2, 1))
    )
    options = {"crop_padding": 0, "flip": False, "weight_decay": 0.0, "learning_rate": 0.01}
    spec = recipe_for("standard", NETWORK.clone(architecture=architecture), **options)
    given = *step_inputs("standard"), np.arange(16)[None], 40  # The full rate after one step.
    state = start = init_state(spec, jax.random.key(0))
    step, trained = compile_train_step(spec), []
    for _ in range(8):
        state, figures = step(jax.device_get(state), *given)
        trained.append(float(figures["loss"]))
    assert trained[-1] < 0.9 * trained[0]
    moved = jax.tree.map(lambda a, b: np.any(a != b), start.params, jax.device_get(state.params))
    assert all(jax.tree.leaves(moved))


def test_the_step_traces_once_for_any_length_donates_its_state_and_keeps_the_averages():
    traces = []

    def counted(*args):
        traces.append(1)
        return methods.METHODS["standard"].loss(*args)

    spec = dataclasses.replace(
        recipe_for("standard", TINY, crop_padding=0, flip=False), method=methods.Method(counted)
    )
    state = devices.replicate(init_state(spec, jax.random.key(0)))
    given, step = devices.replicate(step_inputs("standard")), compile_train_step(spec)
    forward, statistics = jax.jit(functools.partial(forward_pass, TINY, {}, given[0])), []
    for rows, num_steps in zip(np.arange(32).reshape(2, 16), (3000, 4000), strict=True):
        images = digits_arrays()["x_train"][rows] / 255
        statistics.append(forward(devices.to_host(state.params["model"]), images).statistics)
        before, (state, _) = state, step(state, *given, devices.shard(rows), num_steps)
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(before.params))
    assert len(traces) == 1
    assert_trees_equal(state.ema_params, state.params["model"])
    expected = jax.tree.map(lambda first, second: 0.99 * first + 0.01 * second, *statistics)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(close, state.batch_stats, expected)


def test_streamed_images_give_the_step_of_resident_ones():
    key, images, labels = step_inputs("mean_teacher")
    batches = [np.arange(16), *np.random.default_rng(0).integers(0, 256, (9, 16))]
    streamed = list(input_pipeline.streamed(images, batches))
    for (pixels, rows), batch in zip(streamed, batches, strict=True):
        assert_trees_equal((pixels.reshape(16, 8, 8, 1), rows.ravel()), (images[batch], batch))
    spec, (pixels, rows) = recipe_for("mean_teacher", TINY, streams=True), streamed[0]
    start, step = init_state(spec, jax.random.key(0)), compile_train_step(spec)
    _, figures = step(start, key, pixels, labels, rows, NUM_STEPS)
    assert figures["loss"] == pytest.approx(
        first_step("mean_teacher", 4, "float32", TINY)[1]["loss"]
    )


@pytest.mark.slow
def test_the_accelerators_step_gives_nearly_the_float32_loss(monkeypatch):
    _, full = first_step("wscat", 1, "float32", NETWORK)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    state, half = first_step("wscat", 1, "bfloat16", NETWORK)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32", "int32"}
    assert 0 < abs(half["loss"] / full["loss"] - 1) < 0.03


def test_the_attacks_loop_casts_no_weight_and_takes_no_weight_gradient(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    spec = recipe_for("wscat", precision="bfloat16")
    step = functools.partial(train_step, spec)
    given = init_state(spec, jax.random.key(0)), *step_inputs("wscat"), np.arange(5), NUM_STEPS
    program = jax.make_jaxpr(step, axis_env=[(devices.AXIS, 1)])(*given)
    calls = (str(eqn.params["jaxpr"]) for eqn in program.eqns if "jaxpr" in eqn.params)
    (loop,) = (call for call in calls if "scan[" in call and "conv_general_dilated" in call)
    assert "bf16[3,3," in loop
    assert "f32[3,3," not in loop
    assert loop.count("conv_general_dilated") == 2 * 9


def test_given_statistics_make_each_image_independent_of_its_batch():
    @jax.jit
    def passes(images):
        params = NETWORK.init(jax.random.key(0), images)["params"]
        forward = functools.partial(forward_pass, NETWORK, {}, jax.random.key(0), params)
        own = forward(images)
        return own.logits[:2], forward(images[:2], own.statistics).logits

    np.testing.assert_allclose(*passes(to_float(digits_arrays()["x_train"][:16])), atol=1e-5)


@pytest.mark.parametrize("soft", [False, True])
def test_the_table_labels_only_the_unlabelled_rows(soft):
    table = jnp.array([[0.1, 0.6, 0.3], [0.2, 0.3, 0.5]])
    state = TrainState(0, {}, (), {}, {}, table)
    settings = StepSettings(soft_labels=soft)

    def make(labels, rows):
        pixels = np.zeros((2, 4, 4, 1), np.uint8)
        return make_batch(settings, state, jax.random.key(0), pixels, labels, rows)

    batch = jax.jit(jax.vmap(make, axis_name=devices.AXIS))(np.array([[-1, 0]]), np.array([[1, 0]]))
    assert batch.labels.tolist() == [[2, 0]]
    if soft:
        np.testing.assert_allclose(batch.soft_labels[0], [[0.2, 0.3, 0.5], [1, 0, 0]])
    else:
        assert batch.soft_labels is None


def test_relabelling_moves_the_confident_unlabelled_rows_of_every_device():
    settings = StepSettings(relabel_rate=0.25, relabel_threshold=0.7)
    sure, unsure = [0.1, 0.8, 0.1], [0.2, 0.6, 0.2]
    rows, unlabeled = np.array([[3, 1], [0, 3]]), np.array([[True, True], [False, True]])
    spread = jax.pmap(lambda *a: relabel(settings, *a), devices.AXIS, in_axes=(None, 0, 0, 0))
    start = np.tile([1.0, 0, 0], (4, 1))
    tables, shares = spread(start, rows, unlabeled, np.log([[sure, unsure], [sure, sure]]))
    np.testing.assert_allclose(tables, [[*start[:3], [0.775, 0.2, 0.025]]] * 2, atol=1e-6)
    assert shares.tolist() == [0.5, 0.5]


def test_sgd_is_pytorchs_nesterov_with_weight_decay():
    constant = methods.Method(None, schedule=lambda peak, steps: schedules.Schedule(peak, None))
    spec = dataclasses.replace(recipe_for("standard", weight_decay=0.01), method=constant)
    optimizer = spec.optimizer(NUM_STEPS)
    weight, expected, velocity = np.float32(2), 2.0, 0.0
    state = optimizer.init(weight)
    for gradient in (1.0, -3.0, 0.5):
        update, state = optimizer.update(np.float32(gradient), state, weight)
        weight = optax.apply_updates(weight, update)
        decayed = gradient + 0.01 * expected
        velocity = 0.9 * velocity + decayed
        expected -= 0.1 * (decayed + 0.9 * velocity)
    assert weight == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "decayed"), [("muon", {"conv", "dense", "query"}), ("muon_conv", {"conv"})]
)
def test_muon_decays_every_matrix_but_the_heads(name, decayed):
    shapes = {"conv": (3, 3, 2, 4), "dense": (4, 6), "query": (6, 2, 3), "output": (6, 10)}
    model = {
        layer: {"kernel": np.ones(shape), "bias": np.ones(shape[1:][-2:])}
        for layer, shape in shapes.items()
    }
    params = {"model": model, "heads": {"clean": {"kernel": np.ones((6, 8))}}}
    optimizer = make_optimizer(name, 0.1, 0.5, num_classes=10)
    updates, _ = jax.jit(optimizer.update)(
        optax.tree.zeros_like(params), optimizer.init(params), params
    )
    moved = {path for path, update in flatten_dict(updates).items() if update.any()}
    assert moved == {("model", layer, "kernel") for layer in decayed}


def test_a_methods_state_and_its_perturbed_weights_are_the_same_on_any_number_of_devices():
    def second_step(num_devices, weight_perturbation):
        spec = recipe_for("standard", TINY, weight_perturbation=weight_perturbation)
        loss = dataclasses.replace(SETTINGS, own=ikl.IklSettings(), attack_steps=1)
        spec = dataclasses.replace(spec, method=ikl.ikl, loss=loss)
        state = init_state(spec, jax.random.key(0))
        for rows in np.arange(32).reshape(2, num_devices, -1):
            step = compile_train_step(spec)
            state, metrics = jax.device_get(step(state, *step_inputs("ikl"), rows, NUM_STEPS))
        return state.method_state, metrics["loss"]

    (sums, loss), (of_four, loss_of_four) = second_step(1, 0.05), second_step(4, 0.05)
    counts = [np.bincount(part, minlength=10) for part in step_inputs("ikl")[2][:32].reshape(2, 16)]
    np.testing.assert_allclose(sums.sum(axis=1), (0.99 * counts[0] + counts[1]) / 16, atol=1e-6)
    np.testing.assert_allclose(of_four, sums, atol=1e-5)
    assert loss_of_four == pytest.approx(float(loss), rel=1e-3)
    assert loss > second_step(1, 0.0)[1] + 0.01


def test_the_slow_average_has_its_own_decay():
    spec = recipe_for("standard", TINY, slow_average=0.999)
    start, other = (init_state(spec, jax.random.key(seed)) for seed in (0, 1))
    start = start._replace(step=np.int32(20_000), slow_ema_params=other.ema_params)
    rows = np.arange(16)[None]
    state, _ = compile_train_step(spec)(start, *step_inputs("standard"), rows, NUM_STEPS)
    expected = 0.999 * flat(other.ema_params) + 0.001 * flat(state.params["model"])
    np.testing.assert_allclose(flat(state.slow_ema_params), expected, atol=2e-7, rtol=0)


@pytest.mark.parametrize("shape", [(5, 7, 3), (16, 8, 1)])
def test_flat_images_give_back_their_rows(shape):
    images, rows = np.random.default_rng(0).integers(0, 256, (9, *shape), np.uint8), [8, 0, 8]
    stored = input_pipeline.FlatImages.of(images)
    assert stored.rows.shape == (9, 128)
    np.testing.assert_array_equal(stored[np.array(rows)], images[rows])
