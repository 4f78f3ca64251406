"""Defines the inputs that a teacher is given, and the prepared teacher that it returns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from wscat_jax.data.dataset import Examples, Originals
from wscat_jax.data.views import Views
from wscat_jax.external.loading import ExternalModel
from wscat_jax.models.source import Source
from wscat_jax.teachers.pseudo_labels import PseudoLabels
from wscat_jax.training.stage import Stage


class Images(NamedTuple):
    """The same images in two forms, since a pretrained teacher may want another size.

    Attributes:
        pixels: uint8 [N, H, W, C], as the student gets them.
        originals: the files or arrays, as they were before they were resized.
    """

    pixels: np.ndarray
    originals: Originals


class TeacherInputs(NamedTuple):
    """Everything that a teacher may know of a run. The hidden labels are not among it.

    Attributes:
        train: all N training images, the validation images included.
        labels: [N]. The labels that may be trained on, and -1 for the other images.
        known_labels: [N]. Those labels, and the validation images' labels too.
        validation: the images and labels that choose a trained teacher's best epoch.
        rows: the row numbers of the training images that need a pseudo-label.
        test: the first test images. The teacher is scored on them, and they choose nothing.
        num_classes: the number of classes.
        seed: the teacher's own seed.
        source: the teacher's model, which may be a pretrained one.
        classifier: that model, loaded, if the teacher is an external model.
        stage: `stage(method_name)` builds the stage that trains the teacher's network.
        encoder_dtype: the type in which a frozen encoder computes its matrix products.
        first_copy: [N], a number that all copies of one image share, if copies were looked for.
        views: the student's views, which need pseudo-labels too.
    """

    train: Images
    labels: np.ndarray
    known_labels: np.ndarray
    validation: Examples
    rows: np.ndarray
    test: Images
    num_classes: int
    seed: int
    source: Source
    classifier: ExternalModel | None
    stage: Callable[[str], Stage]
    encoder_dtype: DTypeLike = np.float32
    first_copy: np.ndarray | None = None
    views: Views | None = None


class PreparedTeacher(NamedTuple):
    """A teacher that has been checked, and has not begun its work.

    Attributes:
        description: a phrase that tells the user which teacher this is.
        pseudo_label: does the work, and returns the pseudo-labels. If the teacher has a `stage`, it
            takes that stage's `Duration`. Otherwise it takes no argument.
        stage: the training of the teacher's network, or None if it trains no network.
    """

    description: str
    pseudo_label: Callable[..., PseudoLabels]
    stage: Stage | None = None


# A teacher is called before the work directory is locked. It may refuse, and must write nothing.
Teacher = Callable[[TeacherInputs], PreparedTeacher]
