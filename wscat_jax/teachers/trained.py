"""Teachers that train a network without any attack, and label with its averaged weights."""

import time

import numpy as np

from wscat_jax.teachers.interface import Lesson, Task
from wscat_jax.teachers.pseudo_labels import Check, PseudoLabels
from wscat_jax.training import loop
from wscat_jax.training.stage import Stage


def trained(method: str, task: Task) -> Lesson:
    def give(stage: Stage) -> PseudoLabels:
        classifier, record, _ = loop.train(stage)
        start, known = time.monotonic(), np.flatnonzero(task.every_label >= 0)
        probabilities, answers = (
            loop.label(classifier, stage.images, rows, stage.sampler.batch_size)
            for rows in (task.rows, known)
        )
        check = Check(known, answers, unseen=task.examples.labels[known] < 0)
        seconds = record.seconds + time.monotonic() - start
        return PseudoLabels(task.rows, probabilities, seconds, check)

    stage = task.stage(method)
    return Lesson(stage.describe(), give, stage)
