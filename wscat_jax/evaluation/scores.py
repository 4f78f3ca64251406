"""From per-image outcomes to figures: accuracies and their intervals."""

from collections.abc import Mapping, Sequence
from statistics import harmonic_mean
from typing import Any

import numpy as np

MEAN_OF = ("natural", "fgsm", "pgd", "cw", "autoattack")
NUM_RESAMPLES = 1000

Outcomes = Mapping[str, np.ndarray]  # By attack: whether each of the first images stayed correct.


def percent(correct: np.ndarray) -> float:
    return 100 * int(correct.sum()) / len(correct)


def wilson_interval(correct: np.ndarray) -> list[float]:
    """The 95% interval of an accuracy, in percent. It keeps a width at 0% and at 100%."""
    from scipy import stats  # It takes a second to import, which `predict` need not wait for.

    interval = stats.binomtest(int(correct.sum()), len(correct)).proportion_ci(method="wilson")
    return [100 * float(end) for end in interval]


def summarize(outcomes: Outcomes, labels: np.ndarray, num_classes: int) -> dict[str, Any]:
    """The figures of `results.json`.

    Columns of unlike sizes cannot be set side by side, so all are also scored on the images that
    they share. The mean is of those, and is there only if all five of its parts are.
    """
    size = min(map(len, outcomes.values()))
    shared = {name: correct[:size] for name, correct in outcomes.items()}
    figures, on_shared = accuracies(outcomes), accuracies(shared)
    if set(MEAN_OF) <= set(outcomes):
        parts = [shared[name] for name in MEAN_OF]
        mean, interval = float(harmonic_mean(map(percent, parts))), _mean_interval(parts)
        for one in (figures, on_shared):
            one["accuracy"]["mean"], one["interval"]["mean"] = mean, interval
            one["num_images"]["mean"] = size
    figures["per_class"] = {}
    for name, correct in outcomes.items():
        groups = (correct[labels[: len(correct)] == label] for label in range(num_classes))
        figures["per_class"][name] = [percent(group) if len(group) else None for group in groups]
    return figures | ({"same_images": on_shared} if size < len(outcomes["natural"]) else {})


def accuracies(outcomes: Outcomes) -> dict[str, Any]:
    measures = {"accuracy": percent, "num_images": len, "interval": wilson_interval}
    return {
        key: {name: measure(correct) for name, correct in outcomes.items()}
        for key, measure in measures.items()
    }


def baseline(labels: np.ndarray, class_names: Sequence[str]) -> dict[str, Any]:
    """The best that a model can do without looking: the commonest class, and its share."""
    commonest = int(np.bincount(labels).argmax())
    return {"label": class_names[commonest], "accuracy": percent(labels == commonest)}


def by_confidence(logits: np.ndarray, correct: np.ndarray) -> dict[str, list[float]]:
    """The accuracy of the images that reach each of some confidences, and their share."""
    confidence = np.nan_to_num(1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1))
    floors = np.unique(np.quantile(confidence, np.arange(20) / 20, method="lower"))
    kept = [confidence >= floor for floor in floors]
    return {
        "confidence": floors.tolist(),
        "kept": list(map(percent, kept)),
        "accuracy": [percent(correct[some]) for some in kept],
    }


def confusion(guesses: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Counts [true class, answer]."""
    counts = np.bincount(labels * num_classes + guesses, minlength=num_classes**2)
    return counts.reshape(num_classes, num_classes)


def _mean_interval(columns: Sequence[np.ndarray]) -> list[float]:
    """A Bayesian bootstrap over images. The columns share images, so they share the weights."""
    rng, means = np.random.default_rng(0), []
    for _ in range(NUM_RESAMPLES):
        weights = rng.exponential(size=len(columns[0]))
        shares = [float(np.average(c, weights=weights)) for c in columns]
        means.append(100 * harmonic_mean(shares))
    low, high = np.percentile(means, [2.5, 97.5])
    # Resampling cannot lift a column from 0, so there the upper ends of the columns stand in.
    return [float(low), float(high or harmonic_mean([wilson_interval(c)[1] for c in columns]))]
