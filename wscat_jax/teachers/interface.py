"""What a teacher is given, and what it returns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from wscat_jax.data.dataset import Examples, Originals
from wscat_jax.settings import TeacherSettings
from wscat_jax.teachers.pseudo_labels import PseudoLabels
from wscat_jax.training.stage import Stage


class TeacherInputs(NamedTuple):
    """All that a teacher may know. The hidden labels are not here."""

    examples: Examples  # Every training image, with the labels that may be trained on.
    originals: Originals  # The same images, as they were before they were shrunk.
    known_labels: np.ndarray  # Those labels, and the validation images' too.
    rows: np.ndarray  # The images to label.
    test_images: np.ndarray  # The first ones, to score the teacher on. They choose nothing.
    test_originals: Originals
    num_classes: int
    seed: int
    settings: TeacherSettings
    stage: Callable[[str], Stage]  # Sets up the training of the teacher's network by a method.
    encoder_dtype: DTypeLike = np.float32  # Of a frozen encoder's products.


class PreparedTeacher(NamedTuple):
    """A teacher that has been checked, and has not begun its work."""

    description: str
    pseudo_label: Callable[..., PseudoLabels]
    stage: Stage | None = None  # If it trains. `pseudo_label` then takes it, at its final length.
    model: str = ""  # The name of its network.


# A teacher is called before the work directory is locked. It may refuse, and must write nothing.
Teacher = Callable[[TeacherInputs], PreparedTeacher]
