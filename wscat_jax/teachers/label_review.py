"""Scores a teacher, and lists the images to label next, the doubtful labels and the outliers."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wscat_jax.data.dataset import UNLABELED
from wscat_jax.report.text import as_csv
from wscat_jax.report.verdicts import teacher_score
from wscat_jax.teachers.pseudo_labels import LabeledPredictions, PseudoLabels

MAX_TO_LABEL = 1000  # The most images that the user is asked to label.
MIN_SKILL = 0.5  # A teacher is weak if it gets less than this part of the way from chance to 100%.
DOUBT_RATIO = 2  # A label looks wrong if the teacher finds another class this many times as likely.
MAX_OUTLIER_FRACTION = 0.05  # If more of the unlabelled images are outliers, the user is warned.

log = logging.getLogger(__name__)


class TeacherScore(NamedTuple):
    """A teacher's accuracy on labelled images that it did not learn from, and any warnings.

    Attributes:
        accuracy: in percent, or None if there is no such image.
        num_images: the number of those images, or None if there is none.
        warnings: messages about a weak teacher, or about many outliers.
    """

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
    accuracy = 100 * float(is_correct.mean())
    score_in_words = teacher_score(accuracy, len(is_correct))
    warnings = []
    if not is_weak(accuracy, num_classes=pseudo.probabilities.shape[-1]):
        log.info("The teacher is %s.", score_in_words)
    else:
        remedy = "label more images"
        if not pseudo.outside_data:
            remedy = f"for photographs, use --config=custom:finetune; or {remedy}"
        warning = (
            f"The teacher is weak: it is {score_in_words}, and a student seldom does better. To "
            f"mend that, {remedy}."
        )
        log.warning("%s", warning)
        warnings.append(warning)
    return TeacherScore(accuracy, len(is_correct), warnings + outlier_warnings(pseudo))


def is_weak(accuracy: float, num_classes: int) -> bool:
    """Returns whether a teacher's `accuracy`, in percent, is nearer to chance than to 100."""
    chance = 100 / num_classes
    return accuracy < chance + MIN_SKILL * (100 - chance)


def least_certain(probabilities: np.ndarray) -> np.ndarray:
    """Returns the indices of up to 1,000 rows of `probabilities`, the most useful to label first.

    Those are the images whose two likeliest classes lie closest. The predicted classes take turns,
    so that the start of the list is not all of one confusion.
    """
    runner_up, best = np.partition(probabilities, -2, axis=1)[:, -2:].T
    by_margin = np.argsort(best - runner_up, kind="stable")
    predicted = probabilities.argmax(axis=1)[by_margin]

    # An image's rank in its class is its place when sorted by class, less its class's first place.
    by_class = np.argsort(predicted, kind="stable")
    class_starts = np.searchsorted(predicted[by_class], predicted[by_class])
    rank_in_class = np.empty(len(by_margin), int)
    rank_in_class[by_class] = np.arange(len(by_margin)) - class_starts
    return by_margin[np.argsort(rank_in_class, kind="stable")][:MAX_TO_LABEL]


def to_label(pseudo: PseudoLabels, classes: Sequence[str], files: Sequence[str]) -> str:
    """Returns a CSV table of the images to label next. Once filled in, it serves as `data.labels`.

    Args:
        pseudo: the teacher's pseudo-labels.
        classes: the names of the classes.
        files: the path of each training image. It is empty if the data came as arrays.
    """
    chosen = least_certain(pseudo.probabilities)
    blank_labels = [""] * len(chosen)
    return _table(pseudo.rows[chosen], blank_labels, pseudo.probabilities[chosen], classes, files)


def outliers(pseudo: PseudoLabels, classes: Sequence[str], files: Sequence[str]) -> str:
    """Returns a CSV table of the unlabelled images that resemble no class, the least alike first.

    The arguments are those of `to_label`. The teacher must have looked for outliers.
    """
    assert pseudo.outliers is not None
    probabilities = pseudo.probabilities[np.searchsorted(pseudo.rows, pseudo.outliers)]
    blank_labels = [""] * len(probabilities)
    return _table(pseudo.outliers, blank_labels, probabilities, classes, files)


def outlier_warnings(pseudo: PseudoLabels) -> list[str]:
    """Logs the number of outliers, if any, and returns that message as a warning if they are many.

    Some images of the known classes are always unusual, so a few are no cause for a warning.
    """
    count = 0 if pseudo.outliers is None else len(pseudo.outliers)
    if not count:
        return []
    message = (
        f"{count} of the {len(pseudo.rows)} unlabelled images resemble no class, and get "
        "pseudo-labels all the same. Look through outliers.csv, and remove or label them."
    )
    if count > MAX_OUTLIER_FRACTION * len(pseudo.rows):
        log.warning("%s", message)
        return [message]
    log.info("%s", message)
    return []


def doubtful_labels(
    check: LabeledPredictions, labels: np.ndarray, classes: Sequence[str], files: Sequence[str]
) -> str:
    """Returns a CSV table of the labels that the teacher contradicts, the least likely first.

    Args:
        check: the teacher's predictions for the labelled images.
        labels: the label of each training image, or -1 where there is none.
        classes: the names of the classes.
        files: the path of each training image. It is empty if the data came as arrays.
    """
    checked_labels = labels[check.rows]
    label_probs = check.probabilities[np.arange(len(checked_labels)), checked_labels]
    is_contradicted = check.probabilities.max(axis=1) > DOUBT_RATIO * label_probs
    doubtful = np.flatnonzero((checked_labels != UNLABELED) & is_contradicted)
    doubtful = doubtful[np.argsort(label_probs[doubtful], kind="stable")]
    label_names = [classes[label] for label in checked_labels[doubtful]]
    return _table(check.rows[doubtful], label_names, check.probabilities[doubtful], classes, files)


def _table(
    rows: np.ndarray,
    labels: Sequence[str],
    probabilities: np.ndarray,
    classes: Sequence[str],
    files: Sequence[str],
) -> str:
    """Returns a CSV table of images, each with its label and the teacher's guess and confidence.

    `labels` and `probabilities` have an entry for each of the `rows`. An image is named by its path
    in `files` or, if there are no files, by its row number.
    """
    lines = [("path" if files else "row", "label", "guess", "confidence")]
    for row, label, probs in zip(rows, labels, probabilities, strict=True):
        image_name = files[row] if files else str(row)
        lines.append((image_name, label, classes[probs.argmax()], f"{probs.max():.4f}"))
    return as_csv(lines) + "\n"
