"""From per-image outcomes to figures: accuracies, their intervals, and signs not to trust them."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, harmonic_mean
from typing import Any

import numpy as np

MEAN_OF = ("natural", "fgsm", "pgd", "cw", "autoattack")
NUM_RESAMPLES = 1000

Outcomes = Mapping[str, np.ndarray]  # By attack: whether each of the first images stayed correct.


def percent(correct: np.ndarray) -> float:
    return 100 * int(correct.sum()) / len(correct)


def wilson_interval(correct: np.ndarray) -> list[float]:
    """The 95% interval of an accuracy, in percent. It keeps a width at 0% and at 100%."""
    size, share, z = len(correct), float(correct.mean()), NormalDist().inv_cdf(0.975)
    centre = share + z**2 / (2 * size)
    reach = z * math.sqrt(share * (1 - share) / size + z**2 / (4 * size**2))
    return [min(100, max(0, 100 * (centre + s * reach) / (1 + z**2 / size))) for s in (-1, 1)]


def summarize(outcomes: Outcomes, labels: np.ndarray, num_classes: int) -> dict[str, Any]:
    """The figures of `results.json`. The mean is there only if all five of its parts are."""
    accuracy = {name: percent(correct) for name, correct in outcomes.items()}
    num_images = {name: len(correct) for name, correct in outcomes.items()}
    interval = {name: wilson_interval(correct) for name, correct in outcomes.items()}
    if set(MEAN_OF) <= set(outcomes):
        accuracy["mean"] = float(harmonic_mean([accuracy[name] for name in MEAN_OF]))
        num_images["mean"] = min(num_images[name] for name in MEAN_OF)
        interval["mean"] = _mean_interval([outcomes[name] for name in MEAN_OF])
    per_class = {}
    for name, correct in outcomes.items():
        groups = (correct[labels[: len(correct)] == label] for label in range(num_classes))
        per_class[name] = [percent(group) if len(group) else None for group in groups]
    return {
        "accuracy": accuracy,
        "num_images": num_images,
        "interval": interval,
        "per_class": per_class,
    }


def diagnose(
    logits: np.ndarray,
    labels: np.ndarray,
    zero_gradients: np.ndarray,
    outcomes: Outcomes,
    stages: Outcomes,
) -> list[str]:
    """Warnings of a model whose figures mislead. `stages` are AutoAttack's, if it ran."""
    warnings = []
    if np.isnan(logits).any():
        warnings.append("Some logits are NaN. Those images count as wrong.")
    if len(set(logits.argmax(axis=-1))) == 1 < len(set(labels)):
        warnings.append(
            "The model predicts one class for every image. Its robust accuracy is only that "
            "class's share of the images."
        )
    elif wilson_interval(outcomes["natural"])[0] <= 100 / logits.shape[-1]:
        warnings.append(
            "The model is not clearly better than a random guess. Check its training, its "
            "normalisation and the order of its classes."
        )
    if zero_gradients.any():
        warnings.append(
            f"Masked gradients: the cross-entropy has zero gradient at {zero_gradients.sum()} of "
            f"{len(zero_gradients)} images, so FGSM and PGD overstate the robustness."
        )
    if count := _square_wins(outcomes, stages):
        warnings.append(
            f"Masked gradients: Square, which uses no gradient, beat the gradient attacks by "
            f"{count} images. The true robustness may be far lower."
        )
    return warnings


def collapse_warnings(history: Sequence[Mapping[str, Any]]) -> list[str]:
    """Warns of catastrophic overfitting: robustness halves on validation, and accuracy does not."""
    best: Mapping[str, Any] = {"val_cw": 0}
    for epoch in (epoch for epoch in history if "val_cw" in epoch):
        fall = best["val_cw"] - epoch["val_cw"]
        if fall > max(10, epoch["val_cw"]) and epoch["val_natural"] >= best["val_natural"]:
            return [
                f"Catastrophic overfitting: validation CW accuracy fell from {best['val_cw']:.1f}% "
                f"to {epoch['val_cw']:.1f}% by epoch {epoch['epoch']}, while natural accuracy "
                "held. The best epoch is kept. More train.attack_steps may prevent it."
            ]
        best = epoch if fall < 0 else best
    return []


def _square_wins(outcomes: Outcomes, stages: Outcomes) -> int:
    """By how many images Square leads, if by more than one image and 0.2% of them, or else 0."""
    if stages:
        square, rivals = stages["square"], [stages["fab_targeted"]]
    else:
        names = {"pgd", "cw", "apgd_ce", "apgd_targeted", "fab_targeted"} & set(outcomes)
        square, rivals = outcomes.get("square", np.zeros(0)), [outcomes[name] for name in names]
    lead = int(min((rival[: len(square)].sum() for rival in rivals), default=0) - square.sum())
    return lead if lead > max(1, 0.002 * len(square)) else 0


def _mean_interval(columns: Sequence[np.ndarray]) -> list[float]:
    """A Bayesian bootstrap over images. The columns share images, so they share the weights."""
    rng, means = np.random.default_rng(0), []
    for _ in range(NUM_RESAMPLES):
        weights = rng.exponential(size=max(map(len, columns)))
        shares = [float(np.average(c, weights=weights[: len(c)])) for c in columns]
        means.append(100 * harmonic_mean(shares))
    low, high = np.percentile(means, [2.5, 97.5])
    # Resampling cannot lift a column from 0, so there the upper ends of the columns stand in.
    return [float(low), float(high or harmonic_mean([wilson_interval(c)[1] for c in columns]))]
