"""The non-robust-feature attack (Kim, Lee and Ro 2021), as the WSCAT release ran it.

It is not bounded by ε, and it couples the images of a batch. The model must be a pytree with the
methods `feature_map` and `head`, as a `Classifier` of a ResNet is.
"""

import logging
from typing import Any, NamedTuple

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
PATIENCE = NUM_STEPS // 3  # The descent stops if its cost has risen over this many steps.
INFORMATION_WEIGHT = 0.3
MARGIN_WEIGHT = 0.1
TANH_LIMIT = 1 - 1e-4  # Pixels at 0 or 1 have no finite pre-image, so they start just inside.

_ADAM = optax.adam(0.1)


log = logging.getLogger(__name__)


class _Descent(NamedTuple):
    """The state of the attack's descent.

    Attributes:
        step: the number of steps taken. It is set to `NUM_STEPS` to stop early.
        latent: the variable that is optimised. The images are (tanh(latent) + 1) / 2.
        adam_state: the optimiser's state.
        best_points: each image's nearest misclassified iterate so far, or the clean image.
        best_squared_distances: their squared L2 distances, which are infinite until one is found.
        checked_cost: the cost at the last check for progress.
    """

    step: Any
    latent: Array
    adam_state: Any
    best_points: Array
    best_squared_distances: Array
    checked_cost: Any


def applies(evaluator: Evaluator) -> bool:
    """Returns whether the model has the feature map that NRF needs, and logs a note if not."""
    images = jax.ShapeDtypeStruct((1, *evaluator.examples.images.shape[1:]), np.float32)
    try:
        jax.eval_shape(lambda model, x: model.feature_map(x), evaluator.batcher.model, images)
    except AttributeError:
        log.info("NRF is left out: it needs a feature map, which this model does not offer.")
        return False
    return True


def evaluate(evaluator: Evaluator, model: Any, size: int | None) -> tuple[np.ndarray, float]:
    """Runs NRF on the first `size` images, or on all with None.

    Returns:
        Whether each image survives, and the mean L2 distance by which the broken images were moved.
        The distance is NaN if none was moved.
    """

    def measure(rows: slice, on_progress: OnProgress) -> np.ndarray:
        batch = evaluator.batch(rows)
        key = jax.random.fold_in(jax.random.key(evaluator.seed), rows.start)
        with attack_precision():
            _, distances = attack(key, model, batch.images, batch.labels)
        return np.asarray(distances)

    natural = evaluator.natural[:size]
    # NRF depends on how the images fall into batches, so each size is a column of its own.
    batch_size = coupled_batch_size(evaluator.examples.images.shape[1:])
    distances = evaluator.cache.column(f"nrf on {len(natural)}", len(natural), batch_size, measure)
    moved = distances[np.isfinite(distances) & (distances > 0)]
    mean_distance = float(moved.mean()) if len(moved) else np.nan
    return np.isinf(distances) & natural, mean_distance


@jax.jit
def attack(key: Array, model: Any, images: Array, labels: Array) -> tuple[Array, Array]:
    """Attacks a batch, and returns each image's nearest misclassified point and its L2 distance.

    Where none is found, the clean image is returned with an infinite distance. An image that is
    misclassified already has the distance 0.
    """
    mask = non_robust_channels(key, model, model.feature_map(images), labels)

    def margins(feature_map: Array) -> tuple[Array, Array]:
        """Returns the summed lead of the true classes, where they lead, and the logits."""
        logits, _ = model.head(feature_map)
        return jnp.maximum(-criteria.margin(logits, labels), 0).sum(), logits

    def cost(latent: Array) -> tuple[Array, tuple[Array, Array]]:
        """Returns the cost, with the points and the squared distances of the misclassified ones."""
        points = (jnp.tanh(latent) + 1) / 2
        squared = jnp.sum((points - images) ** 2, axis=(1, 2, 3))
        feature_map = model.feature_map(points)
        (margin, logits), margin_grad = jax.value_and_grad(margins, has_aux=True)(feature_map)
        # The norm of `push` is ‖mask·g‖, where g = -margin_grad. Its gradient moves the non-robust
        # channels along g.
        push = feature_map - lax.stop_gradient(feature_map) - lax.stop_gradient(mask * margin_grad)
        total = squared.sum() + MARGIN_WEIGHT * margin - optax.safe_norm(push, 0.0)
        return total, (points, jnp.where(criteria.is_correct(logits, labels), jnp.inf, squared))

    def descend(state: _Descent) -> _Descent:
        (value, (points, squared)), grad = jax.value_and_grad(cost, has_aux=True)(state.latent)
        update, adam_state = _ADAM.update(grad, state.adam_state)
        is_check = state.step % PATIENCE == 0
        return _Descent(
            step=jnp.where(is_check & (value > state.checked_cost), NUM_STEPS, state.step + 1),
            latent=state.latent + update,
            adam_state=adam_state,
            best_points=select(squared < state.best_squared_distances, points, state.best_points),
            best_squared_distances=jnp.minimum(squared, state.best_squared_distances),
            checked_cost=jnp.where(is_check, value, state.checked_cost),
        )

    latent = jnp.arctanh(jnp.clip(2 * images - 1, -TANH_LIMIT, TANH_LIMIT))
    start = _Descent(
        step=0,
        latent=latent,
        adam_state=_ADAM.init(latent),
        best_points=images,
        best_squared_distances=jnp.full(len(images), jnp.inf),
        checked_cost=jnp.inf,
    )
    end = lax.while_loop(lambda state: state.step < NUM_STEPS, descend, start)
    wrong_already = ~criteria.is_correct(model(images), labels)
    points = select(wrong_already, images, end.best_points)
    return points, jnp.where(wrong_already, 0, jnp.sqrt(end.best_squared_distances))


def non_robust_channels(key: Array, model: Any, feature_map: Array, labels: Array) -> Array:
    """Returns a mask [B, 1, 1, C] of the channels of the feature map that are not robust.

    It learns how much noise each channel can bear while the head still classifies correctly. A
    channel is not robust if the variance of that noise is no more than the largest variance that
    any channel has in the batch.
    """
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
