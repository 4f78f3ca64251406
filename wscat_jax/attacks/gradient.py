"""FGSM, PGD and CW. They are pure functions: use them under `jit`, `grad` and `pmap`."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wscat_jax import losses
from wscat_jax.attacks import checks, diagnostics
from wscat_jax.attacks.criteria import Loss, margin
from wscat_jax.attacks.random_model import loss_and_logits
from wscat_jax.attacks.threat import UNIT, Bounds, Scalar, Threat, image_axes
from wscat_jax.runtime.tracing import AnyArray, LogitsFn, attack_precision, is_traced, jit_once
from wscat_jax.utils.errors import warn

NUM_STEPS = 20
PATH_LENGTH = 2.5  # By default the steps add up to this many times ε, and so can cross the ball.


def maximize_linf(
    key: Array,
    objective: Callable[[Array], Any],
    images: AnyArray,
    *,
    epsilon: Scalar,
    step_size: Scalar | None = None,
    num_steps: int = NUM_STEPS,
    init: AnyArray | None = None,
    unroll: bool | None = None,
    bounds: Bounds = UNIT,
    has_aux: bool = False,
) -> Any:
    """Ascends `objective` by signed steps, within `epsilon` of `images` and inside `bounds`.

    Args:
        key: draws the start. With one key for each image, an image's start does not depend on
            the batch that it is in.
        objective: maps images to a scalar, or to one value per image, which are summed.
        images: floats [B, ...], such as images [B, H, W, C] or vectors [B, D].
        epsilon: the L∞ radius, on the scale of the images.
        step_size: how far each pixel moves in a step. By default, 2.5 `epsilon` / `num_steps`.
        num_steps: how many steps to take, by default 20.
        init: the images to start from, which are projected first. By default, uniform in the box.
        unroll: whether to write the steps out in place of a compiled loop. By default, only on
            the CPU, where the gradient of a stock convolution is far slower inside a loop.
        bounds: the lowest and the highest value of a pixel. Each may be infinite, and may have a
            value for each channel, which is the last axis.
        has_aux: whether `objective` gives a pair, of its value and anything else.

    Returns:
        The last iterate, in the type of `images`. No gradient flows through it. With `has_aux`, a
        pair of that iterate and of what else `objective` gives for it.
    """
    threat = Threat(epsilon, bounds, "linf")
    return _maximize_checked(
        key, objective, images, threat, step_size, num_steps, init, unroll, has_aux
    )


def maximize_l2(
    key: Array,
    objective: Callable[[Array], Any],
    images: AnyArray,
    *,
    epsilon: Scalar,
    step_size: Scalar | None = None,
    num_steps: int = NUM_STEPS,
    init: AnyArray | None = None,
    unroll: bool | None = None,
    bounds: Bounds = UNIT,
    has_aux: bool = False,
) -> Any:
    """Ascends `objective` as `maximize_linf` does, but within an L2 distance of `epsilon`.

    In each step, an image moves by `step_size` along its gradient. By default the ascent starts at
    distance `epsilon`, in a random direction.
    """
    threat = Threat(epsilon, bounds, "l2")
    return _maximize_checked(
        key, objective, images, threat, step_size, num_steps, init, unroll, has_aux
    )


MAXIMIZERS = {"linf": maximize_linf, "l2": maximize_l2}


def fgsm(
    key: Array,
    logits_fn: LogitsFn,
    images: AnyArray,
    labels: AnyArray,
    *,
    epsilon: Scalar,
    bounds: Bounds = UNIT,
    norm: str = "linf",
) -> Array:
    """Returns images after one step of `epsilon` up the cross-entropy (Goodfellow et al. 2015).

    It follows the gradient's sign or, with `norm="l2"`, its direction.
    `key` is unused. It is taken so that all attacks are called alike.
    """
    loss, threat = losses.cross_entropy, Threat(epsilon, bounds, norm)
    return _attack(loss, key, logits_fn, images, labels, threat, epsilon, 1, images, None)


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
    bounds: Bounds = UNIT,
    target: int | AnyArray | None = None,
    norm: str = "linf",
) -> Array:
    """Returns images that ascend the cross-entropy from a random start (Madry et al. 2018).

    `labels` may also be probabilities [B, K].
    With a `target`, which is one class or one for each image, it descends that class's
    cross-entropy instead, and `labels` are not read. `step_size` defaults to 2.5 `epsilon` /
    `num_steps`, which is 1/255 for 20 steps at ε = 8/255. `norm` is "linf" or "l2". The other
    arguments are those of `maximize_linf`.
    """
    loss: Loss = losses.cross_entropy
    if target is not None:
        loss, labels = _likelihood, jnp.asarray(target)
        labels = labels if labels.ndim else jnp.full(len(images), labels)
    threat = Threat(epsilon, bounds, norm)
    return _attack(loss, key, logits_fn, images, labels, threat, step_size, num_steps, None, unroll)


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
    bounds: Bounds = UNIT,
    norm: str = "linf",
) -> Array:
    """Returns the images that `pgd` finds if it ascends the margin of Carlini and Wagner (2017).

    The margin is the largest wrong logit minus the true logit.
    """
    loss, threat = margin, Threat(epsilon, bounds, norm)
    return _attack(loss, key, logits_fn, images, labels, threat, step_size, num_steps, None, unroll)


def maximize(
    key: Array,
    objective: Callable[[Array], Array],
    images: AnyArray,
    threat: Threat,
    step_size: Scalar | None = None,
    num_steps: int = NUM_STEPS,
    init: AnyArray | None = None,
    unroll: bool | None = False,
) -> Array:
    """Ascends `objective` as `maximize_linf` does, for any threat and with no check of input."""
    given = lax.stop_gradient(jnp.asarray(images))
    clean = given.astype(jnp.promote_types(given.dtype, jnp.float32))  # Half loses small steps.
    threat = threat.widened_for(clean)
    size = threat.epsilon * (PATH_LENGTH / max(num_steps, 1)) if step_size is None else step_size

    def in_input_dtype(points: Array) -> Array:
        """Rounds towards the clean images where the nearest value is outside the threat."""
        if given.dtype == clean.dtype:
            return points
        nearest = lax.optimization_barrier(points.astype(given.dtype))  # XLA may skip a rounding.
        exact = nearest.astype(clean.dtype)
        is_inside = threat.project(exact, clean) == exact
        return jnp.where(is_inside, nearest, jnp.nextafter(nearest, given))

    def ascend(points: Array) -> Array:
        grad = _grad(objective, in_input_dtype(points))
        return lax.stop_gradient(threat.step(points, grad, size, clean))

    start = threat.random_start(key, clean) if init is None else jnp.asarray(init)
    chex.assert_equal_shape([clean, start])
    points = lax.stop_gradient(start if init is None else threat.project(start, clean))
    if not (jax.default_backend() == "cpu" if unroll is None else unroll):
        loop = functools.partial(lax.fori_loop, 0, num_steps, lambda _, x: ascend(x))
        return in_input_dtype(jit_once(loop, points)(points))
    step = jit_once(ascend, points)
    for _ in range(num_steps):
        points = step(points)
    return in_input_dtype(points)


def _maximize_checked(
    key: Array,
    objective: Callable[[Array], Any],
    images: AnyArray,
    threat: Threat,
    step_size: Scalar | None,
    num_steps: int,
    init: AnyArray | None,
    unroll: bool | None,
    has_aux: bool,
) -> Any:
    """Checks the input, runs `maximize`, and warns if the gradient at the result is not finite."""
    checks.check_threat(images, threat)
    value = checks.as_constant((lambda x: objective(x)[0]) if has_aux else objective, images)
    points = maximize(key, value, images, threat, step_size, num_steps, init, unroll)
    if not is_traced(points):
        is_finite = jit_once(lambda x: jnp.isfinite(_grad(value, x)).all(image_axes(x)), points)
        warn(*diagnostics.gradient_warnings(np.where(is_finite(points), 1, np.nan)))
    return (points, objective(points)[1]) if has_aux else points


def _likelihood(logits: Array, targets: Array) -> Array:
    """Returns the log-probability of each image's target class."""
    return -losses.cross_entropy(logits, targets)


