"""The teacher that trains no network: a pretrained encoder, with a probe on its features."""

import time

import numpy as np

from wscat_jax.models import encoder
from wscat_jax.teachers import features
from wscat_jax.teachers.interface import Lesson, Task
from wscat_jax.teachers.pseudo_labels import Check, PseudoLabels

DEFAULT_ENCODER = "facebook/dinov2-small"


def frozen(task: Task) -> Lesson:
    from wscat_jax.teachers import probe  # Slow to import, and only this teacher needs it.

    name = task.settings.model or DEFAULT_ENCODER
    network = encoder.load(name)
    rows = np.union1d(task.rows, np.flatnonzero(task.every_label >= 0))

    def give() -> PseudoLabels:
        start = time.monotonic()
        encoded = features.encode(network, task.originals, rows)
        answers = probe.answer(encoded, task.every_label[rows], task.num_classes, task.seed)
        held_out = rows[answers.held_out]
        check = Check(held_out, answers.held_out_probabilities, np.ones(len(held_out), bool))
        probabilities = answers.probabilities[np.searchsorted(rows, task.rows)]
        return PseudoLabels(task.rows, probabilities, time.monotonic() - start, check, name)

    num_labels = len(rows) - len(task.rows)
    return Lesson(f"{name}, frozen, on {num_labels} labels. It brings outside data", give)
