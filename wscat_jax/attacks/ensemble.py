"""AutoAttack (Croce and Hein 2020) and its four members, L∞, at the standard budgets."""

import warnings
from collections.abc import Iterable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wscat_jax.attacks import apgd, fab, search, squares, threat
from wscat_jax.attacks.batching import Batcher, take
from wscat_jax.attacks.closures import as_pytree
from wscat_jax.attacks.threat import AnyArray, LogitsFn, Scalar


def standard_searches(image_shape: tuple[int, ...]) -> dict[str, search.Search]:
    """The members of AutoAttack, in the order in which they run."""
    return {
        "apgd_ce": apgd.search(),
        "apgd_targeted": apgd.search(num_targets=9),
        "fab_targeted": fab.search(),
        "square": squares.search(image_shape),
    }


def autoattack(
    key: Array,
    logits_fn: LogitsFn,
    images: AnyArray,
    labels: AnyArray,
    *,
    epsilon: Scalar,
    batch_size: int | None = None,
) -> Array:
    """APGD-CE, APGD-T, FAB-T and Square in turn, each on the images that are still correct.

    Pass all images in one call, outside `jit`: it batches them, spreads them over the devices and
    drops each image as it breaks. Inside `jit` it works too, but then every image costs the
    whole budget.

    Args:
        key: a PRNG key.
        logits_fn: maps a batch of images to logits, each image independently of the others.
        images: floats [N, H, W, C] in [0, 1].
        labels: integers [N].
        epsilon: the L∞ radius.
        batch_size: the most images in one batch. It affects only speed and memory.

    Returns:
        Adversarial images where one was found, and the clean images elsewhere, as float32.
        NumPy images give a NumPy result.
    """
    threat.check_images(images)
    _warn_if_random(logits_fn, images[:2])
    searches = standard_searches(images.shape[1:]).values()
    return _attack(searches, key, logits_fn, images, labels, epsilon, batch_size)


def apgd_ce(
    key: Array,
    logits_fn: LogitsFn,
    images: AnyArray,
    labels: AnyArray,
    *,
    epsilon: Scalar,
    num_steps: int = 100,
    batch_size: int | None = None,
) -> Array:
    """Auto-PGD on the cross-entropy. See `autoattack` for the arguments and the result."""
    return _attack([apgd.search(num_steps)], key, logits_fn, images, labels, epsilon, batch_size)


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
) -> Array:
    """Auto-PGD towards each of the likeliest wrong classes. See `autoattack`."""
    chex.assert_scalar_positive(num_targets)
    searches = [apgd.search(num_steps, num_targets)]
    return _attack(searches, key, logits_fn, images, labels, epsilon, batch_size)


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
) -> Array:
    """FAB towards each of the likeliest wrong classes. See `autoattack`."""
    chex.assert_scalar_positive(num_targets)
    searches = [fab.search(num_steps, num_targets)]
    return _attack(searches, key, logits_fn, images, labels, epsilon, batch_size)


def square(
    key: Array,
    logits_fn: LogitsFn,
    images: AnyArray,
    labels: AnyArray,
    *,
    epsilon: Scalar,
    num_queries: int = 5000,
    batch_size: int | None = None,
) -> Array:
    """Square, which takes no gradient of `logits_fn`. See `autoattack`."""
    threat.check_images(images)
    searches = [squares.search(images.shape[1:], num_queries)]
    return _attack(searches, key, logits_fn, images, labels, epsilon, batch_size)


def _warn_if_random(logits_fn: LogitsFn, images: AnyArray) -> None:
    first, second = (logits_fn(jnp.asarray(images, jnp.float32)) for _ in range(2))
    if not threat.is_traced(first) and not np.allclose(first, second, 1e-3, 1e-5, equal_nan=True):
        warnings.warn(
            "The model is random: the same images gave other logits the second time. AutoAttack "
            "assumes a fixed model, so its result would mislead. Is the model in inference mode?",
            stacklevel=3,
        )


def _attack(
    searches: Iterable[search.Search],
    key: Array,
    logits_fn: LogitsFn,
    images: Any,
    labels: AnyArray,
    epsilon: Scalar,
    batch_size: int | None,
) -> Any:
    threat.check_images(images)
    threat.check_epsilon(epsilon)
    problem = search.pose(key, images, labels, epsilon)
    batcher = Batcher(logits_fn, images.shape[1:], batch_size)
    weights = jax.tree.leaves(as_pytree(logits_fn, (batcher.sizes[0], *images.shape[1:])))
    if threat.is_traced(*problem, *weights):
        constants = jax.lax.stop_gradient((as_pytree(logits_fn, images.shape), problem))
        return _attack_traced(searches, *constants)
    result, rows = problem.images.copy(), np.arange(len(images))
    for member in searches:
        if len(rows):
            result[rows], robust = search.run(member, batcher, take(problem, rows))
            rows = rows[robust]
    return result if isinstance(images, np.ndarray) else jnp.asarray(result)


def _attack_traced(
    searches: Iterable[search.Search], logits_fn: LogitsFn, problem: search.Problem
) -> Array:
    result, robust = problem.images, jnp.ones(len(problem.labels), bool)
    for member in searches:
        points, survived = search.run_traced(member, logits_fn, problem)
        result, robust = search.select(robust, points, result), robust & survived
    return result
