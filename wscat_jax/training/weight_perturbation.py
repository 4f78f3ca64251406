"""Adversarial weight perturbation (Wu, Xia and Wang 2020), around the loss of any method."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array, lax

from wscat_jax import methods
from wscat_jax.attacks.threat import Scalar

LossFn = Callable[[methods.Params, methods.Context], tuple[Array, methods.Outcome]]


def perturb(
    loss_fn: LossFn, params: methods.Params, context: methods.Context, size: Scalar
) -> tuple[methods.Params, methods.Context]:
    """The parameters and the context at which to take the gradient.

    Each of the network's kernels moves up the loss by `size` times its own norm. In the new
    context, each attack gives the images that it found before that move, and so costs nothing.
    """

    def loss_and_attacks(weights: Any) -> tuple[Array, list[Array]]:
        found = []

        def maximize(*args: Any, **options: Any) -> Array:
            assert context.maximize
            found.append(context.maximize(*args, **options))
            return found[-1]

        return loss_fn(params | {"model": weights}, context._replace(maximize=maximize))[0], found

    def move(weight: Array, grad: Array) -> Array:
        if weight.ndim < 2:
            return weight
        return weight + size * optax.safe_norm(weight, 0.0) * grad / optax.safe_norm(grad, 1e-20)

    grads, found = jax.grad(loss_and_attacks, has_aux=True)(params["model"])
    if context.axis_name is not None:
        grads = lax.pmean(grads, context.axis_name)
    moved, replay = jax.tree.map(move, params["model"], grads), iter(found)
    return params | {"model": moved}, context._replace(maximize=lambda *_, **__: next(replay))
