"""The losses that use no attack. The teachers train on them."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from wscat_jax import losses
from wscat_jax.data import augment, randaugment
from wscat_jax.methods import schedules
from wscat_jax.methods.interface import Batch, Context, Outcome, Params, Settings
from wscat_jax.objectives import masked_mean

# The `Method.reads` of each loss.
STANDARD_READS = frozenset({"label_smoothing", "soft_labels"})
CUTMIX_READS = frozenset({"label_smoothing"})
MEAN_TEACHER_READS = STANDARD_READS | {"consistency_cost"}
FIXMATCH_READS = frozenset({"threshold"})

CUTMIX_ZOOM = 0.2
CUTMIX_JITTER = 0.3
CUTMIX_MAX_AREA = 0.7  # The largest fraction of an image that is taken from another.
CUTMIX_STATISTICS_STRIDE = 4  # One image in this many gives batch norm's running statistics.


def standard_loss(settings: Settings, context: Context, params: Params, batch: Batch) -> Outcome:
    """Returns the mean cross-entropy of the images that have a label or a pseudo-label."""
    clean = context.forward(params["model"], batch.images)
    targets = batch.labels if batch.soft_labels is None else batch.soft_labels
    values = losses.cross_entropy(clean.logits, targets, label_smoothing=settings.label_smoothing)
    ce = masked_mean(values, batch.labels >= 0, context.axis_name)
    return Outcome(ce, {"ce": ce}, (clean,))


def cutmix_loss(settings: Settings, context: Context, params: Params, batch: Batch) -> Outcome:
    """Returns the loss of CutMix (Yun et al. 2019) on zoomed and jittered images.

    Each image takes a random box from the image before it, and the two labels are weighted by their
    areas. Mixed images would skew batch norm's running statistics, so those come from a pass of the
    averaged network over every fourth image, unmixed.
    """

    def distort_and_draw_box(key: Array, image: Array) -> tuple[Array, Array]:
        zoom_key, jitter_key, box_key = jax.random.split(key, 3)
        image = augment.zoom(zoom_key, image, max_change=CUTMIX_ZOOM)
        image = augment.jitter(jitter_key, image, max_change=CUTMIX_JITTER)
        return image, augment.random_box(box_key, image.shape, max_area=CUTMIX_MAX_AREA)

    images, boxes = jax.vmap(distort_and_draw_box)(batch.keys, batch.images)
    partner_images = _roll_over_devices(images, context.axis_name)
    partner_labels = _roll_over_devices(batch.labels, context.axis_name)
    mixed = context.forward(params["model"], jnp.where(boxes, partner_images, images))

    smoothing = settings.label_smoothing
    base_ce = losses.cross_entropy(mixed.logits, batch.labels, label_smoothing=smoothing)
    partner_ce = losses.cross_entropy(mixed.logits, partner_labels, label_smoothing=smoothing)
    box_area = boxes.mean(axis=(1, 2, 3))
    ce = jnp.mean((1 - box_area) * base_ce + box_area * partner_ce)

    unmixed = context.forward(context.average, batch.images[::CUTMIX_STATISTICS_STRIDE])
    return Outcome(ce, {"ce": ce}, (mixed._replace(statistics=unmixed.statistics),))


def mean_teacher_loss(
    settings: Settings, context: Context, params: Params, batch: Batch
) -> Outcome:
    """Returns the mean teacher's loss: a cross-entropy, plus a consistency term that ramps up.

    The cross-entropy is that of the labelled images. The consistency term is the mean squared
    difference between the probabilities of the network and of its average, on the unlabelled ones.
    """
    supervised = standard_loss(settings, context, params, batch)
    (clean,) = supervised.passes
    target = lax.stop_gradient(context.forward(context.average, batch.images).logits)
    distance = jnp.mean((jax.nn.softmax(clean.logits) - jax.nn.softmax(target)) ** 2, axis=-1)
    consistency = masked_mean(distance, batch.labels < 0, context.axis_name)
    weight = settings.consistency_cost * schedules.consistency_ramp(context.progress)
    metrics = {**supervised.metrics, "consistency": consistency}
    return Outcome(supervised.loss + weight * consistency, metrics, (clean,))


def fixmatch_loss(settings: Settings, context: Context, params: Params, batch: Batch) -> Outcome:
    """Returns the loss of FixMatch (Sohn et al. 2020).

    An unlabelled image is strongly distorted, and is trained towards the network's prediction for
    the undistorted image, if that prediction's confidence reaches `settings.threshold`. Labels are
    not smoothed, since that would hold every prediction below the threshold.
    """
    is_unlabeled = batch.labels < 0
    distorted = jax.vmap(randaugment.strong_augment)(batch.keys, batch.images)
    images = jnp.where(is_unlabeled[:, None, None, None], distorted, batch.images)
    trained = context.forward(params["model"], images)

    weights, statistics = lax.stop_gradient((params["model"], trained.statistics))
    probs = jax.nn.softmax(context.forward(weights, batch.images, statistics).logits)
    confident = (probs.max(axis=-1) >= settings.threshold).astype(jnp.float32)
    targets = jnp.where(is_unlabeled, probs.argmax(axis=-1), batch.labels)

    values = losses.cross_entropy(trained.logits, targets)
    metrics = {
        "ce": masked_mean(values, ~is_unlabeled, context.axis_name),
        "consistency": masked_mean(confident * values, is_unlabeled, context.axis_name),
        "confident": masked_mean(confident, is_unlabeled, context.axis_name),
    }
    return Outcome(metrics["ce"] + metrics["consistency"], metrics, (trained,))


def _roll_over_devices(rows: Array, axis_name: str | None) -> Array:
    """Returns this device's part of `jnp.roll(batch, 1, axis=0)`, for the batch of all devices."""
    incoming = rows[-1:]
    if axis_name is not None:
        num_devices = lax.axis_size(axis_name)
        to_next_device = [(device, (device + 1) % num_devices) for device in range(num_devices)]
        incoming = lax.ppermute(incoming, axis_name, to_next_device)
    return jnp.concatenate([incoming, rows[:-1]])
