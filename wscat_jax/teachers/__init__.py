"""A teacher is whatever turns the data into pseudo-labels, trained or not."""

import functools
from pathlib import Path

from wscat_jax.teachers import pseudo_labels
from wscat_jax.teachers.classifier import classifier
from wscat_jax.teachers.frozen import frozen
from wscat_jax.teachers.interface import Images, PreparedTeacher, Teacher, TeacherInputs
from wscat_jax.teachers.trained import trained

__all__ = ["TEACHERS", "Images", "PreparedTeacher", "Teacher", "TeacherInputs", "from_file"]

TEACHERS: dict[str, Teacher] = {
    "standard": functools.partial(trained, "standard"),
    "mean_teacher": functools.partial(trained, "mean_teacher"),
    "fixmatch": functools.partial(trained, "fixmatch", flip_tta=True),
    "cutmix": functools.partial(trained, "cutmix", flip_tta=True),
    "frozen": frozen,
    "classifier": classifier,
}


def from_file(path: Path, inputs: TeacherInputs) -> PreparedTeacher:
    """Pseudo-labels that exist already: a user's own, or those of a run that is resumed."""
    stored = pseudo_labels.read(path, inputs.rows, len(inputs.labels), inputs.num_classes)
    return PreparedTeacher(f"the pseudo-labels in {path}", lambda: stored)
