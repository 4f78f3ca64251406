"""An attack that spends its gradients on the images that are about to break.

Nearly all of AutoAttack's time goes to images that are far from breaking. This attack works in
rounds. The first two are short, and take every image. The later ones are longer, and take only the
pairs of an image and a wrong class that have nearly been broken. A3 (Liu et al. 2022) discards hard
images in a similar way.

The gap of such a pair is the true logit minus that of the wrong class, so an image is broken once
one of its gaps is negative. A pair is near to breaking if only a small share of its clean gap is
left. That share depends neither on the scale of the logits nor on the other images. So an image has
the same outcome in any batch, and in any set of test images.

Each run starts at a new random point, and its step size falls along a cosine. On the models that
the rounds were chosen on, 30 such steps close a gap as far as 100 steps of APGD-T do.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wscat_jax import losses
from wscat_jax.attacks import search
from wscat_jax.attacks.criteria import is_correct, logit_of, margin, unmasked
from wscat_jax.attacks.search import UNTARGETED, AttackBatch, Search, StepResult
from wscat_jax.runtime.batching import Batcher, take
from wscat_jax.runtime.tracing import LogitsFn


class Round(NamedTuple):
    """One round of the attack.

    Attributes:
        num_steps: the number of steps in one run, each of which takes one gradient.
        num_targets: an image gets one run towards each of this many classes, which are those with
            its smallest gaps so far. With 0, it gets one run on the cross-entropy.
        max_gap_left: a pair gets its run only if at most this share of its clean gap is left. A
            run on the cross-entropy goes by the class with the smallest gap.
        initial_step_size: as a multiple of ε. A step of 2ε reaches the far side of the ball, but
            forgets the start, so that all restarts end alike.
    """

    num_steps: int
    num_targets: int
    max_gap_left: float
    initial_step_size: float = 1.0

    def search(self) -> Search:
        """Returns the search that one run of this round follows."""
        progress = np.arange(self.num_steps) / self.num_steps
        step_sizes = self.initial_step_size * (1 + np.cos(np.pi * progress)) / 2
        return Search(_random_start, _step, step_sizes.astype(np.float32), loss=margin)


ROUNDS = (
    # These two break most of the images that can be broken, and rank the classes of the others.
    Round(num_steps=4, num_targets=0, max_gap_left=1, initial_step_size=2),
    Round(num_steps=3, num_targets=9, max_gap_left=1, initial_step_size=2),
    Round(num_steps=10, num_targets=4, max_gap_left=0.45),
    Round(num_steps=20, num_targets=3, max_gap_left=0.2),
    # What is left now is mostly stuck at a local optimum, where restarts gain more than steps.
    Round(num_steps=20, num_targets=0, max_gap_left=0.08),
    *[Round(num_steps=20, num_targets=3, max_gap_left=0.08)] * 2,
    *[Round(num_steps=20, num_targets=2, max_gap_left=0.04)] * 4,
    Round(num_steps=100, num_targets=1, max_gap_left=0.03),
)
USUAL_NUM_GRADIENTS = 60  # About this many are spent on a survivor, on average.


def run(
    batcher: Batcher,
    batch: AttackBatch,
    on_progress: Callable[[float], object] = lambda images: None,
) -> tuple[np.ndarray, np.ndarray]:
    """Attacks the images in all the `ROUNDS`. The arguments and result are as for `search.run`."""
    is_wrong, logits = batcher.map(search.is_adversarial, (batch, batch.images))
    result = batch.images.copy()
    robust = ~is_wrong
    clean_gaps = _gaps(logits, batch.labels)
    smallest_gaps = clean_gaps.copy()

    for number, attack_round in enumerate(ROUNDS):
        for targets, is_near in _choose_pairs(attack_round, smallest_gaps, clean_gaps):
            rows = np.flatnonzero(robust & is_near)
            if not len(rows):
                continue
            pairs = take(batch.reseeded(number)._replace(targets=targets), rows)
            points = _run_once(attack_round, batcher, pairs)
            is_broken, logits = batcher.map(search.is_adversarial, (pairs, points))
            result[rows[is_broken]] = points[is_broken]
            robust[rows[is_broken]] = False
            smallest_gaps[rows] = np.fmin(smallest_gaps[rows], _gaps(logits, pairs.labels))
        on_progress(len(robust) / len(ROUNDS))
    return result, robust


def _gaps(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns [B, K]: each image's true logit minus each logit, and infinity at its own class."""
    true_class = labels[:, None]
    with np.errstate(invalid="ignore"):  # Infinite logits give NaN, and such a pair is never near.
        gaps = np.take_along_axis(logits, true_class, axis=1) - logits
    np.put_along_axis(gaps, true_class, np.inf, axis=1)
    return gaps


def _choose_pairs(
    attack_round: Round, smallest_gaps: np.ndarray, clean_gaps: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns, for each run of a round, the target of each image and whether it gets that run."""
    num_wrong_classes = clean_gaps.shape[1] - 1
    num_runs = np.clip(attack_round.num_targets, 1, num_wrong_classes)
    nearest_classes = smallest_gaps.argsort(axis=1, stable=True)[:, :num_runs].astype(np.int32)
    is_near = smallest_gaps <= attack_round.max_gap_left * clean_gaps
    gets_run = np.take_along_axis(is_near, nearest_classes, axis=1)
    if not attack_round.num_targets:
        nearest_classes[:] = UNTARGETED
    return list(zip(nearest_classes.T, gets_run.T, strict=True))


def _run_once(attack_round: Round, batcher: Batcher, pairs: AttackBatch) -> np.ndarray:
    """Returns an adversarial point for each pair that one run breaks, and else the run's last."""
    outcome = search.run_once(attack_round.search(), batcher, pairs, np.arange(len(pairs.labels)))
    points = np.empty_like(pairs.images)
    points[outcome.broken_rows] = outcome.adversarial
    points[outcome.surviving_rows] = outcome.state
    return points


def _random_start(batch: AttackBatch) -> Array:
    """Returns a random point within ε of each image. That point is the whole state of a run."""
    return batch.threat.random_start(batch.keys(), batch.images)


def _step(logits_fn: LogitsFn, batch: AttackBatch, point: Array, step_size: Array) -> StepResult:
    """Scores the point, and moves it by `step_size` times ε so as to close the target's gap."""

    def objective(points: Array) -> tuple[Array, Array]:
        logits = unmasked(logits_fn(points))
        loss = jnp.where(
            batch.targets == UNTARGETED,
            losses.cross_entropy(logits, batch.labels),
            logit_of(logits, batch.targets) - logit_of(logits, batch.labels),
        )
        return loss.sum(), logits

    grad, logits = jax.grad(objective, has_aux=True)(point)
    moved = batch.threat.step(point, grad, step_size * batch.threat.epsilon, batch.images)
    return moved, point, ~is_correct(logits, batch.labels)
