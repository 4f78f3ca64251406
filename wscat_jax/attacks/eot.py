"""Runs APGD on a random model, alone or as the `rand` version of AutoAttack.

A point does not simply break a random model or fail to. It makes a wrong answer more or less
likely. So no image is dropped when one draw gets it wrong. Every search takes all its steps, and
each image keeps the point on which the model errs most often.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from wscat_jax.attacks import apgd, search
from wscat_jax.attacks.criteria import is_correct, margin
from wscat_jax.attacks.random_model import RandomModel
from wscat_jax.attacks.search import AttackBatch, Search, StepResult
from wscat_jax.runtime.batching import Batcher

RAND_DRAWS = 20  # Each gradient of the `rand` version averages at least this many draws.


def run(
    searches: Sequence[Search],
    batcher: Batcher,
    batch: AttackBatch,
    on_progress: Callable[[float], object] = lambda images: None,
) -> tuple[np.ndarray, np.ndarray]:
    """Runs each search on all the images, and returns the strongest point for each image.

    Args:
        searches: searches of APGD.
        batcher: runs a `RandomModel`.
        batch: at least one image.
        on_progress: is called with the work just done, in images. The calls add up to the batch.

    Returns:
        The points, and whether the model was right on each in most of the attack's own draws.
        Those draws have chosen the points, so a figure must come from others.
    """
    _, logits = batcher.map(search.is_adversarial, (batch, batch.images))
    logits[np.arange(len(logits)), batch.labels] = np.inf  # The true class is never a target.
    runs = []
    for member in searches:
        for targets in search.choose_targets(member, logits, batch.labels):
            runs.append((member, batch._replace(targets=targets.astype(np.int32))))

    best_points = batch.images.copy()
    best_errors, best_margins = batcher.map(_errors_and_margins, (batch, best_points))
    for member, targeted in runs:
        points = _best_point(member, batcher, targeted)
        errors, margins = batcher.map(_errors_and_margins, (batch, points))
        is_better = (errors > best_errors) | ((errors == best_errors) & (margins > best_margins))
        best_points[is_better] = points[is_better]
        best_errors[is_better] = errors[is_better]
        best_margins[is_better] = margins[is_better]
        on_progress(len(best_points) / len(runs))
    return best_points, best_errors < 0.5


def _best_point(member: Search, batcher: Batcher, batch: AttackBatch) -> np.ndarray:
    """Takes all the steps of a search of APGD, and returns each image's point of highest loss."""
    carry = batcher.map(search.init_fn(member.init), batch)
    all_steps = range(len(member.schedule))
    step = search.step_fn(_with_common_random_numbers(member.step))
    carry = batcher.repeat(step, batch, carry, member.schedule, all_steps)
    return carry.state.best_point


@functools.cache  # The same function each time, so that it is compiled once.
def _with_common_random_numbers(step: Callable[..., StepResult]) -> Callable[..., StepResult]:
    """Returns a `step` of APGD that measures all the losses of an image on the same draws.

    APGD halves its step size and goes back to its best point when the loss fails to rise. With new
    draws for each loss, luck would decide that, and the attack would stall.
    """

    def wrapped_step(model: RandomModel, batch: AttackBatch, *arguments: Any) -> StepResult:
        model = dataclasses.replace(model, loss_keys=model.keys_for(batch.images))
        return step(model, batch, *arguments)

    return wrapped_step


def _errors_and_margins(
    model: RandomModel, candidates: tuple[AttackBatch, Array]
) -> tuple[Array, Array]:
    """Returns the share of the draws in which each point is misclassified, and its mean margin.

    All the points of an image get the draws of that image, so that luck does not decide among them.
    """
    batch, points = candidates
    model = _with_rand_draws(model)
    logits = model.draws(points, model.keys_for(batch.images))
    is_wrong = ~is_correct(logits, batch.labels)
    margins = jax.vmap(margin, (0, None))(logits, batch.labels)
    return is_wrong.mean(axis=0), margins.mean(axis=0)


def _with_rand_draws(model: RandomModel) -> RandomModel:
    """Returns the model with its number of draws raised to `RAND_DRAWS`, if it is lower."""
    return dataclasses.replace(model, num_draws=max(model.num_draws, RAND_DRAWS))


def _rand_step(step: Callable[..., StepResult], model: RandomModel, *arguments: Any) -> StepResult:
    """Takes a `step` of APGD whose gradient averages at least `RAND_DRAWS` draws."""
    return step(_with_rand_draws(model), *arguments)


RAND_MEMBERS = tuple(
    member._replace(step=functools.partial(_rand_step, member.step))
    for member in (apgd.search(), apgd.dlr_search())
)
