"""The pure steps that train and label, and their compilation across the devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from wscat_jax import methods, optim
from wscat_jax.data import augment
from wscat_jax.methods.robust import init_heads
from wscat_jax.models import Classifier, Network
from wscat_jax.models.network import Variables

AXIS = "batch"
STATISTICS_DECAY = 0.99


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that is fixed when the training step is compiled."""

    network: Network
    method: methods.Method
    settings: methods.Settings
    num_steps: int
    learning_rate: float = 0.1
    weight_decay: float = 5e-4
    crop_padding: int = 4
    flip: bool = True
    precision: str = "float32"
    soft_labels: bool = False
    relabel_rate: float = 0.0
    relabel_threshold: float = 0.7
    streams: bool = False  # Whether the step is handed its batch's images, in place of all images.

    @property
    def schedule(self) -> optim.Schedule:
        return self.method.schedule(self.learning_rate, self.num_steps)

    @property
    def optimizer(self) -> optax.GradientTransformation:
        return optim.sgd(self.schedule, self.weight_decay)


def automatic_precision() -> str:
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


class TrainState(NamedTuple):
    step: Array
    params: methods.Params
    opt_state: optax.OptState
    average: Any  # Of the network's parameters.
    batch_stats: Any
    table: Any = None  # [N, K]: pseudo-labels as probabilities, if they are soft or may change.

    def averaged_variables(self) -> Variables:
        return {"params": self.average, "batch_stats": self.batch_stats}


def init_state(recipe: Recipe, key: Array, table: np.ndarray | None = None) -> TrainState:
    """The state before the first step, on the host."""
    model_key, heads_key = jax.random.split(key)
    variables = _init_network(recipe.network, model_key)
    model, statistics = variables["params"], variables["batch_stats"]
    params = {"model": model}
    if recipe.method.has_heads:
        params["heads"] = init_heads(heads_key, len(model["fc"]["kernel"]))
    opt_state = jax.jit(recipe.optimizer.init)(params)
    return to_host(TrainState(jnp.int32(0), params, opt_state, model, statistics, table))


@functools.partial(jax.jit, static_argnums=0)
def _init_network(network: Network, key: Array) -> Variables:
    return dict(network.init(key, jnp.zeros((1, 8, 8, len(network.mean)))))


def forward_pass(
    network: Network, params: Any, images: Array, statistics: Any = None
) -> methods.Pass:
    """The network on the batch's own statistics, unless others are given."""
    variables = {"params": params, "batch_stats": statistics or {}}
    outputs, used = network.apply(variables, images, train=not statistics, mutable="batch_stats")
    logits, features = outputs
    return methods.Pass(logits, features, used["batch_stats"])


def train_step(
    recipe: Recipe, state: TrainState, key: Array, images: Array, labels: Array, rows: Array
) -> tuple[TrainState, dict[str, Array]]:
    """One step on this device's `rows` of the uint8 training `images`."""
    pixels = images if recipe.streams else images[rows]
    batch = make_batch(recipe, state, key, pixels, labels[rows], rows)

    # One device has nothing to exchange, and collectives would only hinder fusion.
    axis_name = AXIS if lax.axis_size(AXIS) > 1 else None
    network = recipe.network.clone(dtype=jnp.dtype(recipe.precision), axis_name=axis_name)
    forward = functools.partial(forward_pass, network)
    context = methods.Context(forward, state.average, state.step / recipe.num_steps, axis_name)

    def loss_fn(params: methods.Params) -> tuple[Array, methods.Outcome]:
        # The convolutions' kernels are cast here once, and not in each pass of the attack's loop.
        # But a small perturbation of the weights would be lost in rounded ones.
        if not recipe.settings.weight_perturbation:
            params = jax.tree.map(lambda p: p.astype(network.dtype) if p.ndim == 4 else p, params)
        outcome = recipe.method.loss(recipe.settings, context, params, batch)
        return outcome.loss, outcome

    grads, outcome = jax.grad(loss_fn, has_aux=True)(state.params)
    grads, metrics = lax.pmean((grads, {"loss": outcome.loss, **outcome.metrics}), AXIS)
    state = _advance(recipe, state, grads, outcome.passes)
    if state.table is not None and recipe.relabel_rate:
        logits = forward(state.average, augment.to_float(pixels), state.batch_stats).logits
        table, metrics["relabeled"] = relabel(recipe, state.table, rows, labels[rows] < 0, logits)
        state = state._replace(table=table)
    return state, metrics


