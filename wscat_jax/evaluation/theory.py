"""The paper's theory as measurements. Suprema and worst cases are estimated, never certified."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from wscat_jax import losses
from wscat_jax.attacks import gradient
from wscat_jax.attacks.threat import Threat
from wscat_jax.data.dataset import Examples
from wscat_jax.evaluation.evaluator import coupled_batch_size
from wscat_jax.runtime.tracing import attack_precision
from wscat_jax.utils import progress
from wscat_jax.utils.pixels import to_float

FAILURE_PROBABILITY = 0.05


class Probe(NamedTuple):
    """Per image, at the point that an ascent reached."""

    natural_loss: Any
    objective: Any
    log_sum_exp_gap: Any


def hardest_negative_loss(
    z_clean: Array, z_adv: Array, labels: Array, temperature: float | Array
) -> Array:
    """Theorem 1's stand-in for Eq. (7): the mean over positives of maxₙ s(z', zₙ) - s(z', zₚ)."""
    similarity = optax.losses.cosine_similarity(z_adv[:, None], z_clean[None], epsilon=1e-10)
    positives = labels[:, None] == labels[None, :]
    return (similarity.max(axis=1) - similarity.mean(axis=1, where=positives)) / temperature


def estimate(
    model: Any,
    *,
    labeled: Examples,
    train: Examples,
    test: Examples,
    threat: Threat,
    beta: float,
    temperature: float,
    seed: int,
) -> dict[str, Any]:
    """Δ, the gap of Theorem 1, and both sides of the two bounds of Theorem 2.

    The right sides use only training images and the left sides only test images, but each supremum
    is the largest value seen in either. The embedding z is the network's pooled features.

    Args:
        model: a pytree with the method `logits_and_features`.
        labeled: labelled training images, for the bound on the natural loss.
        train: training images, for the bound on Δ. Their labels are not read.
        test: test images.
        threat: what the attacks may do.
        beta: the weight of the contrastive term. The second bound needs it above 0.
        temperature: divides the cosine similarity.
        seed: fixes the attacks' starts.
    """
    key = jax.random.key(seed)
    counts = (len(examples.labels) for examples in (labeled, train, test))
    size = min(coupled_batch_size(test.images.shape[1:]), *counts)

    def probe(examples: Examples, kl_weight: float, shift_weight: float) -> Probe:
        """Over whole batches only, because the contrastive loss depends on the batch's size."""
        numbers = threat, temperature, kl_weight, shift_weight
        starts = range(0, len(examples.labels) - size + 1, size)
        batches = (examples.take(slice(start, start + size)) for start in starts)
        results = [
            _probe(jax.random.fold_in(key, n), model, to_float(images), labels, *numbers)
            for n, (images, labels) in enumerate(batches)
        ]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *results)

    def slack(supremum: float, count: int) -> float:
        return supremum * math.sqrt(math.log(1 / FAILURE_PROBABILITY) / (2 * count))

    # Δ is an absolute value, so its worst case is sought in both directions. x itself gives 0.
    jobs = [(test, 0.0, 1.0), (test, 0.0, -1.0), (labeled, 1.0, beta), (train, 1.0, beta)]
    probes = []
    with progress.bar("theory", len(jobs)) as bar, attack_precision():
        for job in jobs:
            probes.append(probe(*job))
            bar.update()
    upward, downward, on_labeled, on_train = probes
    delta = np.maximum(np.maximum(upward.objective, downward.objective), 0)
    train_loss, test_loss = on_labeled.natural_loss, upward.natural_loss
    worst_loss = np.maximum(on_train.objective, 0)
    largest_loss = float(max(train_loss.max(), test_loss.max()))
    return {
        "failure_probability": FAILURE_PROBABILITY,
        "num_images": {"labeled": len(train_loss), "train": len(worst_loss), "test": len(delta)},
        "delta_mean": float(delta.mean()),
        "delta_max": float(delta.max()),
        "theorem_1_gap": float(upward.log_sum_exp_gap.mean()),
        "theorem_1_limit": math.log(size),
        "rho": float(test_loss.mean()),
        "rho_bound": float(train_loss.mean()) + slack(largest_loss, len(train_loss)),
        "gamma": float(delta.mean()),
        "gamma_bound": (
            float(worst_loss.mean()) / beta + slack(float(delta.max()), len(worst_loss))
            if beta
            else None
        ),
    }


@jax.jit
def _probe(
    key: Array,
    model: Any,
    images: Array,
    labels: Array,
    threat: Threat,
    temperature: float,
    kl_weight: float,
    shift_weight: float,
) -> Probe:
    logits, z = model.logits_and_features(images)
    classes = logits.argmax(axis=-1)

    def objective(points: Array) -> tuple[Array, Array]:
        adv_logits, z_adv = model.logits_and_features(points)
        shift = losses.contrastive_shift(z, z_adv, classes, temperature=temperature)
        return kl_weight * losses.kl_divergence(adv_logits, logits) + shift_weight * shift, z_adv

    points = gradient.maximize(key, lambda points: objective(points)[0], images, threat)
    value, z_adv = objective(points)
    exact = losses.anchored_contrastive(z, z_adv, classes, temperature=temperature)
    gap = exact - hardest_negative_loss(z, z_adv, classes, temperature)
    return Probe(losses.cross_entropy(logits, labels), value, gap)
