"""What a teacher can tell the user: how good it is, what to label next, and what looks wrong."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wscat_jax.data.dataset import UNLABELED
from wscat_jax.report.tables import as_csv
from wscat_jax.report.verdicts import teacher_score
from wscat_jax.teachers.pseudo_labels import Check, PseudoLabels

MOST_TO_LABEL = 1000
LEAST_SKILL = 0.5  # Of the way from a random guess to no mistake. Below it, a teacher is weak.
DOUBT = 2  # A label looks wrong if the teacher finds another class so many times as likely.

log = logging.getLogger(__name__)


def facts(pseudo: PseudoLabels, labels: np.ndarray) -> dict[str, Any]:
    """What the results say of the teacher. `labels` are those that are not hidden."""
    known: dict[str, Any] = {"outside_data": pseudo.outside_data} if pseudo.outside_data else {}
    if pseudo.check and len(right := pseudo.check.outcomes(labels)):
        known |= {"teacher_accuracy": 100 * float(right.mean()), "teacher_num_images": len(right)}
    return known


def announce(known: Mapping[str, Any], num_classes: int) -> list[str]:
    """Logs how good the teacher is, before a student spends its time on it. Returns any warning."""
    if "teacher_accuracy" not in known:
        return []
    accuracy, guess = known["teacher_accuracy"], 100 / num_classes
    score = teacher_score(known)
    if accuracy >= guess + LEAST_SKILL * (100 - guess):
        log.info("The teacher is %s.", score)
        return []
    better = (
        "" if "outside_data" in known else "for photographs, use --config=custom:pretrained; or "
    )
    warning = (
        f"The teacher is weak: it is {score}, and a student seldom does better. To mend that, "
        f"{better}label more images."
    )
    log.warning("%s", warning)
    return [warning]


def most_useful(probabilities: np.ndarray) -> np.ndarray:
    """Places in `probabilities`, with the most useful to label first.

    Those are the images whose two likeliest classes lie closest. The guessed classes take turns,
    so that the first so many are not all of one confusion.
    """
    second, first = np.partition(probabilities, -2, axis=1)[:, -2:].T
    order = np.argsort(first - second, kind="stable")
    guesses, turns = probabilities.argmax(axis=1)[order], np.empty(len(order), int)
    by_class = np.argsort(guesses, kind="stable")
    turns[by_class] = np.arange(len(order)) - np.searchsorted(guesses[by_class], guesses[by_class])
    return order[np.argsort(turns, kind="stable")][:MOST_TO_LABEL]


def to_label(pseudo: PseudoLabels, classes: Sequence[str], files: Sequence[str]) -> str:
    """CSV. Once its empty column is filled in, it is a table for `data.labels`."""
    places = most_useful(pseudo.probabilities)
    return _table(
        pseudo.rows[places], [""] * len(places), pseudo.probabilities[places], classes, files
    )


def doubtful(check: Check, labels: np.ndarray, classes: Sequence[str], files: Sequence[str]) -> str:
    """CSV of the labels that the teacher contradicts, with the least likely first."""
    given, probabilities = labels[check.rows], check.probabilities
    support = probabilities[np.arange(len(given)), given]
    places = np.flatnonzero((given != UNLABELED) & (probabilities.max(axis=1) > DOUBT * support))
    places = places[np.argsort(support[places], kind="stable")]
    names = [classes[label] for label in given[places]]
    return _table(check.rows[places], names, probabilities[places], classes, files)


def _table(
    rows: np.ndarray,
    labels: Sequence[str],
    probabilities: np.ndarray,
    classes: Sequence[str],
    files: Sequence[str],
) -> str:
    """Data that has no `files` goes by its row numbers."""
    lines = [
        (files[row] if files else str(row), label, classes[shares.argmax()], f"{shares.max():.4f}")
        for row, label, shares in zip(rows, labels, probabilities, strict=True)
    ]
    return as_csv([("path" if files else "row", "label", "guess", "confidence"), *lines]) + "\n"