def _attack(
    loss: Loss,
    key: Array,
    logits_fn: LogitsFn,
    images: AnyArray,
    labels: AnyArray,
    threat: Threat,
    step_size: Scalar | None,
    num_steps: int,
    init: AnyArray | None,
    unroll: bool | None,
) -> Array:
    """Checks the input, runs `maximize` on the model's `loss`, and warns of a misleading model."""
    checks.check_threat(images, threat)
    checks.check_logits(logits_fn, images, labels, takes_soft=loss is not margin)
    classes = jnp.asarray(labels)

    def objective(points: Array) -> Array:
        with attack_precision():
            values, _ = loss_and_logits(logits_fn, lambda logits: loss(logits, classes), points)
        return values

    points = maximize(key, objective, images, threat, step_size, num_steps, init, unroll)
    if len(points) and not is_traced(points, images):
        warn(*_probe(loss, logits_fn, images, classes, points))
    return points


def _probe(
    loss: Loss, logits_fn: LogitsFn, images: AnyArray, labels: Array, points: Array
) -> list[str]:
    """Returns the warnings about a model that an attack has led from `images` to `points`.

    The probe slices its arrays, which a mesh's explicit axes forbid. So it gets copies on the host,
    and the model gets each batch in the shape and on the devices of the `points`.
    """
    step = diagnostics.logits_and_grad_norms(loss)

    def trace() -> diagnostics.Measure:
        compiled = jit_once(lambda x: step(logits_fn, (x, labels)), points)

        def measure(batch: tuple[Any, Any]) -> Any:
            filled = np.broadcast_to(batch[0], points.shape)
            return jax.device_get(compiled(jax.device_put(filled, points.sharding)))

        return measure

    clean, classes, moved = jax.device_get((images, labels, points))
    return diagnostics.probe(trace(), clean, classes, moved=moved, retraced=trace())


def _grad(objective: Callable[[Array], Array], points: Array) -> Array:
    """Returns the gradient of the summed `objective` at the points."""
    return jax.grad(lambda x: jnp.sum(objective(x)))(points)
