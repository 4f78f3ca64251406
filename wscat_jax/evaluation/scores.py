"""From per-image outcomes to figures: accuracies and their intervals."""

from collections.abc import Mapping, Sequence
from statistics import harmonic_mean
from typing import Any

import numpy as np

from wscat_jax.results import Baseline, ConfidenceCurve, EpsilonCurve, Scores, accuracy_interval

MEAN_OF = ("natural", "fgsm", "pgd", "cw", "autoattack")
NUM_RESAMPLES = 1000
MAX_CONFUSION_SIDE = 256

Outcomes = Mapping[str, np.ndarray]  # By attack: whether each of the first images stayed correct.


def percent(correct: np.ndarray) -> float:
    return 100 * int(correct.sum()) / len(correct)


def wilson_interval(correct: np.ndarray) -> list[float]:
    return accuracy_interval(percent(correct), len(correct))


def score(outcomes: Outcomes) -> Scores:
    return Scores(
        accuracy={name: percent(correct) for name, correct in outcomes.items()},
        interval={name: wilson_interval(correct) for name, correct in outcomes.items()},
        num_images={name: len(correct) for name, correct in outcomes.items()},
    )


def epsilon_curve(radii: Sequence[float], robust: np.ndarray) -> EpsilonCurve:
    """`robust` is [radii, images]."""
    return EpsilonCurve(
        num_images=robust.shape[1],
        epsilon=list(radii),
        pgd=list(map(percent, robust)),
    )


def summarize(
    outcomes: Outcomes, logits: np.ndarray, labels: np.ndarray, class_names: Sequence[str]
) -> dict[str, Any]:
    """The fields of `Results` that follow from the outcomes.

    Columns of unlike sizes cannot be set side by side, so all are also scored on the images that
    they share. The mean is of those, and is there only if all five of its parts are.
    """
    size = min(map(len, outcomes.values()))
    shared = {name: correct[:size] for name, correct in outcomes.items()}
    overall, same_images = score(outcomes), score(shared)
    if set(MEAN_OF) <= set(outcomes):
        parts = [shared[name] for name in MEAN_OF]
        mean, interval = float(harmonic_mean(map(percent, parts))), _mean_interval(parts)
        for scores in (overall, same_images):
            scores.accuracy["mean"], scores.interval["mean"] = mean, interval
            scores.num_images["mean"] = size
    return overall.to_dict() | {
        "outcomes": outcomes,
        "same_images": same_images if size < len(labels) else None,
        "per_class": {k: _per_class(v, labels, len(class_names)) for k, v in outcomes.items()},
        "baseline": baseline(labels, class_names),
        "by_confidence": by_confidence(logits, outcomes["natural"]),
    }


def baseline(labels: np.ndarray, class_names: Sequence[str]) -> Baseline:
    commonest = int(np.bincount(labels).argmax())
    return Baseline(label=class_names[commonest], accuracy=percent(labels == commonest))


def by_confidence(logits: np.ndarray, correct: np.ndarray) -> ConfidenceCurve:
    confidence = np.nan_to_num(1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1))
    thresholds = np.unique(np.quantile(confidence, np.arange(20) / 20, method="lower"))
    kept = [confidence >= threshold for threshold in thresholds]
    return ConfidenceCurve(
        confidence=thresholds.tolist(),
        kept=list(map(percent, kept)),
        accuracy=[percent(correct[mask]) for mask in kept],
    )


def confusion(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the counts [true class, prediction].

    Where there are more classes than a chart can show, neighbouring ones share a row and a column.
    """
    num_classes = logits.shape[-1]
    side = min(num_classes, MAX_CONFUSION_SIDE)
    cell_of_class = np.arange(num_classes) * side // num_classes
    cells = cell_of_class[labels] * side + cell_of_class[logits.argmax(axis=-1)]
    return np.bincount(cells, minlength=side**2).reshape(side, side)


def _per_class(correct: np.ndarray, labels: np.ndarray, num_classes: int) -> list[float | None]:
    """Returns each class's accuracy on the first images, or None if it has none among them."""
    labels = labels[: len(correct)]
    totals = np.bincount(labels, minlength=num_classes).tolist()
    counts = np.bincount(labels[correct], minlength=num_classes).tolist()
    return [100 * n / total if total else None for n, total in zip(counts, totals, strict=True)]


def _mean_interval(columns: Sequence[np.ndarray]) -> list[float]:
    """A Bayesian bootstrap over images. The columns share images, so they share the weights.

    One further image is wrong for the lower end and right for the upper, as in Clopper and
    Pearson's interval. So a sample whose images all agree still gets a width.
    """
    rng, ends = np.random.default_rng(0), []
    for _ in range(NUM_RESAMPLES):
        weights, further = rng.exponential(size=len(columns[0])), rng.exponential()
        sums, total = np.array(columns) @ weights, further + weights.sum()
        ends.append([harmonic_mean(((sums + extra) / total).tolist()) for extra in (0, further)])
    lows, highs = 100 * np.transpose(ends)
    return [float(np.percentile(lows, 2.5)), float(np.percentile(highs, 97.5))]
