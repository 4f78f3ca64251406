"""What a teacher is given, and what it returns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from wscat_jax.data.dataset import Examples, Originals
from wscat_jax.external.loading import ExternalModel
from wscat_jax.models.source import Source
from wscat_jax.teachers.pseudo_labels import PseudoLabels
from wscat_jax.training.stage import Stage


class Images(NamedTuple):
    pixels: np.ndarray  # As the student gets them.
    originals: Originals  # As they were before they were resized.


class TeacherInputs(NamedTuple):
    """All that a teacher may know. The hidden labels are not here."""

    train: Images
    labels: np.ndarray  # Those that may be trained on, and -1 for the other training images.
    known_labels: np.ndarray  # Those labels, and the validation images' too.
    validation: Examples
    rows: np.ndarray  # The images to label.
    test: Images  # The first ones, to score the teacher on. They choose nothing.
    num_classes: int
    seed: int
    source: Source  # Of its pretrained model, if it has one.
    classifier: ExternalModel | None  # That model, if it is a trained classifier.
    stage: Callable[[str], Stage]  # Sets up the training of the teacher's network by a method.
    encoder_dtype: DTypeLike = np.float32  # Of a frozen encoder's products.
    first_copy: np.ndarray | None = None  # Is equal for the copies of one training image.


class PreparedTeacher(NamedTuple):
    """A teacher that has been checked, and has not begun its work."""

    description: str
    pseudo_label: Callable[..., PseudoLabels]
    stage: Stage | None = None  # If it trains. `pseudo_label` then takes its `Duration`.


# A teacher is called before the work directory is locked. It may refuse, and must write nothing.
Teacher = Callable[[TeacherInputs], PreparedTeacher]
