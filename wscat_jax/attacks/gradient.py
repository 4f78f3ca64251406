"""Signed-gradient attacks. They are pure functions: use them under `jit`, `grad` and `pmap`."""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from wscat_jax import losses
from wscat_jax.attacks import threat
from wscat_jax.attacks.closures import jit_once
from wscat_jax.attacks.threat import AnyArray, LogitsFn, Scalar

NUM_STEPS = 20
STEP_SHARE = 1 / 8  # Of ε.


def maximize_linf(
    key: Array,
    objective: Callable[[Array], Array],
    images: AnyArray,
    *,
    epsilon: Scalar,
    step_size: Scalar,
    num_steps: int,
    init: AnyArray | None = None,
    unroll: bool | None = None,
) -> Array:
    """Ascends `objective` by signed steps, within `epsilon` of `images` and inside [0, 1].

    Args:
        key: draws the start. With one key for each image, an image's start does not depend on
            the batch that it is in.
        objective: maps images to a scalar, or to one value per image, which are summed.
        images: floats [B, H, W, C] in [0, 1].
        epsilon: the L∞ radius.
        step_size: how far each pixel moves in a step.
        num_steps: how many steps to take.
        init: the images to start from, which are projected first. By default, uniform in the box.
        unroll: whether to write the steps out in place of a compiled loop. By default, only on
            the CPU, where the gradient of a stock convolution is far slower inside a loop.

    Returns:
        The last iterate. No gradient flows through it.
    """
    threat.check_images(images)
    threat.check_epsilon(epsilon)
    clean = lax.stop_gradient(jnp.asarray(images))
    if init is None:
        init = clean + epsilon * _noise(key, clean)
    chex.assert_equal_shape([clean, init])

    def project(points: Array) -> Array:
        return lax.stop_gradient(threat.project(points, clean, epsilon).astype(clean.dtype))

    def ascend(points: Array) -> Array:
        gradient = jax.grad(lambda x: jnp.sum(objective(x)))(points)
        return project(points + step_size * threat.sign(gradient))

    points = project(jnp.asarray(init))
    if not (jax.default_backend() == "cpu" if unroll is None else unroll):
        whole = functools.partial(lax.fori_loop, 0, num_steps, lambda _, x: ascend(x))
        return jit_once(whole, points)(points)
    step = jit_once(ascend, points)
    for _ in range(num_steps):
        points = step(points)
    return points


def fgsm(
    key: Array, logits_fn: LogitsFn, images: AnyArray, labels: AnyArray, *, epsilon: Scalar
) -> Array:
    """One signed step of `epsilon` on the cross-entropy (Goodfellow et al. 2015).

    `key` is unused. It is taken so that all attacks are called alike.
    """
    objective = _objective(losses.cross_entropy, logits_fn, labels)
    return maximize_linf(
        key, objective, images, epsilon=epsilon, step_size=epsilon, num_steps=1, init=images
    )


def pgd(
    key: Array,
    logits_fn: LogitsFn,
    images: AnyArray,
    labels: AnyArray,
    *,
    epsilon: Scalar,
    step_size: Scalar | None = None,
    num_steps: int = NUM_STEPS,
    unroll: bool | None = None,
) -> Array:
    """Ascent on the cross-entropy from a uniform start (Madry et al. 2018).

    `step_size` defaults to `epsilon` / 8, which is 1/255 at ε = 8/255. `key` and `unroll` are as
    in `maximize_linf`.
    """
    objective = _objective(losses.cross_entropy, logits_fn, labels)
    size = epsilon * STEP_SHARE if step_size is None else step_size
    return maximize_linf(
        key, objective, images, epsilon=epsilon, step_size=size, num_steps=num_steps, unroll=unroll
    )


def cw(
    key: Array,
    logits_fn: LogitsFn,
    images: AnyArray,
    labels: AnyArray,
    *,
    epsilon: Scalar,
    step_size: Scalar | None = None,
    num_steps: int = NUM_STEPS,
    unroll: bool | None = None,
) -> Array:
    """`pgd` on the margin of Carlini and Wagner (2017): largest wrong logit minus true logit."""
    objective = _objective(threat.margin, logits_fn, labels)
    size = epsilon * STEP_SHARE if step_size is None else step_size
    return maximize_linf(
        key, objective, images, epsilon=epsilon, step_size=size, num_steps=num_steps, unroll=unroll
    )


def _noise(key: Array, images: Array) -> Array:
    if jax.random.key_data(key).ndim == 1:
        return jax.random.uniform(key, images.shape, images.dtype, -1, 1)
    return threat.uniform_noise(key, images)


def _objective(
    loss: Callable[[Array, Array], Array], logits_fn: LogitsFn, labels: AnyArray
) -> Callable[[Array], Array]:
    def objective(images: Array) -> Array:
        with threat.precisely():
            logits = logits_fn(images)
        threat.check_labels(labels, *logits.shape)
        return loss(logits, jnp.asarray(labels))

    return objective
