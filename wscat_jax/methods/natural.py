"""The losses without an attack, which the teachers train on."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from wscat_jax import losses
from wscat_jax.data import augment, randaugment
from wscat_jax.methods import schedules
from wscat_jax.methods.interface import Batch, Context, Outcome, Params, Settings
from wscat_jax.objectives import masked_mean

CUTMIX_ZOOM, CUTMIX_JITTER = 0.2, 0.3
CUTMIX_MAX_AREA = 0.7


def standard_loss(settings: Settings, context: Context, params: Params, batch: Batch) -> Outcome:
    clean = context.forward(params["model"], batch.images)
    targets = batch.labels if batch.soft_labels is None else batch.soft_labels
    values = losses.cross_entropy(clean.logits, targets, label_smoothing=settings.label_smoothing)
    ce = masked_mean(values, batch.labels >= 0, context.axis_name)
    return Outcome(ce, {"ce": ce}, (clean,))


def cutmix_loss(settings: Settings, context: Context, params: Params, batch: Batch) -> Outcome:
    """CutMix (Yun et al. 2019) of zoomed and jittered images: labels are mixed as the pixels are.

    Mixed images would skew the running statistics, so those come from every fourth image as it is.
    """

    def distort(key: Array, image: Array) -> tuple[Array, Array]:
        zoom_key, jitter_key, box_key = jax.random.split(key, 3)
        image = augment.zoom(zoom_key, image, max_change=CUTMIX_ZOOM)
        image = augment.jitter(jitter_key, image, max_change=CUTMIX_JITTER)
        return image, augment.random_box(box_key, image.shape, max_area=CUTMIX_MAX_AREA)

    images, boxes = jax.vmap(distort)(batch.keys, batch.images)
    other_images, other_labels = (_roll(x, context.axis_name) for x in (images, batch.labels))
    mixed = context.forward(params["model"], jnp.where(boxes, other_images, images))
    own, other = (
        losses.cross_entropy(mixed.logits, labels, label_smoothing=settings.label_smoothing)
        for labels in (batch.labels, other_labels)
    )
    area = boxes.mean(axis=(1, 2, 3))
    ce = jnp.mean((1 - area) * own + area * other)
    statistics = context.forward(context.average, batch.images[::4]).statistics
    return Outcome(ce, {"ce": ce}, (mixed._replace(statistics=statistics),))


def mean_teacher_loss(
    settings: Settings, context: Context, params: Params, batch: Batch
) -> Outcome:
    """Cross-entropy where there are labels. Elsewhere, agreement with the averaged network."""
    ce, metrics, (clean,), _ = standard_loss(settings, context, params, batch)
    target = lax.stop_gradient(context.forward(context.average, batch.images).logits)
    distance = jnp.mean((jax.nn.softmax(clean.logits) - jax.nn.softmax(target)) ** 2, axis=-1)
    consistency = masked_mean(distance, batch.labels < 0, context.axis_name)
    weight = settings.consistency_cost * schedules.consistency_ramp(context.progress)
    return Outcome(ce + weight * consistency, {**metrics, "consistency": consistency}, (clean,))


def fixmatch_loss(settings: Settings, context: Context, params: Params, batch: Batch) -> Outcome:
    """FixMatch (Sohn et al. 2020): a confident guess is the label of the distorted image.

    Labels are not smoothed, since that would hold every guess below the threshold.
    """
    unlabeled = batch.labels < 0
    distorted = jax.vmap(randaugment.strong_augment)(batch.keys, batch.images)
    images = jnp.where(unlabeled[:, None, None, None], distorted, batch.images)
    trained = context.forward(params["model"], images)
    weights, statistics = lax.stop_gradient((params["model"], trained.statistics))
    probs = jax.nn.softmax(context.forward(weights, batch.images, statistics).logits)
    confident = (probs.max(axis=-1) >= settings.threshold).astype(jnp.float32)
    targets = jnp.where(unlabeled, probs.argmax(axis=-1), batch.labels)
    values = losses.cross_entropy(trained.logits, targets)
    metrics = {
        "ce": masked_mean(values, ~unlabeled, context.axis_name),
        "consistency": masked_mean(confident * values, unlabeled, context.axis_name),
        "confident": masked_mean(confident, unlabeled, context.axis_name),
    }
    return Outcome(metrics["ce"] + metrics["consistency"], metrics, (trained,))


def _roll(rows: Array, axis_name: str | None) -> Array:
    """`jnp.roll` by one row, over the batch of all devices."""
    last = rows[-1:]
    if axis_name is not None:
        size = lax.axis_size(axis_name)
        last = lax.ppermute(last, axis_name, [(i, (i + 1) % size) for i in range(size)])
    return jnp.concatenate([last, rows[:-1]])
