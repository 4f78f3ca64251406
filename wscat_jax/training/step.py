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
from wscat_jax.methods import robust, schedules
from wscat_jax.models.classifier import AnyNetwork
from wscat_jax.training import weight_perturbation
from wscat_jax.training.devices import AXIS, is_key
from wscat_jax.training.state import StepSettings, StepSpec, TrainState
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
    spec: StepSpec, state: TrainState, batch: methods.Batch, num_steps: ArrayLike
) -> methods.Context:
    # One device has nothing to exchange, and collectives would only hinder fusion.
    axis_name = AXIS if lax.axis_size(AXIS) > 1 else None
    network = spec.network.clone(dtype=spec.dtype, axis_name=axis_name)
    # All passes of a step drop the same units, so that the attack climbs the loss that is trained.
    key = jax.random.fold_in(batch.keys[0], 2**31)
    forward = functools.partial(forward_pass, network, state.batch_stats, key)
    progress = state.step / num_steps
    context = methods.Context(forward, state.ema_params, progress, axis_name, state.method_state)
    return context._replace(maximize=robust.maximizer(spec.loss, context))


def train_step(
    spec: StepSpec,
    state: TrainState,
    key: Array,
    images: Any,
    labels: Array,
    rows: Array,
    num_steps: Array,
) -> tuple[TrainState, dict[str, Array]]:
    """One of a run's `num_steps` steps, on this device's `rows` of the uint8 training `images`.

    The rows of `data.extra` lie past the end of the pseudo-labels and of the teacher's features.
    """
    pixels = images if spec.streams else images[rows]
    batch = make_batch(spec.step, state, key, pixels, labels[rows], rows)
    context = make_context(spec, state, batch, num_steps)

    def loss_fn(params: methods.Params, context: methods.Context) -> tuple[Array, methods.Outcome]:
        params = params | {"model": spec.network.cast(params["model"], spec.dtype)}
        outcome = spec.method.loss(spec.loss, context, params, batch)
        if state.teacher_features is not None:
            targets = jnp.take(state.teacher_features, rows, axis=0, mode="fill", fill_value=0)
            weight = spec.step.feature_distillation
            outcome = _with_distillation(outcome, params["distillation_head"], targets, weight)
        return outcome.loss, outcome

    params = state.params
    size = spec.step.weight_perturbation
    if size:
        ramp = schedules.linear_ramp(context.progress, spec.loss.epsilon_ramp)
        params, context = weight_perturbation.perturb(loss_fn, params, context, ramp * size)
    grads, outcome = jax.grad(loss_fn, has_aux=True)(params, context)
    grads, metrics = lax.pmean((grads, {"loss": outcome.loss, **outcome.metrics}), AXIS)
    state = _apply_updates(spec, state, grads, outcome.passes, num_steps)
    state = state._replace(method_state=jax.tree.map(_agreed, outcome.state))
    if state.pseudo_label_probs is not None and spec.step.relabel_rate:
        logits = context.forward(state.ema_params, to_float(pixels), state.batch_stats).logits
        unlabeled = labels[rows] < 0
        probs = state.pseudo_label_probs
        probs, metrics["relabeled"] = relabel(spec.step, probs, rows, unlabeled, logits)
        state = state._replace(pseudo_label_probs=probs)
    return state, metrics


def make_batch(
    settings: StepSettings, state: TrainState, key: Array, pixels: Array, labels: Array, rows: Array
) -> methods.Batch:
    """Augments the `pixels`, and looks up pseudo-labels for the `rows` that have no label."""
    # A key for each position in the global batch, so that the device count changes nothing.
    positions = lax.axis_index(AXIS) * len(rows) + jnp.arange(len(rows))
    step_key = jax.random.fold_in(key, state.step)
    keys = jax.vmap(lambda i: jax.random.split(jax.random.fold_in(step_key, i)))(positions)
    images = jax.vmap(functools.partial(_augment, settings))(keys[:, 0], pixels)
    batch = methods.Batch(images, labels, keys[:, 1])
    if state.pseudo_label_probs is None:
        return batch
    known = jax.nn.one_hot(labels, state.pseudo_label_probs.shape[-1])
    pseudo_labels = jnp.take(state.pseudo_label_probs, rows, axis=0, mode="clip")
    targets = jnp.where(labels[:, None] < 0, pseudo_labels, known)
    soft_labels = targets if settings.soft_labels else None
    return batch._replace(labels=targets.argmax(axis=-1), soft_labels=soft_labels)


