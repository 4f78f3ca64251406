"""Teachers that train a network without any attack, and label with its averaged weights."""

import time

from wscat_jax.teachers.interface import Lesson, Task
from wscat_jax.teachers.pseudo_labels import PseudoLabels
from wscat_jax.training import loop


def trained(method: str, task: Task) -> Lesson:
    stage = task.stage(method)

    def give() -> PseudoLabels:
        classifier, record, _ = loop.train(stage)
        start = time.monotonic()
        probabilities = loop.label(classifier, stage.images, task.rows, stage.sampler.batch_size)
        return PseudoLabels(task.rows, probabilities, record.seconds + time.monotonic() - start)

    return Lesson(stage.describe(), give)
