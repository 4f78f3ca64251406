"""Auto-PGD (Croce and Hein 2020): PGD with momentum, which halves its own step size."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wscat_jax import losses
from wscat_jax.attacks.criteria import is_correct, logit_of, margin, unmasked
from wscat_jax.attacks.random_model import loss_and_logits
from wscat_jax.attacks.search import UNTARGETED, AttackBatch, Search, StepResult, select
from wscat_jax.runtime.tracing import LogitsFn

BatchLoss = Callable[[AttackBatch, Array], Array]  # From a batch and its logits to their losses.


class State(NamedTuple):
    """The state of Auto-PGD between two steps. Every field has one row for each image."""

    point: Array
    previous_point: Array
    previous_loss: Array
    best_point: Array
    best_direction: Array
    best_loss: Array
    step_size: Array
    rises: Array  # How often the loss rose since the last check.
    halved: Array  # Whether the last check halved the step size.
    checked_loss: Array  # The best loss at the last check.


def search(num_steps: int = 100, num_targets: int = 0) -> Search:
    """Returns the search of APGD-CE or, if `num_targets` is above 0, that of APGD-T.

    The two share one compiled program.
    """
    loss = margin if num_targets else losses.cross_entropy
    return Search(_init, _CROSS_ENTROPY_OR_TARGETED_STEP, _schedule(num_steps), num_targets, loss)


def dlr_search(num_steps: int = 100) -> Search:
    """Returns the search of APGD-DLR, which is untargeted. Only random models are given it."""
    return Search(_init, _DLR_STEP, _schedule(num_steps), loss=margin)


def _schedule(num_steps: int) -> np.ndarray:
    """Returns a row for the start and for each step, with its number and its `check_gaps`."""
    return np.stack([np.arange(num_steps + 1), check_gaps(num_steps)], axis=1).astype(np.int32)


def check_gaps(num_steps: int) -> np.ndarray:
    """Returns the schedule of the checks at which the step size may be halved.

    It has an entry for the start and for each step. The entry is the number of steps since the
    last check if a check is due, and 0 otherwise.
    """
    gap, shrink, shortest = (max(int(fraction * num_steps), 1) for fraction in (0.22, 0.03, 0.06))
    gaps, step = np.zeros(num_steps + 1, int), gap
    while step <= num_steps:
        gaps[step] = gap
        gap = max(gap - shrink, shortest)
        step += gap
    return gaps


def targeted_loss(logits: Array, labels: Array, targets: Array) -> Array:
    """Returns each image's targeted difference-of-logits ratio.

    With fewer than four classes the ratio is not defined, and the plain difference is returned.
    """
    difference = logit_of(logits, targets) - logit_of(logits, labels)
    if logits.shape[-1] < 4:
        return difference
    top, _ = lax.top_k(logits, 4)
    return difference / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)


def dlr_loss(logits: Array, labels: Array) -> Array:
    """Returns each image's untargeted difference-of-logits ratio.

    With fewer than three classes the ratio is not defined, and the plain margin is returned.
    """
    if logits.shape[-1] < 3:
        return margin(logits, labels)
    top, _ = lax.top_k(logits, 3)
    return margin(logits, labels) / (top[:, 0] - top[:, 2] + 1e-12)


def _cross_entropy_or_targeted(batch: AttackBatch, logits: Array) -> Array:
    """Returns the targeted loss of each image that has a target, and else its cross-entropy."""
    return jnp.where(
        batch.targets == UNTARGETED,
        losses.cross_entropy(logits, batch.labels),
        targeted_loss(logits, batch.labels, batch.targets),
    )


def _dlr(batch: AttackBatch, logits: Array) -> Array:
    """Returns the `dlr_loss` of each image."""
    return dlr_loss(logits, batch.labels)


def _init(batch: AttackBatch) -> State:
    """Returns the first state: a random point at distance ε, and a step size of 2ε."""
    threat = batch.threat
    noise = threat.ball.sample(batch.keys(), batch.images)
    noise /= threat.ball.length(noise) + 1e-12
    point = batch.project(batch.images + threat.epsilon * noise)
    lowest = jnp.full_like(batch.labels, -jnp.inf, jnp.float32)
    return State(
        point=point,
        previous_point=point,
        previous_loss=-lowest,
        best_point=point,
        best_direction=jnp.zeros_like(point),
        best_loss=lowest,
        step_size=2 * threat.epsilon,
        rises=jnp.zeros_like(batch.labels),
        halved=jnp.ones_like(batch.labels, bool),
        checked_loss=lowest,
    )


def _step(
    loss_fn: BatchLoss, logits_fn: LogitsFn, batch: AttackBatch, state: State, entry: Array
) -> StepResult:
    """Scores the current point, halves the step size if a check says so, and takes a step.

    `entry` holds the step's number and its entry of `check_gaps`.
    """

    def objective(points: Array) -> tuple[Array, tuple[Array, Array]]:
        loss, logits = loss_and_logits(
            logits_fn, lambda logits: loss_fn(batch, unmasked(logits)), points
        )
        return loss.sum(), (loss, logits)

    index, gap = entry
    grad, (loss, logits) = jax.grad(objective, has_aux=True)(state.point)
    direction = batch.threat.ball.steepest_ascent(grad)
    improved = loss > state.best_loss
    best_point = select(improved, state.point, state.best_point)
    best_direction = select(improved, direction, state.best_direction)
    best_loss = jnp.where(improved, loss, state.best_loss)
    rises = state.rises + (loss > state.previous_loss)

    check = gap > 0
    stalled = ~state.halved & (best_loss <= state.checked_loss)
    halve = check & ((rises <= 0.75 * gap) | stalled)
    step_size = select(halve, state.step_size / 2, state.step_size)
    point = select(halve, best_point, state.point)

    stepped = batch.project(point + step_size * select(halve, best_direction, direction))
    momentum = jnp.where(index == 0, 0, 0.25)
    move = (1 - momentum) * (stepped - point) + momentum * (point - state.previous_point)
    next_state = State(
        point=batch.project(point + move),
        previous_point=point,
        previous_loss=loss,
        best_point=best_point,
        best_direction=best_direction,
        best_loss=best_loss,
        step_size=step_size,
        rises=jnp.where(check, 0, rises),
        halved=jnp.where(check, halve, state.halved),
        checked_loss=jnp.where(check, best_loss, state.checked_loss),
    )
    return next_state, state.point, ~is_correct(logits, batch.labels)


# Each of these is made once, so that it is compiled once.
_CROSS_ENTROPY_OR_TARGETED_STEP = functools.partial(_step, _cross_entropy_or_targeted)
_DLR_STEP = functools.partial(_step, _dlr)