def _augment(settings: StepSettings, key: Array, pixels: Array) -> Array:
    padding, flip = settings.crop_padding, settings.flip
    image = to_float(augment.crop_and_flip(key, pixels, padding=padding, flip=flip))
    if settings.zoom:
        image = augment.zoom(jax.random.fold_in(key, 2), image, max_change=settings.zoom)
    if settings.jitter:
        image = augment.jitter(jax.random.fold_in(key, 3), image, max_change=settings.jitter)
    return image


def _agreed(value: Array) -> Array:
    """Returns one value for all devices, in its own type. A PRNG key is the first device's."""
    if is_key(value):
        bits = lax.all_gather(jax.random.key_data(value), AXIS)[0]
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(value))
    combine = lax.pmean if jnp.issubdtype(jnp.result_type(value), jnp.inexact) else lax.pmax
    return combine(value, AXIS)


def _with_distillation(
    outcome: methods.Outcome, head: Array, targets: Array, weight: float
) -> methods.Outcome:
    """Adds the cosine distance from the features of every pass to the teacher's `targets`."""
    features = jnp.stack([forward.features for forward in outcome.passes]) @ head
    distance = optax.losses.cosine_distance(features, targets.astype(jnp.float32), epsilon=1e-10)
    metrics = outcome.metrics | {"distillation": distance.mean()}
    return outcome._replace(loss=outcome.loss + weight * distance.mean(), metrics=metrics)


def _apply_updates(
    spec: StepSpec,
    state: TrainState,
    grads: methods.Params,
    passes: tuple[methods.Pass, ...],
    num_steps: Array,
) -> TrainState:
    updates, opt_state = spec.optimizer(num_steps).update(grads, state.opt_state, state.params)
    params = optax.apply_updates(state.params, updates)
    ema_step_size = 1 - spec.schedule(num_steps).average_decay(state.step)
    ema_params = optax.incremental_update(params["model"], state.ema_params, ema_step_size)
    decay = schedules.fit_decay(STATISTICS_DECAY, num_steps)
    stats_step_size = jnp.where(state.step == 0, 1, 1 - decay)
    batch_stats = state.batch_stats
    for forward in passes:
        batch_stats = optax.incremental_update(forward.statistics, batch_stats, stats_step_size)
    slow_ema = state.slow_ema_params
    if slow_ema is not None:
        slow_decay = schedules.growing_decay(spec.step.slow_average, state.step)
        slow_ema = optax.incremental_update(params["model"], slow_ema, 1 - slow_decay)
    return state._replace(
        step=state.step + 1,
        params=params,
        opt_state=opt_state,
        ema_params=ema_params,
        batch_stats=batch_stats,
        slow_ema_params=slow_ema,
    )


def relabel(
    settings: StepSettings, probs: Array, rows: Array, unlabeled: Array, logits: Array
) -> tuple[Array, Array]:
    """Moves pseudo-labels towards confident predictions. Also returns the fraction of rows moved.

    The `logits` are of unaugmented images, so a row that was drawn twice gets one value.
    """
    rows, unlabeled, logits = lax.all_gather((rows, unlabeled, logits), AXIS, tiled=True)
    predictions = jax.nn.softmax(logits)
    moves = unlabeled & (predictions.max(axis=-1) >= settings.relabel_threshold)
    before = jnp.take(probs, rows, axis=0, mode="clip")
    moved = before + settings.relabel_rate * moves[:, None] * (predictions - before)
    return probs.at[rows].set(moved, mode="drop"), moves.mean()


@functools.lru_cache(maxsize=16)
def compile_train_step(spec: StepSpec) -> Any:
    """`train_step` on all devices. It donates the state, and takes `shard`ed rows."""
    return jax.pmap(
        functools.partial(train_step, spec),
        AXIS,
        in_axes=(None, None, 0 if spec.streams else None, None, 0, None),
        out_axes=None,
        donate_argnums=0,
    )
