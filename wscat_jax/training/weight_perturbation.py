"""Adversarial weight perturbation (Wu, Xia and Wang 2020), around the loss of any method."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array, lax

from wscat_jax import methods
from wscat_jax.attacks.threat import Scalar

MIN_GRAD_NORM = 1e-20  # Keeps a gradient of zero from being divided by zero.

LossFn = Callable[[methods.Params, methods.Context], tuple[Array, methods.Outcome]]


def perturb(
    loss_fn: LossFn, params: methods.Params, context: methods.Context, size: Scalar
) -> tuple[methods.Params, methods.Context]:
    """Returns parameters that are moved up the loss, and the context for the loss at that point.

    Each of the network's kernels moves along its gradient by `size` times its own norm. In the new
    context, each attack returns the images that it found before that move, and so costs nothing.
    """

    def loss_and_attacked_images(weights: Any) -> tuple[Array, list[Array]]:
        """Returns the loss at these weights, and the result of each attack that the loss ran."""
        results = []

        def maximize_and_record(*args: Any, **options: Any) -> Array:
            assert context.maximize
            images = context.maximize(*args, **options)
            results.append(images)
            return images

        recording_context = context._replace(maximize=maximize_and_record)
        loss, _ = loss_fn(params | {"model": weights}, recording_context)
        return loss, results

    def move(weight: Array, grad: Array) -> Array:
        if weight.ndim < 2:  # Biases and scales stay as they are.
            return weight
        distance = size * optax.safe_norm(weight, 0.0)
        return weight + distance * grad / optax.safe_norm(grad, MIN_GRAD_NORM)

    grads, attacked_images = jax.grad(loss_and_attacked_images, has_aux=True)(params["model"])
    if context.axis_name is not None:
        grads = lax.pmean(grads, context.axis_name)
    moved_weights = jax.tree.map(move, params["model"], grads)

    recorded = iter(attacked_images)

    def replay(*args: Any, **options: Any) -> Array:
        """Stands in for an attack, and returns the next of the recorded results."""
        return next(recorded)

    return params | {"model": moved_weights}, context._replace(maximize=replay)
