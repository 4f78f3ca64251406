"""What a teacher tells the user: how good it is, what to label next, and what looks wrong."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wscat_jax.data.dataset import UNLABELED
from wscat_jax.report.text import as_csv
from wscat_jax.report.verdicts import teacher_score
from wscat_jax.teachers.pseudo_labels import LabeledPredictions, PseudoLabels

MAX_TO_LABEL = 1000
MIN_SKILL = 0.5  # Of the way from a random guess to no mistake. Below it, a teacher is weak.
DOUBT_RATIO = 2  # A label looks wrong if the teacher finds another class so many times as likely.
MAX_OUTLIER_FRACTION = 0.05

log = logging.getLogger(__name__)


class TeacherScore(NamedTuple):
    """A teacher's accuracy, in percent, on so many held-out labelled images, and any warnings."""

    accuracy: float | None = None
    num_images: int | None = None
    warnings: Sequence[str] = ()


def score(pseudo: PseudoLabels, labels: np.ndarray) -> TeacherScore:
    """Scores the teacher on the `labels` that are not hidden, and logs the score and any warnings.

    The user thus learns of a weak teacher, or of many outliers, before the student trains.
    """
    is_correct = pseudo.check.outcomes(labels) if pseudo.check else np.zeros(0, bool)
    if not len(is_correct):
        return TeacherScore(warnings=outlier_warnings(pseudo))
    accuracy, chance = 100 * float(is_correct.mean()), 100 / pseudo.probabilities.shape[-1]
    words = teacher_score(accuracy, len(is_correct))
    warnings = []
    if accuracy >= chance + MIN_SKILL * (100 - chance):
        log.info("The teacher is %s.", words)
    else:
        hint = "" if pseudo.outside_data else "for photographs, use --config=custom:finetune; or "
        warning = (
            f"The teacher is weak: it is {words}, and a student seldom does better. To mend that, "
            f"{hint}label more images."
        )
        log.warning("%s", warning)
        warnings.append(warning)
    return TeacherScore(accuracy, len(is_correct), warnings + outlier_warnings(pseudo))


def least_certain(probabilities: np.ndarray) -> np.ndarray:
    """Rows of `probabilities`, with the most useful to label first.

    Those are the images whose two likeliest classes lie closest. The guessed classes take turns,
    so that the first so many are not all of one confusion.
    """
    second, first = np.partition(probabilities, -2, axis=1)[:, -2:].T
    order = np.argsort(first - second, kind="stable")
    guesses, turns = probabilities.argmax(axis=1)[order], np.empty(len(order), int)
    by_class = np.argsort(guesses, kind="stable")
    turns[by_class] = np.arange(len(order)) - np.searchsorted(guesses[by_class], guesses[by_class])
    return order[np.argsort(turns, kind="stable")][:MAX_TO_LABEL]


def to_label(pseudo: PseudoLabels, classes: Sequence[str], files: Sequence[str]) -> str:
    """CSV of the images to label next. Once it is filled in, it serves as `data.labels`."""
    chosen = least_certain(pseudo.probabilities)
    return _table(
        pseudo.rows[chosen], [""] * len(chosen), pseudo.probabilities[chosen], classes, files
    )


def outliers(pseudo: PseudoLabels, classes: Sequence[str], files: Sequence[str]) -> str:
    """CSV of the unlabelled images that resemble no class, with the least alike first."""
    assert pseudo.outliers is not None
    probabilities = pseudo.probabilities[np.searchsorted(pseudo.rows, pseudo.outliers)]
    return _table(pseudo.outliers, [""] * len(probabilities), probabilities, classes, files)


def outlier_warnings(pseudo: PseudoLabels) -> list[str]:
    """Some images of the known classes are always unusual, so a few are no cause for a warning."""
    if pseudo.outliers is None or not (count := len(pseudo.outliers)):
        return []
    message = (
        f"{count} of the {len(pseudo.rows)} unlabelled images resemble no class, and get "
        "pseudo-labels all the same. Look through outliers.csv, and remove or label them."
    )
    are_many = count > MAX_OUTLIER_FRACTION * len(pseudo.rows)
    log.log(logging.WARNING if are_many else logging.INFO, "%s", message)
    return [message] if are_many else []


def doubtful_labels(
    check: LabeledPredictions, labels: np.ndarray, classes: Sequence[str], files: Sequence[str]
) -> str:
    """CSV of the labels that the teacher contradicts, with the least likely first."""
    given, probabilities = labels[check.rows], check.probabilities
    support = probabilities[np.arange(len(given)), given]
    chosen = np.flatnonzero(
        (given != UNLABELED) & (probabilities.max(axis=1) > DOUBT_RATIO * support)
    )
    chosen = chosen[np.argsort(support[chosen], kind="stable")]
    names = [classes[label] for label in given[chosen]]
    return _table(check.rows[chosen], names, probabilities[chosen], classes, files)


def _table(
    rows: np.ndarray,
    labels: Sequence[str],
    probabilities: np.ndarray,
    classes: Sequence[str],
    files: Sequence[str],
) -> str:
    """Data that has no `files` goes by its row numbers."""
    lines = [
        (files[row] if files else str(row), label, classes[probs.argmax()], f"{probs.max():.4f}")
        for row, label, probs in zip(rows, labels, probabilities, strict=True)
    ]
    return as_csv([("path" if files else "row", "label", "guess", "confidence"), *lines]) + "\n"
