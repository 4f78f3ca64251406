"""The losses without an attack, which the teachers train on."""

import jax
import jax.numpy as jnp
from jax import lax

from wscat_jax import losses
from wscat_jax.data import randaugment
from wscat_jax.methods import schedules
from wscat_jax.methods.interface import Batch, Context, Outcome, Params, Settings
from wscat_jax.objectives import masked_mean


def standard_loss(settings: Settings, context: Context, params: Params, batch: Batch) -> Outcome:
    clean = context.forward(params["model"], batch.images)
    targets = batch.labels if batch.soft_labels is None else batch.soft_labels
    values = losses.cross_entropy(clean.logits, targets, label_smoothing=settings.label_smoothing)
    ce = masked_mean(values, batch.labels >= 0, context.axis_name)
    return Outcome(ce, {"ce": ce}, (clean,))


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