def make_batch(
    recipe: Recipe, state: TrainState, key: Array, pixels: Array, labels: Array, rows: Array
) -> methods.Batch:
    """Augments the `pixels`, and looks up pseudo-labels for the `rows` that have no label."""
    # A key for each place in the global batch, so that the device count changes nothing.
    places = lax.axis_index(AXIS) * len(rows) + jnp.arange(len(rows))
    step_key = jax.random.fold_in(key, state.step)
    keys = jax.vmap(lambda place: jax.random.split(jax.random.fold_in(step_key, place)))(places)
    crop = functools.partial(augment.crop_and_flip, padding=recipe.crop_padding, flip=recipe.flip)
    batch = methods.Batch(augment.to_float(jax.vmap(crop)(keys[:, 0], pixels)), labels, keys[:, 1])
    if state.table is None:
        return batch
    known = jax.nn.one_hot(labels, recipe.network.num_classes)
    targets = jnp.where(labels[:, None] < 0, state.table[rows], known)
    soft_labels = targets if recipe.soft_labels else None
    return batch._replace(labels=targets.argmax(axis=-1), soft_labels=soft_labels)


def _advance(
    recipe: Recipe, state: TrainState, grads: methods.Params, passes: tuple[methods.Pass, ...]
) -> TrainState:
    updates, opt_state = recipe.optimizer.update(grads, state.opt_state, state.params)
    params = optax.apply_updates(state.params, updates)
    average_share = 1 - recipe.schedule.average_decay(state.step)
    average = optax.incremental_update(params["model"], state.average, average_share)
    share = jnp.where(state.step == 0, 1, 1 - optim.fit_decay(STATISTICS_DECAY, recipe.num_steps))
    batch_stats = state.batch_stats
    for one in passes:
        batch_stats = optax.incremental_update(one.statistics, batch_stats, share)
    return TrainState(state.step + 1, params, opt_state, average, batch_stats, state.table)


def relabel(
    recipe: Recipe, table: Array, rows: Array, unlabeled: Array, logits: Array
) -> tuple[Array, Array]:
    """Moves pseudo-labels towards confident predictions. Also returns the share of rows moved.

    The `logits` are of unaugmented images, so a row that was drawn twice gets one value.
    """
    rows, unlabeled, logits = lax.all_gather((rows, unlabeled, logits), AXIS, tiled=True)
    guesses = jax.nn.softmax(logits)
    moves = unlabeled & (guesses.max(axis=-1) >= recipe.relabel_threshold)
    moved = table[rows] + recipe.relabel_rate * moves[:, None] * (guesses - table[rows])
    return table.at[rows].set(moved), moves.mean()


def compile_train_step(recipe: Recipe) -> Callable[..., tuple[TrainState, dict[str, Array]]]:
    """`train_step` on all devices. It donates the state, and takes `shard`ed rows."""
    return jax.pmap(
        functools.partial(train_step, recipe),
        AXIS,
        in_axes=(None, None, 0 if recipe.streams else None, None, 0),
        out_axes=None,
        donate_argnums=0,
    )


@functools.partial(jax.pmap, axis_name=AXIS, in_axes=(None, 0), out_axes=None)
def label_step(classifier: Classifier, pixels: Array) -> Array:
    """The class probabilities of the whole batch, from each device's uint8 `pixels`."""
    return lax.all_gather(jax.nn.softmax(classifier(augment.to_float(pixels))), AXIS, tiled=True)


def replicate(tree: Any) -> Any:
    """Puts a copy on each of this host's devices, placed as the compiled steps return it."""
    return jax.device_put(tree, NamedSharding(Mesh(jax.local_devices(), (AXIS,)), PartitionSpec()))


def shard(rows: np.ndarray) -> np.ndarray:
    """[local devices, b]: this host's share of the global batch."""
    return rows.reshape(jax.process_count(), jax.local_device_count(), -1)[jax.process_index()]


def to_host(tree: Any) -> Any:
    """Copies, since on the CPU a mere view would share memory that the next step reuses."""
    return jax.tree.map(np.array, jax.device_get(tree))
