"""Teachers that train a network without any attack, and label with its averaged weights."""

import functools
import time

import numpy as np

from wscat_jax.data.hashes import short_hashes
from wscat_jax.models import hub
from wscat_jax.teachers.interface import PreparedTeacher, TeacherInputs
from wscat_jax.teachers.pseudo_labels import HeldOutPredictions, LabeledPredictions, PseudoLabels
from wscat_jax.training import initialization, loop
from wscat_jax.training.stage import Stage


def trained(method: str, inputs: TeacherInputs) -> PreparedTeacher:
    def pseudo_label(stage: Stage) -> PseudoLabels:
        classifier, loop_state, _ = loop.train(initialization.fit_pretrained(stage))
        start, known = time.monotonic(), np.flatnonzero(inputs.known_labels >= 0)
        batch_size = stage.sampler.batch_size
        predict = functools.partial(loop.predict_probs, classifier, batch_size=batch_size)
        probabilities, of_labeled = predict(stage.images, inputs.rows), predict(stage.images, known)
        check = LabeledPredictions(known, of_labeled, unseen=inputs.examples.labels[known] < 0)
        seconds = loop_state.seconds + time.monotonic() - start
        of_test = predict(inputs.test_images, np.arange(len(inputs.test_images)))
        test = HeldOutPredictions(short_hashes(inputs.test_images), of_test.argmax(axis=-1))
        outside_data = name if hub.is_pretrained(name) else ""
        return PseudoLabels(inputs.rows, probabilities, seconds, check, outside_data, test)

    stage = inputs.stage(method)
    name = stage.spec.network.architecture
    return PreparedTeacher(stage.describe(), pseudo_label, stage, name)
