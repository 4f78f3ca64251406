"""Runs a teacher over the images, and makes the pseudo-labels of what it predicts."""

import time
from collections.abc import Callable

import numpy as np

from wscat_jax.data.hashes import short_hashes
from wscat_jax.runtime import hosts
from wscat_jax.teachers.interface import Images, TeacherInputs
from wscat_jax.teachers.pseudo_labels import HeldOutPredictions, LabeledPredictions, PseudoLabels
from wscat_jax.utils import progress

CHUNK_SIZE = 256  # So many images are decoded together.

Predict = Callable[[Images, np.ndarray], np.ndarray]  # The class probabilities of some rows.


def in_chunks(
    title: str, function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray
) -> np.ndarray:
    """`function` of at least one row. The hosts share the work, and each gets all of the result."""
    chunks = progress.chunks(
        title, hosts.local_part(rows), CHUNK_SIZE, hidden=not hosts.is_leader()
    )
    parts = list(map(function, chunks))
    return np.concatenate(hosts.exchange(np.concatenate(parts) if parts else None))


def pseudo_label(
    inputs: TeacherInputs,
    predict: Predict,
    *,
    seconds: float = 0,
    outside_data: str = "",
    unseen: np.ndarray | None = None,
    check: LabeledPredictions | None = None,
) -> PseudoLabels:
    """The teacher's predictions for the unlabelled, the labelled and the first test images.

    Args:
        inputs: what the teacher was given.
        predict: the teacher.
        seconds: the time that it has taken so far.
        outside_data: the pretrained model behind it, if any.
        unseen: for each training image, whether the teacher surely never saw its label.
        check: its predictions for the labelled images, if it has made them itself.
    """

    def predict_rows(images: Images, rows: np.ndarray) -> np.ndarray:
        return predict(images, rows) if len(rows) else np.zeros((0, inputs.num_classes), np.float32)

    start, known = time.monotonic(), np.flatnonzero(inputs.known_labels >= 0)
    probabilities = predict_rows(inputs.train, inputs.rows)
    is_unseen = np.zeros(len(known), bool) if unseen is None else unseen[known]
    check = check or LabeledPredictions(known, predict_rows(inputs.train, known), is_unseen)
    of_test = predict_rows(inputs.test, np.arange(len(inputs.test.pixels)))
    test = HeldOutPredictions(short_hashes(inputs.test.pixels), of_test.argmax(axis=-1))
    seconds += time.monotonic() - start
    return PseudoLabels(inputs.rows, probabilities, seconds, check, outside_data, test)
