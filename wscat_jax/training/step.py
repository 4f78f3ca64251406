"""The training step, as a pure function on one device, and the `pmap` that runs it on all."""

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
from wscat_jax.training.devices import AXIS, is_key, key_from_bits
from wscat_jax.training.state import StepSettings, StepSpec, TrainState
from wscat_jax.utils.pixels import to_float

STATISTICS_DECAY = 0.99  # The decay of batch norm's running statistics, for each pass.

# Numbers that are folded into an image's key, to give these uses random streams of their own.
ZOOM_STREAM = 2
JITTER_STREAM = 3
DROPOUT_STREAM = 2**31


def train_step(
    spec: StepSpec,
    state: TrainState,
    key: Array,
    images: Any,
    labels: Array,
    rows: Array,
    num_steps: Array,
) -> tuple[TrainState, dict[str, Array]]:
    """Takes one training step, and returns the new state and the metrics of the global batch.

    It runs on each device, under the axis `devices.AXIS`.

    Args:
        spec: the network, the method and their settings.
        state: the state before the step.
        key: the stage's key, which is the same for every step.
        images: all the uint8 training images or, if `spec.streams`, only those of the `rows`.
        labels: the label or hard pseudo-label of every training image, or -1 where there is none.
        rows: the row numbers of this device's part of the batch. The rows of `data.extra` lie past
            the end of those arrays of the state that have a row for each training image.
        num_steps: the length of the whole training, which the schedules depend on.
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
    if spec.step.weight_perturbation:
        ramp = schedules.linear_ramp(context.progress, spec.loss.epsilon_ramp)
        size = ramp * spec.step.weight_perturbation
        params, context = weight_perturbation.perturb(loss_fn, params, context, size)
    grads, outcome = jax.grad(loss_fn, has_aux=True)(params, context)
    grads, metrics = lax.pmean((grads, {"loss": outcome.loss, **outcome.metrics}), AXIS)

    state = _apply_updates(spec, state, grads, outcome.passes, num_steps)
    state = state._replace(method_state=jax.tree.map(_combine_over_devices, outcome.state))

    if state.pseudo_label_probs is not None and spec.step.relabel_rate:
        logits = context.forward(state.ema_params, to_float(pixels), state.batch_stats).logits
        is_unlabeled = labels[rows] < 0
        probs, fraction = relabel(spec.step, state.pseudo_label_probs, rows, is_unlabeled, logits)
        state = state._replace(pseudo_label_probs=probs)
        metrics["relabeled"] = fraction
    return state, metrics


@functools.lru_cache(maxsize=16)
def compile_train_step(spec: StepSpec) -> Any:
    """Returns `train_step` for this `spec`, pmapped over the devices. Its first call compiles it.

    The function donates the state. Its `rows`, and its `images` if they are streamed, have a
    leading axis of local devices, as `devices.shard` gives. All else is the same on every device.
    """
    images_axis = 0 if spec.streams else None
    return jax.pmap(
        functools.partial(train_step, spec),
        AXIS,
        in_axes=(None, None, images_axis, None, 0, None),
        out_axes=None,
        donate_argnums=0,
    )


def make_batch(
    settings: StepSettings, state: TrainState, key: Array, pixels: Array, labels: Array, rows: Array
) -> methods.Batch:
    """Returns this device's batch for the loss, with augmented images and any pseudo-labels.

    Args:
        settings: choose the augmentation, and whether the batch has soft labels.
        state: gives the step's number, which labels are true ones, and any pseudo-labels that are
            kept as probabilities.
        key: the stage's key.
        pixels: uint8 [b, H, W, C], the images of the `rows`.
        labels: [b], the labels of the `rows`, or -1 where there is none.
        rows: [b], row numbers in the training images.
    """
    # Each position in the global batch has its own keys, so the device count changes nothing.
    positions = lax.axis_index(AXIS) * len(rows) + jnp.arange(len(rows))
    step_key = jax.random.fold_in(key, state.step)

    def two_keys(position: Array) -> Array:
        return jax.random.split(jax.random.fold_in(step_key, position))

    key_pairs = jax.vmap(two_keys)(positions)
    augment_keys = key_pairs[:, 0]
    images = jax.vmap(functools.partial(_augment, settings))(augment_keys, pixels)
    loss_keys = key_pairs[:, 1]

    is_labeled = labels >= 0
    if state.is_labeled is not None:
        is_labeled = jnp.take(state.is_labeled, rows, mode="fill", fill_value=False)
    batch = methods.Batch(images, labels, loss_keys, is_labeled=is_labeled, rows=rows)
    if state.pseudo_label_probs is None:
        return batch

    one_hot_labels = jax.nn.one_hot(labels, state.pseudo_label_probs.shape[-1])
    pseudo_labels = jnp.take(state.pseudo_label_probs, rows, axis=0, mode="clip")
    targets = jnp.where(labels[:, None] < 0, pseudo_labels, one_hot_labels)
    soft_labels = targets if settings.soft_labels else None
    return batch._replace(labels=targets.argmax(axis=-1), soft_labels=soft_labels)


def _augment(settings: StepSettings, key: Array, pixels: Array) -> Array:
    """Returns one uint8 image as floats in [0, 1], randomly changed as the settings ask."""
    cropped = augment.crop_and_flip(key, pixels, padding=settings.crop_padding, flip=settings.flip)
    image = to_float(cropped)
    if settings.zoom:
        zoom_key = jax.random.fold_in(key, ZOOM_STREAM)
        image = augment.zoom(zoom_key, image, max_change=settings.zoom)
    if settings.jitter:
        jitter_key = jax.random.fold_in(key, JITTER_STREAM)
        image = augment.jitter(jitter_key, image, max_change=settings.jitter)
    return image


def make_context(
    spec: StepSpec, state: TrainState, batch: methods.Batch, num_steps: ArrayLike
) -> methods.Context:
    """Returns the context that the method's loss is given at this step of a run of `num_steps`."""
    # One device has nothing to exchange, and collectives would only hinder fusion.
    axis_name = AXIS if lax.axis_size(AXIS) > 1 else None
    network = spec.network.clone(dtype=spec.dtype, axis_name=axis_name)
    # All passes of a step drop the same units, so that the attack climbs the loss that is trained.
    dropout_key = jax.random.fold_in(batch.keys[0], DROPOUT_STREAM)
    context = methods.Context(
        forward=functools.partial(forward_pass, network, state.batch_stats, dropout_key),
        average=state.ema_params,
        progress=state.step / num_steps,
        axis_name=axis_name,
        state=state.method_state,
    )
    return context._replace(maximize=robust.maximizer(spec.loss, context))


