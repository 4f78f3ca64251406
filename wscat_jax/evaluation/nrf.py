"""The non-robust-feature attack (Kim, Lee and Ro 2021), as the WSCAT release ran it.

It is not bounded by ε, and it couples the images of a batch.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from wscat_jax import losses
from wscat_jax.attacks import threat
from wscat_jax.attacks.search import select
from wscat_jax.models import Classifier

NUM_STEPS = 200
PATIENCE = NUM_STEPS // 3
INFORMATION_WEIGHT = 0.3
MARGIN_WEIGHT = 0.1
TANH_LIMIT = 1 - 1e-4  # Pixels at 0 or 1 have no finite pre-image, so they start just inside.

_ADAM = optax.adam(0.1)


@jax.jit
def attack(key: Array, classifier: Classifier, images: Array, labels: Array) -> tuple[Array, Array]:
    """Each image's closest misclassified iterate, and its L2 distance, which is inf for none."""
    with threat.precisely():
        return _attack(key, classifier, images, labels)


def _attack(
    key: Array, classifier: Classifier, images: Array, labels: Array
) -> tuple[Array, Array]:
    mask = non_robust_channels(key, classifier, classifier.feature_map(images), labels)

    def margins(feature_map: Array) -> tuple[Array, Array]:
        logits, _ = classifier.head(feature_map)
        return jnp.maximum(-threat.margin(logits, labels), 0).sum(), logits

    def cost(latent: Array) -> tuple[Array, tuple[Array, Array]]:
        points = (jnp.tanh(latent) + 1) / 2
        squared = jnp.sum((points - images) ** 2, axis=(1, 2, 3))
        feature_map = classifier.feature_map(points)
        (margin, logits), slope = jax.value_and_grad(margins, has_aux=True)(feature_map)
        # Worth ‖M·g‖, and raised by moving the non-robust channels along g = -slope.
        push = feature_map - lax.stop_gradient(feature_map) - lax.stop_gradient(mask * slope)
        total = squared.sum() + MARGIN_WEIGHT * margin - optax.safe_norm(push, 0.0)
        return total, (points, jnp.where(threat.is_correct(logits, labels), jnp.inf, squared))

    def descend(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        step, latent, adam, closest, nearest, checked_cost = carry
        (value, (points, squared)), gradient = jax.value_and_grad(cost, has_aux=True)(latent)
        update, adam = _ADAM.update(gradient, adam)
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
    wrong_already = ~threat.is_correct(classifier(images), labels)
    return select(wrong_already, images, closest), jnp.where(wrong_already, 0, jnp.sqrt(nearest))


def non_robust_channels(
    key: Array, classifier: Classifier, feature_map: Array, labels: Array
) -> Array:
    """[B, 1, 1, C]: the channels that bear no more noise than the batch's largest variance."""
    variance = jnp.maximum(jnp.var(feature_map, axis=(1, 2), keepdims=True), 1e-12)

    def cost(raw_scale: Array, noise: Array) -> Array:
        scale = jax.nn.softplus(raw_scale)
        logits, _ = classifier.head(feature_map + scale * noise)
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
