"""AutoAttack (Croce and Hein 2020) and its four members, at the standard budgets."""

import functools
from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wscat_jax.attacks import apgd, checks, diagnostics, fab, search, squares
from wscat_jax.attacks.threat import UNIT, Bounds, Scalar, Threat
from wscat_jax.runtime.batching import Batcher, take
from wscat_jax.runtime.tracing import AnyArray, LogitsFn, as_pytree, is_traced
from wscat_jax.utils.errors import warn

MEMBERS = {  # In the order in which they run.
    "apgd_ce": apgd.search(),
    "apgd_targeted": apgd.search(num_targets=9),
    "fab_targeted": fab.search(),
    "square": squares.search(),
}


def autoattack(
    key: Array,
    logits_fn: LogitsFn,
    images: AnyArray,
    labels: AnyArray,
    *,
    epsilon: Scalar,
    batch_size: int | None = None,
    bounds: Bounds = UNIT,
    norm: str = "linf",
) -> Array:
    """Runs APGD-CE, APGD-T, FAB-T and Square in turn, each on the images that are still correct.

    Pass all images in one call, outside `jit`: it batches them, spreads them over the devices and
    drops each image as it breaks. Inside `jit` it works too, but then every image costs the
    whole budget.

    Args:
        key: a PRNG key.
        logits_fn: maps a batch of images to logits, each image independently of the others.
        images: floats [N, H, W, C]. Only Square needs that shape, and the other three take any.
        labels: integers [N].
        epsilon: the radius, on the scale of the images.
        batch_size: the most images in one batch. It affects only speed and memory.
        bounds: the lowest and the highest value of a pixel.
        norm: the norm of the radius, "linf" or "l2".

    Returns:
        Adversarial images where one was found, and the clean images elsewhere, as float32.
        NumPy images give a NumPy result.
    """
    searches = list(MEMBERS.values())
    threat = Threat(epsilon, bounds, norm)
    return _attack(searches, key, logits_fn, images, labels, threat, batch_size)


def apgd_ce(
    key: Array,
    logits_fn: LogitsFn,
    images: AnyArray,
    labels: AnyArray,
    *,
    epsilon: Scalar,
    num_steps: int = 100,
    batch_size: int | None = None,
    bounds: Bounds = UNIT,
    norm: str = "linf",
) -> Array:
    """Runs Auto-PGD on the cross-entropy. See `autoattack` for the arguments and the result."""
    searches = [apgd.search(num_steps)]
    threat = Threat(epsilon, bounds, norm)
    return _attack(searches, key, logits_fn, images, labels, threat, batch_size)


def apgd_targeted(
    key: Array,
    logits_fn: LogitsFn,
    images: AnyArray,
    labels: AnyArray,
    *,
    epsilon: Scalar,
    num_steps: int = 100,
    num_targets: int = 9,
    batch_size: int | None = None,
    bounds: Bounds = UNIT,
    norm: str = "linf",
) -> Array:
    """Runs Auto-PGD towards each of the `num_targets` likeliest wrong classes.

    See `autoattack` for the other arguments and the result.
    """
    chex.assert_scalar_positive(num_targets)
    searches = [apgd.search(num_steps, num_targets)]
    threat = Threat(epsilon, bounds, norm)
    return _attack(searches, key, logits_fn, images, labels, threat, batch_size)


def fab_targeted(
    key: Array,
    logits_fn: LogitsFn,
    images: AnyArray,
    labels: AnyArray,
    *,
    epsilon: Scalar,
    num_steps: int = 100,
    num_targets: int = 9,
    batch_size: int | None = None,
    bounds: Bounds = UNIT,
    norm: str = "linf",
) -> Array:
    """Runs FAB towards each of the `num_targets` likeliest wrong classes.

    See `autoattack` for the other arguments and the result.
    """
    chex.assert_scalar_positive(num_targets)
    searches = [fab.search(num_steps, num_targets)]
    threat = Threat(epsilon, bounds, norm)
    return _attack(searches, key, logits_fn, images, labels, threat, batch_size)


