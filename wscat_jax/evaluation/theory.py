"""Measures the terms of the paper's theorems. Worst cases are estimated, and never certified."""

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

FAILURE_PROBABILITY = 0.05  # The chance that a bound of Theorem 2 may fail.
NUM_ASCENTS = 4  # Two on the test images, and one on each set of training images.


class Probe(NamedTuple):
    """What one ascent has measured, with one value for each image.

    Attributes:
        natural_loss: the cross-entropy of the clean image.
        objective: the value that the ascent reached.
        log_sum_exp_gap: at that point, the contrastive loss minus `hardest_negative_loss`.
    """

    natural_loss: Any
    objective: Any
    log_sum_exp_gap: Any


def hardest_negative_loss(
    z_clean: Array, z_adv: Array, labels: Array, temperature: float | Array
) -> Array:
    """Returns Theorem 1's stand-in for the contrastive loss of Eq. (7), for each image.

    It is the mean over the positives of maxₙ s(z', zₙ) - s(z', zₚ), where s is the cosine
    similarity divided by the temperature.
    """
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
    """Returns estimates of Δ, of the gap of Theorem 1, and of both sides of Theorem 2's bounds.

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
    counts = [len(examples.labels) for examples in (labeled, train, test)]
    batch_size = min(coupled_batch_size(test.images.shape[1:]), *counts)

    with progress.bar("theory", NUM_ASCENTS) as bar, attack_precision():

        def probe(examples: Examples, *, kl_weight: float, shift_weight: float) -> Probe:
            """Runs an ascent on whole batches only, since the loss depends on the batch's size."""
            probes = []
            for number in range(len(examples.labels) // batch_size):
                start = number * batch_size
                images, labels = examples.take(slice(start, start + batch_size))
                batch_probe = _probe_batch(
                    jax.random.fold_in(key, number),
                    model,
                    to_float(images),
                    labels,
                    threat,
                    temperature,
                    kl_weight,
                    shift_weight,
                )
                probes.append(batch_probe)
            joined = jax.tree.map(lambda *parts: np.concatenate(parts), *probes)
            bar.update()
            return joined

        # Δ is an absolute value, so its worst case is sought in both directions.
        upward = probe(test, kl_weight=0.0, shift_weight=1.0)
        downward = probe(test, kl_weight=0.0, shift_weight=-1.0)
        on_labeled = probe(labeled, kl_weight=1.0, shift_weight=beta)
        on_train = probe(train, kl_weight=1.0, shift_weight=beta)

    # The clean image itself gives 0, so no worst case is below that.
    delta = np.maximum(np.maximum(upward.objective, downward.objective), 0)
    worst_loss = np.maximum(on_train.objective, 0)
    train_loss = on_labeled.natural_loss
    test_loss = upward.natural_loss
    largest_loss = float(max(train_loss.max(), test_loss.max()))
    rho_bound = float(train_loss.mean()) + _hoeffding_term(largest_loss, len(train_loss))
    gamma_bound = None
    if beta:
        slack = _hoeffding_term(float(delta.max()), len(worst_loss))
        gamma_bound = float(worst_loss.mean()) / beta + slack
    return {
        "failure_probability": FAILURE_PROBABILITY,
        "num_images": {"labeled": len(train_loss), "train": len(worst_loss), "test": len(delta)},
        "delta_mean": float(delta.mean()),
        "delta_max": float(delta.max()),
        "theorem_1_gap": float(upward.log_sum_exp_gap.mean()),
        "theorem_1_limit": math.log(batch_size),
        "rho": float(test_loss.mean()),
        "rho_bound": rho_bound,
        "gamma": float(delta.mean()),
        "gamma_bound": gamma_bound,
    }


def _hoeffding_term(supremum: float, count: int) -> float:
    """Returns how far a true mean may exceed that of `count` samples from [0, supremum]."""
    return supremum * math.sqrt(math.log(1 / FAILURE_PROBABILITY) / (2 * count))


@jax.jit
def _probe_batch(
    key: Array,
    model: Any,
    images: Array,
    labels: Array,
    threat: Threat,
    temperature: float,
    kl_weight: float,
    shift_weight: float,
) -> Probe:
    """Ascends `kl_weight` · KL + `shift_weight` · the contrastive shift, and measures the result.

    The contrastive terms take the predicted classes. The `labels` serve only the natural loss.
    """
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
