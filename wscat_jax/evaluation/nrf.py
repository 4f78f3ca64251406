"""The non-robust-feature attack (Kim, Lee and Ro 2021), as the WSCAT release ran it.

It is not bounded by ε, and it couples the images of a batch. The model must be a pytree with the
methods `feature_map` and `head`, as a `Classifier` of a ResNet is.
"""

import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from wscat_jax import losses
from wscat_jax.attacks import criteria
from wscat_jax.attacks.search import select
from wscat_jax.evaluation.cache import OnProgress
from wscat_jax.evaluation.evaluator import Evaluator, coupled_batch_size
from wscat_jax.runtime.tracing import attack_precision

NUM_STEPS = 200
PATIENCE = NUM_STEPS // 3
INFORMATION_WEIGHT = 0.3
MARGIN_WEIGHT = 0.1
TANH_LIMIT = 1 - 1e-4  # Pixels at 0 or 1 have no finite pre-image, so they start just inside.

_ADAM = optax.adam(0.1)


log = logging.getLogger(__name__)


def applies(evaluator: Evaluator) -> bool:
    images = jax.ShapeDtypeStruct((1, *evaluator.examples.images.shape[1:]), np.float32)
    try:
        jax.eval_shape(lambda model, x: model.feature_map(x), evaluator.batcher.model, images)
    except AttributeError:
        log.info("NRF is left out: it needs a feature map, which this model does not offer.")
        return False
    return True


def evaluate(evaluator: Evaluator, model: Any, size: int | None) -> tuple[np.ndarray, float]:
    """Which of the first images survive, and the mean L2 distance of those that were moved."""

    def measure(rows: slice, on_progress: OnProgress) -> np.ndarray:
        batch = evaluator.batch(rows)
        key = jax.random.fold_in(jax.random.key(evaluator.seed), rows.start)
        with attack_precision():
            return np.asarray(attack(key, model, batch.images, batch.labels)[1])

    natural = evaluator.natural[:size]
    # NRF depends on how the images fall into batches, so each size is a column of its own.
    batch_size = coupled_batch_size(evaluator.examples.images.shape[1:])
    distances = evaluator.cache.column(f"nrf on {len(natural)}", len(natural), batch_size, measure)
    moved = distances[np.isfinite(distances) & (distances > 0)]
    return np.isinf(distances) & natural, float(moved.mean()) if len(moved) else np.nan


@jax.jit
def attack(key: Array, model: Any, images: Array, labels: Array) -> tuple[Array, Array]:
    """Each image's closest misclassified iterate, and its L2 distance, which is inf for none."""
    mask = non_robust_channels(key, model, model.feature_map(images), labels)

    def margins(feature_map: Array) -> tuple[Array, Array]:
        logits, _ = model.head(feature_map)
        return jnp.maximum(-criteria.margin(logits, labels), 0).sum(), logits

    def cost(latent: Array) -> tuple[Array, tuple[Array, Array]]:
        points = (jnp.tanh(latent) + 1) / 2
        squared = jnp.sum((points - images) ** 2, axis=(1, 2, 3))
        feature_map = model.feature_map(points)
        (margin, logits), margin_grad = jax.value_and_grad(margins, has_aux=True)(feature_map)
        # Worth ‖M·g‖, and raised by moving the non-robust channels along g = -margin_grad.
        push = feature_map - lax.stop_gradient(feature_map) - lax.stop_gradient(mask * margin_grad)
        total = squared.sum() + MARGIN_WEIGHT * margin - optax.safe_norm(push, 0.0)
        return total, (points, jnp.where(criteria.is_correct(logits, labels), jnp.inf, squared))

    def descend(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        step, latent, adam, closest, nearest, checked_cost = carry
        (value, (points, squared)), grad = jax.value_and_grad(cost, has_aux=True)(latent)
        update, adam = _ADAM.update(grad, adam)
        check = step % PATIENCE == 0
        return (
            jnp.where(check & (value > checked_cost), NUM_STEPS, step + 1),
            latent + update,
            adam,
            select(squared < nearest, points, closest),
            jnp.minimum(squared, nearest),
            jnp.where(check, value, checked_cost),
        )

    latent = jnp.arctanh(jnp.clip(2 * images - 1, -TANH_LIMIT, TANH_LIMIT))
    start = (0, latent, _ADAM.init(latent), images, jnp.full(len(images), jnp.inf), jnp.inf)
    *_, closest, nearest, _ = lax.while_loop(lambda carry: carry[0] < NUM_STEPS, descend, start)
    wrong_already = ~criteria.is_correct(model(images), labels)
    return select(wrong_already, images, closest), jnp.where(wrong_already, 0, jnp.sqrt(nearest))


def non_robust_channels(key: Array, model: Any, feature_map: Array, labels: Array) -> Array:
    """[B, 1, 1, C]: the channels that bear no more noise than the batch's largest variance."""
    variance = jnp.maximum(jnp.var(feature_map, axis=(1, 2), keepdims=True), 1e-12)

    def cost(raw_scale: Array, noise: Array) -> Array:
        scale = jax.nn.softplus(raw_scale)
        logits, _ = model.head(feature_map + scale * noise)
        information = (variance / scale**2 + jnp.log(scale**2 / variance) - 1) / 2
        return losses.cross_entropy(logits, labels).mean() + INFORMATION_WEIGHT * information.mean()

    def descend(carry: tuple[Array, Any], key: Array) -> tuple[tuple[Array, Any], None]:
        raw_scale, adam = carry
        noise = jax.random.normal(key, (variance.size,)).reshape(variance.shape)
        update, adam = _ADAM.update(jax.grad(cost)(raw_scale, noise), adam)
        return (raw_scale + update, adam), None

    start = jnp.zeros_like(variance)
    keys = jax.random.split(key, NUM_STEPS)
    (raw_scale, _), _ = lax.scan(descend, (start, _ADAM.init(start)), keys)
    return jax.nn.softplus(raw_scale) ** 2 <= variance.max()