def square(
    key: Array,
    logits_fn: LogitsFn,
    images: AnyArray,
    labels: AnyArray,
    *,
    epsilon: Scalar,
    num_queries: int = 5000,
    batch_size: int | None = None,
    bounds: Bounds = UNIT,
    norm: str = "linf",
) -> Array:
    """Runs Square, a random search of `num_queries` tries that needs no gradient.

    See `autoattack` for the other arguments and the result.
    """
    searches = [squares.search(num_queries)]
    threat = Threat(epsilon, bounds, norm)
    return _attack(searches, key, logits_fn, images, labels, threat, batch_size)


def _attack(
    searches: Sequence[search.Search],
    key: Array,
    logits_fn: LogitsFn,
    images: Any,
    labels: AnyArray,
    threat: Threat,
    batch_size: int | None,
) -> Any:
    """Checks the input, runs the searches in turn, and returns the attacked images."""
    checks.check_threat(images, threat)
    if any(member.loss is None for member in searches):  # Only Square depends on the layout.
        checks.check_suits_square(images)
        warn(*diagnostics.layout_warnings(images.shape))
    batch = search.make_batch(key, images, labels, threat)
    checks.check_logits(logits_fn, batch.images, labels)
    warn(*diagnostics.randomness_warnings(logits_fn, batch.images))
    if is_traced(*jax.tree.leaves((batch, as_pytree(logits_fn, batch.images)))):
        return _attack_traced(searches, logits_fn, batch)
    with jax.set_mesh(None):  # The batches lie on a mesh of their own.
        batcher = Batcher(logits_fn, images.shape[1:], batch_size)
        result = _attack_on_host(searches, batcher, batch)
    return result if isinstance(images, np.ndarray) else jnp.asarray(result)


def _attack_on_host(
    searches: Sequence[search.Search], batcher: Batcher, batch: search.AttackBatch
) -> np.ndarray:
    """Returns the attacked images, outside `jit`. A search gets only the images still correct."""
    result = batch.images.copy()
    rows = np.arange(len(batch.labels))
    if len(rows):
        warn(*_model_warnings(searches, batcher, batch))
    for member in searches:
        if len(rows):
            result[rows], robust = search.run(member, batcher, take(batch, rows))
            rows = rows[robust]
    return result


def _model_warnings(
    searches: Sequence[search.Search], batcher: Batcher, batch: search.AttackBatch
) -> list[str]:
    """Returns a warning for each behaviour of the model that would mislead these searches.

    Gradients are checked for the loss of the last search that follows any.
    """
    losses = [member.loss for member in searches if member.loss]
    last_loss = losses[-1] if losses else None
    measure = functools.partial(batcher.map, diagnostics.logits_and_grad_norms(last_loss))
    moved = batcher.map(_random_step, batch)
    return diagnostics.probe(measure, batch.images, batch.labels, moved=moved)


def _attack_traced(
    searches: Sequence[search.Search], logits_fn: LogitsFn, batch: search.AttackBatch
) -> Array:
    """Returns the attacked images, inside `jit`. Each image keeps its first adversarial point."""
    wrong, _ = search.is_adversarial(logits_fn, (batch, batch.images))
    batch = search.shard_like(wrong, batch)
    logits_fn, batch = jax.lax.stop_gradient((as_pytree(logits_fn, batch.images), batch))
    result = batch.images
    robust = wrong | True  # All true, and sharded like the batch.
    for member in searches:
        points, survived = search.run_traced(member, logits_fn, batch)
        result = search.select(robust, points, result)
        robust = robust & survived
    return result


def _random_step(logits_fn: LogitsFn, batch: search.AttackBatch) -> Array:
    """Returns a random point at distance ε from each image, clipped to the bounds."""
    images, threat = batch.images, batch.threat
    return threat.step(images, threat.ball.sample(batch.keys(), images), threat.epsilon, images)
