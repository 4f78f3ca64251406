"""What a teacher is given, and what it returns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from wscat_jax.data.dataset import Examples, Originals
from wscat_jax.settings import TeacherSettings
from wscat_jax.teachers.pseudo_labels import PseudoLabels
from wscat_jax.training.stage import Stage


class Task(NamedTuple):
    """All that a teacher may know. The hidden labels are not here."""

    examples: Examples  # Every training image, with the labels that may be trained on.
    originals: Originals  # The same images, as they were before they were shrunk.
    every_label: np.ndarray  # With those held out to validate on, for one that need not hold any.
    rows: np.ndarray  # Those to label.
    num_classes: int
    seed: int
    settings: TeacherSettings
    stage: Callable[[str], Stage]  # The checked training of the teacher's network, by a method.


class Lesson(NamedTuple):
    """Work that has been checked, and has not begun."""

    description: str
    give: Callable[..., PseudoLabels]
    stage: Stage | None = None  # If there is one, `give` takes it, perhaps with another length.


# It is called before the work directory is claimed, so it refuses what it must, and writes nothing.
Teacher = Callable[[Task], Lesson]
