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

    @property
    def schedule(self) -> optim.Schedule:
        return self.method.schedule(self.learning_rate, self.num_steps)

    @property
    def optimizer(self) -> optax.GradientTransformation:
        return optim.sgd(self.schedule, self.weight_decay)


class TrainState(NamedTuple):
    step: Array
    params: methods.Params
    opt_state: optax.OptState
    average: Any  # Of the network's parameters.
    batch_stats: Any

    def averaged_variables(self) -> Variables:
        return {"params": self.average, "batch_stats": self.batch_stats}


def init_state(recipe: Recipe, key: Array) -> TrainState:
    """The state before the first step, on the host."""
    model_key, heads_key = jax.random.split(key)
    variables = _init_network(recipe.network, model_key)
    params = {"model": variables["params"]}
    if recipe.method.has_heads:
        params["heads"] = methods.init_heads(heads_key, len(params["model"]["fc"]["kernel"]))
    opt_state = jax.jit(recipe.optimizer.init)(params)
    state = TrainState(jnp.int32(0), params, opt_state, params["model"], variables["batch_stats"])
    return to_host(state)


@functools.partial(jax.jit, static_argnums=0)
def _init_network(network: Network, key: Array) -> Variables:
    return dict(network.init(key, jnp.zeros((1, 8, 8, len(network.mean)))))


def forward_pass(network: Network, params: Any, images: Array) -> methods.Pass:
    outputs, mutated = network.apply({"params": params}, images, train=True, mutable="batch_stats")
    logits, features = outputs
    return methods.Pass(logits, features, mutated["batch_stats"])


def train_step(
    recipe: Recipe, state: TrainState, key: Array, images: Array, labels: Array, rows: Array
) -> tuple[TrainState, dict[str, Array]]:
    """One step on this device's `rows` of the uint8 training `images`."""
    # A key for each place in the global batch, so that the device count changes nothing.
    places = lax.axis_index(AXIS) * len(rows) + jnp.arange(len(rows))
    step_key = jax.random.fold_in(key, state.step)
    keys = jax.vmap(lambda place: jax.random.split(jax.random.fold_in(step_key, place)))(places)
    crop = functools.partial(augment.crop_and_flip, padding=recipe.crop_padding, flip=recipe.flip)
    cropped = augment.to_float(jax.vmap(crop)(keys[:, 0], images[rows]))
    batch = methods.Batch(cropped, labels[rows], keys[:, 1])

    # One device has nothing to exchange, and collectives would only hinder fusion.
    axis_name = AXIS if lax.axis_size(AXIS) > 1 else None
    network = recipe.network.clone(dtype=jnp.dtype(recipe.precision), axis_name=axis_name)
    forward = functools.partial(forward_pass, network)
    context = methods.Context(forward, state.average, state.step / recipe.num_steps, axis_name)

    def loss_fn(params: methods.Params) -> tuple[Array, methods.Outcome]:
        outcome = recipe.method.loss(recipe.settings, context, params, batch)
        return outcome.loss, outcome

    grads, outcome = jax.grad(loss_fn, has_aux=True)(state.params)
    grads, metrics = lax.pmean((grads, {"loss": outcome.loss, **outcome.metrics}), AXIS)
    return _advance(recipe, state, grads, outcome.passes), metrics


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
    return TrainState(state.step + 1, params, opt_state, average, batch_stats)


def compile_train_step(recipe: Recipe) -> Callable[..., tuple[TrainState, dict[str, Array]]]:
    """`train_step` on all devices. It donates the state, and takes `shard`ed rows."""
    return jax.pmap(
        functools.partial(train_step, recipe),
        AXIS,
        in_axes=(None, None, None, None, 0),
        out_axes=None,
        donate_argnums=0,
    )


@functools.partial(jax.pmap, axis_name=AXIS, in_axes=(None, None, 0))
def label_step(classifier: Classifier, images: Array, rows: Array) -> Array:
    """The class probabilities of this device's `rows` of the uint8 `images`, unaugmented."""
    return jax.nn.softmax(classifier(augment.to_float(images[rows])))


def replicate(tree: Any) -> Any:
    """Puts a copy on every device, placed as the compiled steps return it."""
    return jax.device_put(tree, NamedSharding(Mesh(jax.devices(), (AXIS,)), PartitionSpec()))


def shard(batch: np.ndarray) -> np.ndarray:
    return batch.reshape(jax.device_count(), -1, *batch.shape[1:])


def to_host(tree: Any) -> Any:
    """Copies, since on the CPU a mere view would share memory that the next step reuses."""
    return jax.tree.map(np.array, jax.device_get(tree))