def forward_pass(
    network: AnyNetwork,
    running_statistics: Any,
    key: Array,
    weights: Any,
    images: Array,
    statistics: Any = None,
) -> methods.Pass:
    """Runs the network on the `images`. `Context.forward` binds the first three arguments.

    Args:
        network: the network to run.
        running_statistics: batch norm's running statistics. Only a user's network reads them, in a
            layer that it has frozen.
        key: the source of randomness, such as dropout. Only a user's network draws from it.
        weights: the network's parameters.
        images: float32 [b, H, W, C] in [0, 1].
        statistics: with None, the pass is in training mode, on the batch's own statistics.
            Otherwise it is in inference mode, on these statistics.
    """
    train = statistics is None
    variables = {"params": weights, "batch_stats": running_statistics if train else statistics}
    (logits, features), updated = network.apply(
        variables, images, train=train, rngs=key, mutable="batch_stats"
    )
    return methods.Pass(logits, features, updated["batch_stats"])


def _combine_over_devices(value: Array) -> Array:
    """Returns one value for all devices, from each device's own array of a method's state.

    Floats are averaged, integers and booleans take the maximum, and a PRNG key is the first
    device's. The type stays the same.
    """
    if is_key(value):
        bits = lax.all_gather(jax.random.key_data(value), AXIS)[0]
        return key_from_bits(bits, like=value)
    if jnp.issubdtype(jnp.result_type(value), jnp.inexact):
        return lax.pmean(value, AXIS)
    return lax.pmax(value, AXIS)


def _with_distillation(
    outcome: methods.Outcome, head: Array, targets: Array, weight: float
) -> methods.Outcome:
    """Returns the `outcome` with a term for feature distillation added to its loss and metrics.

    The term is the mean cosine distance from the features of every pass, multiplied by the matrix
    `head`, to the teacher's features, `targets`. The loss gains `weight` times that term.
    """
    features = jnp.stack([one_pass.features for one_pass in outcome.passes]) @ head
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
    """Returns the state after the optimiser's step, with its step count and its averages updated.

    The averages are those of the weights, and batch norm's running statistics, which take in each
    of the `passes` in turn.
    """
    updates, opt_state = spec.optimizer(num_steps).update(grads, state.opt_state, state.params)
    params = optax.apply_updates(state.params, updates)

    ema_step_size = 1 - spec.schedule(num_steps).average_decay(state.step)
    ema_params = optax.incremental_update(params["model"], state.ema_params, ema_step_size)

    # The first step replaces the initial statistics outright.
    stats_decay = schedules.fit_decay(STATISTICS_DECAY, num_steps)
    stats_step_size = jnp.where(state.step == 0, 1, 1 - stats_decay)
    batch_stats = state.batch_stats
    for one_pass in passes:
        batch_stats = optax.incremental_update(one_pass.statistics, batch_stats, stats_step_size)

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
    settings: StepSettings, probs: Array, rows: Array, is_unlabeled: Array, logits: Array
) -> tuple[Array, Array]:
    """Moves the batch's pseudo-labels towards the student's predictions, where those are confident.

    Args:
        settings: give the confidence that is needed, and how far a pseudo-label moves.
        probs: [N, K], the pseudo-labels of all the training images.
        rows: [b], the row numbers of this device's part of the batch.
        is_unlabeled: [b], whether each of those rows lacks a true label.
        logits: [b, K], for the unaugmented images, so that a row drawn twice gets one value.

    Returns:
        The new `probs`, and the fraction of the global batch whose pseudo-label moved.
    """
    rows, is_unlabeled, logits = lax.all_gather((rows, is_unlabeled, logits), AXIS, tiled=True)
    predictions = jax.nn.softmax(logits)
    is_moved = is_unlabeled & (predictions.max(axis=-1) >= settings.relabel_threshold)
    before = jnp.take(probs, rows, axis=0, mode="clip")
    after = before + settings.relabel_rate * is_moved[:, None] * (predictions - before)
    return probs.at[rows].set(after, mode="drop"), is_moved.mean()
