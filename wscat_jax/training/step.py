"""The pure steps that train and label, and the one place that calls `pmap`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from wscat_jax import methods
from wscat_jax.data import augment
from wscat_jax.methods import schedules
from wscat_jax.models.classifier import AnyNetwork, Classifier, probabilities
from wscat_jax.settings import StepSettings
from wscat_jax.training.devices import AXIS
from wscat_jax.training.state import Recipe, TrainState
from wscat_jax.utils.pixels import to_float

STATISTICS_DECAY = 0.99


def forward_pass(
    network: AnyNetwork,
    running: Any,
    key: Array,
    weights: Any,
    images: Array,
    statistics: Any = None,
) -> methods.Pass:
    """In training mode, on the batch's own statistics. Given others, in inference mode on those.

    Only a user's network reads the `running` statistics, in a frozen layer, or draws from `key`.
    """
    train = statistics is None
    variables = {"params": weights, "batch_stats": running if train else statistics}
    outputs, used = network.apply(variables, images, train=train, rngs=key, mutable="batch_stats")
    logits, features = outputs
    return methods.Pass(logits, features, used["batch_stats"])


def make_context(
    recipe: Recipe, state: TrainState, batch: methods.Batch, num_steps: ArrayLike
) -> methods.Context:
    # One device has nothing to exchange, and collectives would only hinder fusion.
    axis_name = AXIS if lax.axis_size(AXIS) > 1 else None
    network = recipe.network.clone(dtype=recipe.dtype, axis_name=axis_name)
    # All passes of a step drop the same units, so that the attack climbs the loss that is trained.
    key = jax.random.fold_in(batch.keys[0], 2**31)
    forward = functools.partial(forward_pass, network, state.batch_stats, key)
    return methods.Context(forward, state.average, state.step / num_steps, axis_name)


def train_step(
    recipe: Recipe,
    state: TrainState,
    key: Array,
    images: Any,
    labels: Array,
    rows: Array,
    num_steps: Array,
) -> tuple[TrainState, dict[str, Array]]:
    """One of a run's `num_steps` steps, on this device's `rows` of the uint8 training `images`."""
    pixels = images if recipe.streams else images[rows]
    batch = make_batch(recipe.step, state, key, pixels, labels[rows], rows)
    context = make_context(recipe, state, batch, num_steps)

    def loss_fn(params: methods.Params) -> tuple[Array, methods.Outcome]:
        if not recipe.loss.weight_perturbation:  # A small move would be lost in rounded weights.
            params = params | {"model": recipe.network.cast(params["model"], recipe.dtype)}
        outcome = recipe.method.loss(recipe.loss, context, params, batch)
        return outcome.loss, outcome

    grads, outcome = jax.grad(loss_fn, has_aux=True)(state.params)
    grads, metrics = lax.pmean((grads, {"loss": outcome.loss, **outcome.metrics}), AXIS)
    state = _advance(recipe, state, grads, outcome.passes, num_steps)
    if state.table is not None and recipe.step.relabel_rate:
        logits = context.forward(state.average, to_float(pixels), state.batch_stats).logits
        unlabeled = labels[rows] < 0
        table, metrics["relabeled"] = relabel(recipe.step, state.table, rows, unlabeled, logits)
        state = state._replace(table=table)
    return state, metrics


def make_batch(
    settings: StepSettings, state: TrainState, key: Array, pixels: Array, labels: Array, rows: Array
) -> methods.Batch:
    """Augments the `pixels`, and looks up pseudo-labels for the `rows` that have no label."""
    # A key for each place in the global batch, so that the device count changes nothing.
    places = lax.axis_index(AXIS) * len(rows) + jnp.arange(len(rows))
    step_key = jax.random.fold_in(key, state.step)
    keys = jax.vmap(lambda place: jax.random.split(jax.random.fold_in(step_key, place)))(places)
    images = jax.vmap(functools.partial(_augment, settings))(keys[:, 0], pixels)
    batch = methods.Batch(images, labels, keys[:, 1])
    if state.table is None:
        return batch
    known = jax.nn.one_hot(labels, state.table.shape[-1])
    targets = jnp.where(labels[:, None] < 0, state.table[rows], known)
    soft_labels = targets if settings.soft_labels else None
    return batch._replace(labels=targets.argmax(axis=-1), soft_labels=soft_labels)


def _augment(settings: StepSettings, key: Array, pixels: Array) -> Array:
    padding, flip = settings.crop_padding, settings.flip
    image = to_float(augment.crop_and_flip(key, pixels, padding=padding, flip=flip))
    if settings.zoom:
        image = augment.zoom(jax.random.fold_in(key, 2), image, most=settings.zoom)
    if settings.jitter:
        image = augment.jitter(jax.random.fold_in(key, 3), image, most=settings.jitter)
    return image


def _advance(
    recipe: Recipe,
    state: TrainState,
    grads: methods.Params,
    passes: tuple[methods.Pass, ...],
    num_steps: Array,
) -> TrainState:
    updates, opt_state = recipe.optimizer(num_steps).update(grads, state.opt_state, state.params)
    params = optax.apply_updates(state.params, updates)
    average_share = 1 - recipe.schedule(num_steps).average_decay(state.step)
    average = optax.incremental_update(params["model"], state.average, average_share)
    decay = schedules.fit_decay(STATISTICS_DECAY, num_steps)
    share = jnp.where(state.step == 0, 1, 1 - decay)
    batch_stats = state.batch_stats
    for one in passes:
        batch_stats = optax.incremental_update(one.statistics, batch_stats, share)
    slow = state.slow_average
    if slow is not None:
        slow_decay = schedules.growing_decay(recipe.step.slow_average, state.step)
        slow = optax.incremental_update(params["model"], slow, 1 - slow_decay)
    return TrainState(state.step + 1, params, opt_state, average, batch_stats, state.table, slow)


def relabel(
    settings: StepSettings, table: Array, rows: Array, unlabeled: Array, logits: Array
) -> tuple[Array, Array]:
    """Moves pseudo-labels towards confident predictions. Also returns the share of rows moved.

    The `logits` are of unaugmented images, so a row that was drawn twice gets one value.
    """
    rows, unlabeled, logits = lax.all_gather((rows, unlabeled, logits), AXIS, tiled=True)
    guesses = jax.nn.softmax(logits)
    moves = unlabeled & (guesses.max(axis=-1) >= settings.relabel_threshold)
    moved = table[rows] + settings.relabel_rate * moves[:, None] * (guesses - table[rows])
    return table.at[rows].set(moved), moves.mean()


@functools.lru_cache(maxsize=16)
def compile_train_step(recipe: Recipe) -> Any:
    """`train_step` on all devices. It donates the state, and takes `shard`ed rows."""
    return jax.pmap(
        functools.partial(train_step, recipe),
        AXIS,
        in_axes=(None, None, 0 if recipe.streams else None, None, 0, None),
        out_axes=None,
        donate_argnums=0,
    )


@functools.partial(jax.pmap, axis_name=AXIS, in_axes=(None, 0), out_axes=None)
def label_step(classifier: Classifier, pixels: Array) -> Array:
    """The class probabilities of the whole batch, from each device's uint8 `pixels`."""
    return lax.all_gather(probabilities(classifier, pixels), AXIS, tiled=True)
