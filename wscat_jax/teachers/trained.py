"""Teachers that train a network without any attack, and label with its averaged weights."""

import time

import numpy as np

from wscat_jax.teachers.interface import PreparedTeacher, TeacherInputs
from wscat_jax.teachers.pseudo_labels import LabeledPredictions, PseudoLabels
from wscat_jax.training import loop
from wscat_jax.training.stage import Stage


def trained(method: str, inputs: TeacherInputs) -> PreparedTeacher:
    def pseudo_label(stage: Stage) -> PseudoLabels:
        classifier, loop_state, _ = loop.train(stage)
        start, known = time.monotonic(), np.flatnonzero(inputs.known_labels >= 0)
        probabilities, of_labeled = (
            loop.predict_probs(classifier, stage.images, rows, stage.sampler.batch_size)
            for rows in (inputs.rows, known)
        )
        check = LabeledPredictions(known, of_labeled, unseen=inputs.examples.labels[known] < 0)
        seconds = loop_state.seconds + time.monotonic() - start
        return PseudoLabels(inputs.rows, probabilities, seconds, check)

    stage = inputs.stage(method)
    return PreparedTeacher(stage.describe(), pseudo_label, stage)
