"""Makes the attacked images that the results can hold: the report's, and those of every attack."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from wscat_jax.attacks.criteria import is_correct
from wscat_jax.attacks.registry import ATTACKS, bounded_names
from wscat_jax.evaluation import scores
from wscat_jax.evaluation.columns import by_attack
from wscat_jax.evaluation.evaluator import Evaluator
from wscat_jax.results import ReportImages


def for_report(
    evaluator: Evaluator, num_images: int, scales: Sequence[float], *, pictures: bool
) -> ReportImages:
    """Attacks the first images with PGD, and returns the data for the report's charts.

    Args:
        evaluator: has the model and the images.
        num_images: how many images to take.
        scales: the multiples of ε at which to measure which images survive. There are none for a
            model that PGD would mislead on, whose report then shows no attacked image.
        pictures: whether the result may hold the pixels and the names of the images.
    """
    batcher = evaluator.batcher
    batch = evaluator.batch(slice(num_images))
    size = len(batch.labels)
    robust = np.array([evaluator.robust("pgd", size, scale) for scale in scales], bool)
    attacked = batch.images
    if scales:
        attacked, _ = ATTACKS["pgd"].run(batcher, batch, lambda num_done: None)
    views = (batch.images, attacked)

    logits = [evaluator.logits_at(batch, view) for view in views]
    features = []
    if scales and hasattr(batcher.model, "logits_and_features"):
        features = [batcher.map(_features, view) for view in views]
    num_pictures = size if pictures and scales else 0
    low, high = map(np.float32, evaluator.threat.finite_bounds(batch.images))
    return ReportImages(
        names=[f"image {row}" for row in evaluator.rows[:num_pictures]],
        labels=batch.labels,
        images=[(view[:num_pictures] - low) / (high - low) for view in views],
        logits=logits,
        features=features,
        confusion=scores.confusion(evaluator.logits, evaluator.labels),
        robust=robust.reshape(len(scales), size),
    )


def of_all_attacks(evaluator: Evaluator, outcomes: scores.Outcomes) -> dict[str, np.ndarray]:
    """Returns `Results.adversarial`, for each attack among the `outcomes` that keeps within ε.

    An attack's images are under its name. Whether the model is right on each is under that name
    followed by "_correct".
    """
    names = bounded_names(outcomes)
    arrays = {name: evaluator.adversarial_images(name, len(outcomes[name])) for name in names}
    if "autoattack" in names:
        _fill_in_misses(arrays["autoattack"], evaluator)
    for name in names:
        batch = evaluator.batch(slice(len(arrays[name])))
        logits = evaluator.logits_at(batch, arrays[name])
        arrays[f"{name}_correct"] = is_correct(logits, batch.labels)
    return arrays


def _fill_in_misses(autoattack_images: np.ndarray, evaluator: Evaluator) -> None:
    """Overwrites each image that AutoAttack missed with that of an attack which broke it."""
    columns = by_attack(evaluator.columns())
    for name in evaluator.bounded_attacks():
        withstood_other = columns[name][: len(autoattack_images)]
        withstood_autoattack = columns["autoattack"][: len(withstood_other)]
        missed = np.flatnonzero(withstood_autoattack & ~withstood_other)
        if len(missed):
            other_images = evaluator.adversarial_images(name, len(withstood_other))
            autoattack_images[missed] = other_images[missed]


def _features(model: Any, images: jax.Array) -> jax.Array:
    """Returns the model's features for a batch of images."""
    _, features = model.logits_and_features(images)
    return features
