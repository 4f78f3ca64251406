"""FAB-T (Croce and Hein 2020): follows the decision boundary to its point nearest the image."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wscat_jax.attacks.criteria import is_correct, logit_of, margin, unmasked
from wscat_jax.attacks.search import AttackBatch, Search, StepResult, select
from wscat_jax.attacks.threat import LINF, UNIT, Bounds, Norm, image_axes, per_image, sign
from wscat_jax.runtime.tracing import LogitsFn

MAX_BIAS = 0.1
OVERSHOOT = 1.05
STEP_BACK = 0.9
NEWTON_STEPS = 10
MAX_TIME = 1e30  # Infinity would give NaN at a pixel that does not move.


def search(num_steps: int = 100, num_targets: int = 9) -> Search:
    """Returns the search of FAB-T, which takes `num_steps` steps towards each target class."""
    return Search(_init, _step, np.arange(num_steps, dtype=np.int32), num_targets, margin)


def shortest_move(
    points: Array, normal: Array, change: Array, bounds: Bounds = UNIT, ball: Norm = LINF
) -> Array:
    """Returns the shortest move d with normal·d = change and points + d inside the `bounds`.

    Each pixel moves at its speed in the norm's steepest direction, until it meets a bound. After a
    time t the move has gained Σ |normalᵢ| min(t·speedᵢ, roomᵢ). That is concave and piecewise
    linear in t, so Newton's method from 0 solves it in a few passes, with no sorting. Where the
    bounds cannot give `change`, the move goes to their best corner.

    Args:
        points: [B, ...].
        normal: of the same shape.
        change: [B, 1, ..., 1].
        bounds: the lowest and the highest value of a pixel.
        ball: the norm that measures the move.
    """
    direction = ball.steepest_ascent(normal) * sign(change)
    room = jnp.where(direction > 0, bounds[1] - points, points - bounds[0])
    weight, speed = jnp.abs(normal), jnp.abs(direction)

    def refine(_: int, time: Array) -> Array:
        missing = jnp.abs(change) - _total(weight * jnp.minimum(time * speed, room))
        derivative = _total(jnp.where(room > time * speed, weight * speed, 0))
        return jnp.where(derivative > 0, jnp.minimum(time + missing / derivative, MAX_TIME), time)

    time = lax.fori_loop(0, NEWTON_STEPS, refine, jnp.zeros_like(change))
    return sign(direction) * jnp.minimum(time * speed, room)


def _total(values: Array) -> Array:
    """Returns the sum over each image, as [B, 1, ..., 1]."""
    return jnp.sum(values, axis=image_axes(values), keepdims=True)


def _init(batch: AttackBatch) -> Array:
    """Returns the first point, which is the clean image."""
    return batch.images


def _step(logits_fn: LogitsFn, batch: AttackBatch, point: Array, index: Array) -> StepResult:
    """Moves the point just across the linearised boundary between its label and its target.

    If the new point is misclassified, the next step starts a little nearer to the clean image.
    """

    def negative_gap(points: Array) -> tuple[Array, Array]:
        logits = unmasked(logits_fn(points))
        gap = logit_of(logits, batch.labels) - logit_of(logits, batch.targets)
        return -gap.sum(), per_image(gap, points)

    images, bounds, ball = batch.images, batch.threat.bounds, batch.threat.ball
    normal, gap = jax.grad(negative_gap, has_aux=True)(point)
    from_point = shortest_move(point, normal, gap, bounds, ball)
    gap_at_image = gap + _total(normal * (point - images))
    from_image = shortest_move(images, normal, gap_at_image, bounds, ball)
    near, far = (jnp.maximum(ball.length(move), 1e-8) for move in (from_point, from_image))
    bias = jnp.minimum(near / (near + far), MAX_BIAS)
    moved = (1 - bias) * (point + OVERSHOOT * from_point) + bias * (images + OVERSHOOT * from_image)
    moved = jnp.clip(moved, *bounds)

    wrong = ~is_correct(logits_fn(moved), batch.labels)
    close = jnp.ravel(ball.length(moved - images) <= batch.threat.epsilon)
    return (
        select(wrong, images + STEP_BACK * (moved - images), moved),
        moved,
        wrong & close,
    )
