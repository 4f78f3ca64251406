"""FAB-T (Croce and Hein 2020): follows the decision boundary to its point nearest the image."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wscat_jax.attacks.criteria import is_correct, logit_of, margin
from wscat_jax.attacks.search import Problem, Search, StepResult, select
from wscat_jax.attacks.threat import LINF, Scalar, sign
from wscat_jax.attacks.tracing import LogitsFn

MAX_BIAS = 0.1
OVERSHOOT = 1.05
STEP_BACK = 0.9
NEWTON_STEPS = 10


def search(num_steps: int = 100, num_targets: int = 9) -> Search:
    return Search(_init, _step, np.arange(num_steps, dtype=np.int32), num_targets, margin)


def shortest_move(
    points: Array, normal: Array, change: Array, low: Scalar = 0.0, high: Scalar = 1.0
) -> Array:
    """The move d, shortest in L∞, with normal·d = change and points + d inside [low, high].

    A move of length t gains at most Σ |normalᵢ| min(t, roomᵢ). That is concave and piecewise
    linear in t, so Newton's method from 0 solves it in a few passes, with no sorting. Where the
    box cannot give `change`, the move goes to its best corner.

    Args:
        points: [B, H, W, C].
        normal: [B, H, W, C].
        change: [B, 1, 1, 1].
        low: the lowest value of a pixel.
        high: the highest value of a pixel.
    """
    direction = sign(normal) * sign(change)
    room = jnp.where(direction > 0, high - points, points - low)
    weight = jnp.abs(normal)

    def refine(_: int, length: Array) -> Array:
        missing = jnp.abs(change) - _total(weight * jnp.minimum(length, room))
        derivative = _total(jnp.where(room > length, weight, 0))
        longer = jnp.minimum(length + missing / derivative, high - low)
        return jnp.where(derivative > 0, longer, length)

    length = lax.fori_loop(0, NEWTON_STEPS, refine, jnp.zeros_like(change))
    return direction * jnp.minimum(length, room)


def _total(values: Array) -> Array:
    return jnp.sum(values, axis=(1, 2, 3), keepdims=True)


def _init(problem: Problem) -> Array:
    return problem.images


def _step(logits_fn: LogitsFn, problem: Problem, point: Array, index: Array) -> StepResult:
    def negative_gap(points: Array) -> tuple[Array, Array]:
        logits = logits_fn(points).astype(jnp.float32)
        gap = logit_of(logits, problem.labels) - logit_of(logits, problem.targets)
        return -gap.sum(), gap[:, None, None, None]

    images, bounds = problem.images, problem.threat.bounds
    normal, gap = jax.grad(negative_gap, has_aux=True)(point)
    from_point = shortest_move(point, normal, gap, *bounds)
    from_image = shortest_move(images, normal, gap + _total(normal * (point - images)), *bounds)
    near, far = (jnp.maximum(LINF.length(move), 1e-8) for move in (from_point, from_image))
    bias = jnp.minimum(near / (near + far), MAX_BIAS)
    moved = (1 - bias) * (point + OVERSHOOT * from_point) + bias * (images + OVERSHOOT * from_image)
    moved = jnp.clip(moved, *bounds)

    wrong = ~is_correct(logits_fn(moved), problem.labels)
    close = jnp.ravel(LINF.length(moved - images) <= problem.threat.epsilon)
    return (
        select(wrong, images + STEP_BACK * (moved - images), moved),
        moved,
        wrong & close,
    )
