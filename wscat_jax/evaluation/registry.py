"""The attacks that an evaluation can name."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from wscat_jax import losses
from wscat_jax.attacks import criteria, ensemble, gradient, search
from wscat_jax.attacks.batching import Batcher
from wscat_jax.attacks.search import AttackBatch
from wscat_jax.attacks.tracing import LogitsFn
from wscat_jax.evaluation.cache import OnProgress


class Attack(NamedTuple):
    """An attack within the threat has a `run` or `members`. NRF, which is unbounded, has neither.

    Attributes:
        run: as `search.run`, it gives the attacked images and whether each is still correct.
        members: the names of other attacks, each of which runs on the survivors of the last.
        slow: whether `num_slow_images` limits it.
        num_gradients: the most work that `run` spends on one image, counted in gradients.
    """

    run: Callable[[Batcher, AttackBatch, OnProgress], tuple[np.ndarray, np.ndarray]] | None = None
    members: tuple[str, ...] = ()
    slow: bool = False
    num_gradients: float = 0


def from_function(
    attack: Callable[[LogitsFn, AttackBatch], Array], num_steps: int = gradient.NUM_STEPS
) -> Attack:
    """The attack of a pure function that maps a batch to its adversarial images."""

    def run(batcher: Batcher, batch: AttackBatch, _: OnProgress) -> tuple[np.ndarray, np.ndarray]:
        points = batcher.map(attack, batch)
        return points, ~batcher.map(search.is_adversarial, (batch, points))[0]

    return Attack(run, num_gradients=num_steps)


def from_search(member: search.Search) -> Attack:
    """A step without a gradient is a forward pass, which is about half the work."""
    num_steps = len(member.schedule) * max(member.num_targets, 1)
    work = num_steps if member.loss else num_steps / 2
    return Attack(functools.partial(search.run, member), slow=True, num_gradients=work)


def fgsm(logits_fn: LogitsFn, batch: AttackBatch) -> Array:
    objective = gradient.loss_objective(losses.cross_entropy, logits_fn, batch.labels)
    images, threat = batch.images, batch.threat
    return gradient.maximize(batch.keys(), objective, images, threat, threat.epsilon, 1, images)


def pgd(logits_fn: LogitsFn, batch: AttackBatch) -> Array:
    objective = gradient.loss_objective(losses.cross_entropy, logits_fn, batch.labels)
    return gradient.maximize(batch.keys(), objective, batch.images, batch.threat)


def cw(logits_fn: LogitsFn, batch: AttackBatch) -> Array:
    objective = gradient.loss_objective(criteria.margin, logits_fn, batch.labels)
    return gradient.maximize(batch.keys(), objective, batch.images, batch.threat)


ATTACKS = {
    "fgsm": from_function(fgsm, num_steps=1),
    "pgd": from_function(pgd),
    "cw": from_function(cw),
    **{name: from_search(member) for name, member in ensemble.MEMBERS.items()},
    "autoattack": Attack(members=tuple(ensemble.MEMBERS), slow=True),
    "nrf": Attack(slow=True),
}
