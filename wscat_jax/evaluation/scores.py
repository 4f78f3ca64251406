"""Turns the outcomes of each image into figures: accuracies, their intervals and curves."""

from collections.abc import Mapping, Sequence
from statistics import harmonic_mean
from typing import NamedTuple

import numpy as np

from wscat_jax.results import Baseline, ConfidenceCurve, EpsilonCurve, Scores, accuracy_interval

MEAN_OF = ("natural", "fgsm", "pgd", "cw", "autoattack")  # The parts of the paper's harmonic mean.
NUM_RESAMPLES = 1000  # For the interval of that mean.
NUM_CONFIDENCE_LEVELS = 20
MAX_CONFUSION_SIDE = 256

Outcomes = Mapping[str, np.ndarray]  # By attack: whether each of the first images stayed correct.


class Summary(NamedTuple):
    """The figures that follow from the outcomes of an evaluation.

    Attributes:
        overall: the scores of each column on all the images that it has.
        same_images: the scores on the images that all columns share, or None if that is all images.
        per_class: each column's accuracy for each class, or None for a class without images.
        baseline: the accuracy of always answering the commonest class.
        by_confidence: the clean accuracy on the images that the model is surest of.
    """

    overall: Scores
    same_images: Scores | None
    per_class: dict[str, list[float | None]]
    baseline: Baseline
    by_confidence: ConfidenceCurve


def percent(correct: np.ndarray) -> float:
    """Returns the percentage of the flags that are true."""
    return 100 * int(correct.sum()) / len(correct)


def wilson_interval(correct: np.ndarray) -> list[float]:
    """Returns Wilson's 95% interval for the percentage of the flags that are true."""
    return accuracy_interval(percent(correct), len(correct))


def score(outcomes: Outcomes) -> Scores:
    """Returns the accuracy, its interval and the number of images for each column of outcomes."""
    return Scores(
        accuracy={name: percent(correct) for name, correct in outcomes.items()},
        interval={name: wilson_interval(correct) for name, correct in outcomes.items()},
        num_images={name: len(correct) for name, correct in outcomes.items()},
    )


def epsilon_curve(radii: Sequence[float], robust: np.ndarray) -> EpsilonCurve:
    """Returns PGD's accuracy at each radius, from flags [radii, images] of which images survive."""
    return EpsilonCurve(
        num_images=robust.shape[1],
        epsilon=list(radii),
        pgd=[percent(survivors) for survivors in robust],
    )


def summarize(
    outcomes: Outcomes, logits: np.ndarray, labels: np.ndarray, class_names: Sequence[str]
) -> Summary:
    """Returns the accuracies that follow from the outcomes and from the clean images' logits.

    Columns of different sizes cannot be set side by side, so all are also scored on the images that
    they share. The "mean" is taken on those images, and only if all five of its parts are there.
    """
    num_shared = min(len(correct) for correct in outcomes.values())
    shared = {name: correct[:num_shared] for name, correct in outcomes.items()}
    overall = score(outcomes)
    same_images = score(shared)
    if all(name in outcomes for name in MEAN_OF):
        parts = [shared[name] for name in MEAN_OF]
        mean = float(harmonic_mean([percent(part) for part in parts]))
        interval = _mean_interval(parts)
        for scores in (overall, same_images):
            scores.accuracy["mean"] = mean
            scores.interval["mean"] = interval
            scores.num_images["mean"] = num_shared

    per_class = {}
    for name, correct in outcomes.items():
        per_class[name] = by_class(correct, labels, len(class_names))
    return Summary(
        overall=overall,
        same_images=same_images if num_shared < len(labels) else None,
        per_class=per_class,
        baseline=baseline(labels, class_names),
        by_confidence=by_confidence(logits, outcomes["natural"]),
    )


def baseline(labels: np.ndarray, class_names: Sequence[str]) -> Baseline:
    """Returns the commonest class among the labels, and the accuracy of always answering it."""
    commonest = int(np.bincount(labels).argmax())
    return Baseline(label=class_names[commonest], accuracy=percent(labels == commonest))


def by_confidence(logits: np.ndarray, correct: np.ndarray) -> ConfidenceCurve:
    """Returns the accuracy on the images that reach each of several levels of confidence.

    An image's confidence is its largest softmax probability. The levels are its quantiles.
    """
    shifted = logits - logits.max(axis=1, keepdims=True)
    confidence = np.nan_to_num(1 / np.exp(shifted).sum(axis=1))
    quantiles = np.arange(NUM_CONFIDENCE_LEVELS) / NUM_CONFIDENCE_LEVELS
    levels = np.unique(np.quantile(confidence, quantiles, method="lower"))
    masks = [confidence >= level for level in levels]
    return ConfidenceCurve(
        confidence=levels.tolist(),
        kept=[percent(mask) for mask in masks],
        accuracy=[percent(correct[mask]) for mask in masks],
    )


def confusion(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the confusion matrix, as counts [true class, predicted class].

    Where there are more classes than a chart can show, neighbouring ones share a row and a column.
    """
    num_classes = logits.shape[-1]
    side = min(num_classes, MAX_CONFUSION_SIDE)
    cell_of_class = np.arange(num_classes) * side // num_classes
    cells = cell_of_class[labels] * side + cell_of_class[logits.argmax(axis=-1)]
    return np.bincount(cells, minlength=side**2).reshape(side, side)


def by_class(correct: np.ndarray, labels: np.ndarray, num_classes: int) -> list[float | None]:
    """Returns each class's accuracy on the first images, or None if it has none among them.

    `correct` says for each image whether the model is right on it, or gives the chance of that.
    """
    labels = labels[: len(correct)]
    totals = np.bincount(labels, minlength=num_classes).tolist()
    counts = np.bincount(labels, weights=correct, minlength=num_classes).tolist()
    return [100 * n / total if total else None for n, total in zip(counts, totals, strict=True)]


def _mean_interval(columns: Sequence[np.ndarray]) -> list[float]:
    """Returns the 95% interval of the harmonic mean of the columns' accuracies, in percent.

    It is a Bayesian bootstrap over the images. The columns share their images, so they share the
    weights. One further image counts as wrong for the lower end and as right for the upper, as in
    Clopper and Pearson's interval. So a sample whose images all agree still gets a width.
    """
    rng = np.random.default_rng(0)
    correct = np.array(columns)
    lows, highs = [], []
    for _ in range(NUM_RESAMPLES):
        weights = rng.exponential(size=len(columns[0]))
        further_weight = rng.exponential()
        correct_weights = correct @ weights
        total = further_weight + weights.sum()
        lows.append(100 * harmonic_mean((correct_weights / total).tolist()))
        highs.append(100 * harmonic_mean(((correct_weights + further_weight) / total).tolist()))
    return [float(np.percentile(lows, 2.5)), float(np.percentile(highs, 97.5))]
