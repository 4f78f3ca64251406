"""Runs the four attacks of AutoAttack, which share one interface, one loop and one final check."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wscat_jax.attacks.criteria import Loss, is_correct
from wscat_jax.attacks.threat import Threat, per_image
from wscat_jax.runtime.batching import Batcher, take
from wscat_jax.runtime.tracing import LogitsFn, attack_precision, is_traced

UNTARGETED = -1

# A step returns the next state, the points that it tried, and whether each is adversarial.
StepResult = tuple[Any, Array, Array]


class AttackBatch(NamedTuple):
    """The images to attack. Every field, on the host or on the devices, has a row per image."""

    images: Any  # float32 [B, H, W, C], or of any other shape after B
    labels: Any  # int32 [B]
    targets: Any  # int32 [B], or UNTARGETED
    seeds: Any  # uint32 [B, 2]. Each image has its own randomness, whatever batch it is in.
    threat: Threat  # For images, its ε is float32 [B, 1, 1, 1], and its bounds are [B, 1, 1, C].

    @property
    def ids(self) -> Any:
        """The id of each image, which in an evaluation is its row among the test images."""
        return self.seeds[:, 1]

    def keys(self) -> Array:
        """Returns a PRNG key for each image, which depends only on its seeds and its target."""
        keys = jax.random.wrap_key_data(self.seeds, impl="threefry2x32")
        return jax.vmap(jax.random.fold_in)(keys, self.targets - UNTARGETED)

    def project(self, points: Array) -> Array:
        """Returns the `points` moved to where the threat allows them, around these images."""
        return self.threat.project(points, self.images)

    def reseeded(self, number: int) -> "AttackBatch":
        """Returns the batch with the randomness of the restart of this `number`, from 0."""
        # The first of an image's two seeds changes. The second is its id.
        return self._replace(seeds=self.seeds + np.array([number, 0], np.uint32))


class Search(NamedTuple):
    """An attack that tries one point per step, written as pure functions of a batch.

    Attributes:
        init: `batch -> state`.
        step: `(logits_fn, batch, state, schedule[i]) -> StepResult`.
        schedule: one row for each step, such as its number and the size of its move.
        num_targets: how many wrong classes to aim at in turn, or 0 for one untargeted run.
        loss: stands in for the attack's loss when gradients are checked. Square has none.
    """

    init: Callable[[AttackBatch], Any]
    step: Callable[[LogitsFn, AttackBatch, Any, Array], StepResult]
    schedule: np.ndarray
    num_targets: int = 0
    loss: Loss | None = None


class Outcome(NamedTuple):
    """The end of one run of a search.

    Attributes:
        broken_rows: the rows of the images that it broke.
        adversarial: an adversarial point for each of those.
        surviving_rows: the rows of the other images that it attacked.
        state: the search's last state for each of those.
    """

    broken_rows: np.ndarray
    adversarial: np.ndarray
    surviving_rows: np.ndarray
    state: Any


class _Carry(NamedTuple):
    """The values that the loop of a search passes from one step to the next.

    Attributes:
        state: the attack's own state.
        adversarial: each image's latest adversarial point, or the clean image if there is none.
        found: whether each image has an adversarial point.
    """

    state: Any
    adversarial: Any
    found: Any


def make_batch(
    key: Array, images: Any, labels: Any, threat: Threat, ids: np.ndarray | None = None
) -> AttackBatch:
    """Returns the images, their labels and the threat as an untargeted `AttackBatch`.

    An image's randomness follows from the `key` and its id, which by default is its row.
    """
    seed = jax.random.bits(key, dtype=np.uint32)
    xp: Any = jnp if is_traced(seed, images, labels, threat.epsilon) else np
    images, size = xp.asarray(images, np.float32), len(images)
    ids = np.asarray(np.arange(size) if ids is None else ids, np.uint32)
    zero_for_each = per_image(xp.zeros(size, np.float32), images)
    return AttackBatch(
        images=images,
        labels=xp.asarray(labels, np.int32),
        targets=xp.full(size, UNTARGETED, np.int32),
        seeds=xp.stack([xp.full(size, seed, np.uint32), ids], axis=1),
        threat=jax.tree.map(
            lambda number: zero_for_each + xp.asarray(number, np.float32),
            threat.widened_for(images),
        ),
    )


def select(condition: Array, chosen: Array, other: Array) -> Array:
    """Returns the `chosen` image where the `condition` [B] holds, and the `other` elsewhere."""
    return jnp.where(per_image(condition, chosen), chosen, other)


def is_adversarial(
    logits_fn: LogitsFn, candidates: tuple[AttackBatch, Array]
) -> tuple[Array, Array]:
    """Judges whether points are adversarial. Every attack's result passes through this check.

    A point is adversarial if the threat allows it and the model misclassifies it in float32.

    Args:
        logits_fn: the model.
        candidates: a batch, and one point for each of its images.

    Returns:
        Whether each point is adversarial, and its logits.
    """
    batch, points = candidates
    with jax.default_matmul_precision("float32"):
        logits = logits_fn(points).astype(jnp.float32)
    is_allowed = batch.threat.allows(points, batch.images)
    return is_allowed & ~is_correct(logits, batch.labels), logits


def run(
    search: Search,
    batcher: Batcher,
    batch: AttackBatch,
    on_progress: Callable[[float], object] = lambda images: None,
) -> tuple[np.ndarray, np.ndarray]:
    """Attacks images on the host. As images break, the survivors are packed into fewer batches.

    Args:
        search: the attack.
        batcher: the model.
        batch: at least one image.
        on_progress: is called with the work just done, in images. The calls add up to the batch.

    Returns:
        The images, adversarial where the attack succeeded, and whether each is still correct.
    """
    wrong, logits = batcher.map(is_adversarial, (batch, batch.images))
    result, robust = batch.images.copy(), ~wrong
    all_targets = choose_targets(search, logits, batch.labels)
    per_step = len(robust) / max(1, len(all_targets) * len(search.schedule))
    for targets in all_targets:
        if not robust.any():
            on_progress(len(search.schedule) * per_step)
            continue
        targeted = batch._replace(targets=targets.astype(np.int32))
        outcome = run_once(
            search, batcher, targeted, np.flatnonzero(robust), lambda n: on_progress(n * per_step)
        )
        result[outcome.broken_rows] = outcome.adversarial
        robust[outcome.broken_rows] = False
    return result, robust


def run_traced(search: Search, logits_fn: LogitsFn, batch: AttackBatch) -> tuple[Array, Array]:
    """Returns what `run` does, inside `jit` or `pmap`.

    Shapes are fixed there, so the survivors cannot be packed and every image takes every step.
    """
    wrong, logits = is_adversarial(logits_fn, (batch, batch.images))
    schedule = jnp.asarray(search.schedule)

    def attack(best: tuple[Array, Array], targets: Array) -> tuple[tuple[Array, Array], None]:
        (result, robust), targeted = best, batch._replace(targets=shard_like(wrong, targets))
        advance = functools.partial(step_fn(search.step), logits_fn, targeted)
        start = shard_like(wrong, init_fn(search.init)(logits_fn, targeted))
        end, _ = lax.scan(lambda carry, entry: (advance(carry, entry), None), start, schedule)
        broken = robust & is_adversarial(logits_fn, (batch, end.adversarial))[0]
        return (select(broken, end.adversarial, result), robust & ~broken), None

    all_targets = choose_targets(search, logits, batch.labels)
    best, _ = lax.scan(attack, (batch.images, ~wrong), all_targets)
    return best


def shard_like(flags: Array, rows: Any) -> Any:
    """Returns the `rows` unchanged in value, but typed as sharded like the `flags` [B].

    In `shard_map` and on explicit mesh axes, a loop must end with the types that it starts with.
    """
    zeros = flags & False
    return jax.tree.map(lambda x: x + per_image(zeros, x), rows)


def choose_targets(search: Search, logits: Any, labels: Any) -> Any:
    """Returns the target class of each image in each run of the search, as [runs, B].

    The targets are the classes from the second likeliest on, which are the likeliest wrong ones if
    the image is classified correctly. An untargeted search has one run.
    """
    if not search.num_targets:
        return np.full((1, len(labels)), UNTARGETED, np.int32)
    return (-logits).argsort(axis=-1, stable=True)[:, 1 : 1 + search.num_targets].T


def run_once(
    search: Search,
    batcher: Batcher,
    batch: AttackBatch,
    rows: np.ndarray,
    on_steps: Callable[[int], object] = lambda num_steps: None,
) -> Outcome:
    """Runs the search once on some `rows` of the batch, and drops each image as it breaks.

    There must be at least one row. `on_steps` is called with the number of steps just taken.
    """
    advance = step_fn(search.step)
    broken, points = [rows[:0]], [batch.images[:0]]
    carry = batcher.map(init_fn(search.init), take(batch, rows))
    for span in _rounds(len(search.schedule)):
        if len(rows):
            carry = batcher.repeat(advance, take(batch, rows), carry, search.schedule, span)
            # A GPU's steps round more coarsely than the final check. A rejected row goes on.
            claims = np.flatnonzero(carry.found)
            if len(claims):
                candidates = take(batch, rows[claims]), carry.adversarial[claims]
                carry.found[claims] = batcher.map(is_adversarial, candidates)[0]
            broken.append(rows[carry.found])
            points.append(carry.adversarial[carry.found])
            rows, carry = take((rows, carry), ~carry.found)
        on_steps(len(span))
    return Outcome(np.concatenate(broken), np.concatenate(points), rows, carry.state)


def _rounds(num_steps: int) -> Iterator[range]:
    """Yields the ranges of steps after each of which the survivors are packed anew.

    Most images break early, so the first rounds are short.
    """
    start = 0
    while start < num_steps:
        stop = min(start + max(2, min(start, num_steps // 5)), num_steps)
        yield range(start, stop)
        start = stop


@functools.cache
def init_fn(init: Callable[[AttackBatch], Any]) -> Callable[[LogitsFn, AttackBatch], _Carry]:
    """Returns a function that makes a loop's first `_Carry` from a search's `init`.

    It is the same function each time, so that it is compiled once.
    """

    def start(logits_fn: LogitsFn, batch: AttackBatch) -> _Carry:
        return _Carry(init(batch), batch.images, jnp.zeros_like(batch.labels, bool))

    return start


@functools.cache
def step_fn(step: Callable[..., Any]) -> Callable[[LogitsFn, AttackBatch, _Carry, Array], _Carry]:
    """Returns a function that advances a `_Carry` by a search's `step`, and records successes.

    It is the same function each time, so that it is compiled once.
    """

    def advance(logits_fn: LogitsFn, batch: AttackBatch, carry: _Carry, entry: Array) -> _Carry:
        with attack_precision():
            state, points, success = step(logits_fn, batch, carry.state, entry)
        # The latest success is kept, since the first barely crosses the boundary.
        return _Carry(state, select(success, points, carry.adversarial), carry.found | success)

    return advance
