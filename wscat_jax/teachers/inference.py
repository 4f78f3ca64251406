"""Runs a teacher over the images, and collects its predictions as pseudo-labels."""

import time
from collections.abc import Callable

import numpy as np

from wscat_jax.data.hashes import short_hashes
from wscat_jax.runtime import hosts
from wscat_jax.teachers.interface import Images, TeacherInputs
from wscat_jax.teachers.pseudo_labels import HeldOutPredictions, LabeledPredictions, PseudoLabels
from wscat_jax.utils import progress

CHUNK_SIZE = 256  # This many images are decoded together.

# `predict(images, rows)` returns the class probabilities [len(rows), K] of those rows.
Predict = Callable[[Images, np.ndarray], np.ndarray]


def in_chunks(
    title: str, function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray
) -> np.ndarray:
    """Applies a `function` to the `rows` in chunks, and returns its results, concatenated.

    The hosts share the work, and each gets the whole result.

    Args:
        title: the title of the progress bar.
        function: maps some row numbers to an array with an entry for each.
        rows: at least one row number.
    """
    chunks = progress.chunks(
        title, hosts.local_part(rows), CHUNK_SIZE, hidden=not hosts.is_leader()
    )
    results = [function(chunk) for chunk in chunks]
    local_result = np.concatenate(results) if results else None  # A host may have no row.
    return np.concatenate(hosts.exchange(local_result))


def pseudo_label(
    inputs: TeacherInputs,
    predict: Predict,
    *,
    seconds: float = 0,
    outside_data: str = "",
    unseen: np.ndarray | None = None,
    check: LabeledPredictions | None = None,
    input_size: tuple[int, ...] | None = None,
) -> PseudoLabels:
    """Returns a teacher's pseudo-labels, with its predictions for labelled images and test images.

    Args:
        inputs: the inputs that the teacher was given.
        predict: gives the teacher's class probabilities.
        seconds: the time that the teacher has taken so far. The time taken here is added.
        outside_data: the name of the pretrained model behind the teacher, if there is one.
        unseen: for each training image, whether the teacher surely never saw its label. With None,
            it may have seen any of them.
        check: the teacher's predictions for the labelled images, if it has made them already.
        input_size: the height and width of the teacher's input, if it is not the student's. The
            teacher gets the views at that size.
    """

    def predict_rows(images: Images, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.zeros((0, inputs.num_classes), np.float32)
        return predict(images, rows)

    start = time.monotonic()
    probabilities = predict_rows(inputs.train, inputs.rows)

    view_probabilities = None
    if inputs.views:
        pixels = inputs.views.pixels
        views = Images(pixels, inputs.views.at_size(input_size) if input_size else pixels)
        view_probabilities = predict(views, np.arange(len(pixels))).astype(np.float32)

    if check is None:
        labeled_rows = np.flatnonzero(inputs.known_labels >= 0)
        is_unseen = np.zeros(len(labeled_rows), bool) if unseen is None else unseen[labeled_rows]
        labeled_probabilities = predict_rows(inputs.train, labeled_rows)
        check = LabeledPredictions(labeled_rows, labeled_probabilities, is_unseen)

    test_probabilities = predict_rows(inputs.test, np.arange(len(inputs.test.pixels)))
    test = HeldOutPredictions(short_hashes(inputs.test.pixels), test_probabilities.argmax(axis=-1))
    return PseudoLabels(
        rows=inputs.rows,
        probabilities=probabilities,
        seconds=seconds + (time.monotonic() - start),
        check=check,
        outside_data=outside_data,
        test=test,
        view_probabilities=view_probabilities,
    )
