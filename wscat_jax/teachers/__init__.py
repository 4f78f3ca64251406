"""The teachers, which give pseudo-labels to the unlabelled images.

A teacher may train a network, fit a probe to a frozen encoder's features, or run an external model.
"""

import functools
from pathlib import Path

from wscat_jax.teachers import pseudo_labels
from wscat_jax.teachers.classifier import classifier
from wscat_jax.teachers.frozen import frozen
from wscat_jax.teachers.interface import Images, PreparedTeacher, Teacher, TeacherInputs
from wscat_jax.teachers.trained import trained
from wscat_jax.utils.errors import UserError

__all__ = ["TEACHERS", "Images", "PreparedTeacher", "Teacher", "TeacherInputs", "from_file"]

# The teachers by the names that `teacher.method` takes.
TEACHERS: dict[str, Teacher] = {
    "standard": functools.partial(trained, "standard"),
    "mean_teacher": functools.partial(trained, "mean_teacher"),
    "fixmatch": functools.partial(trained, "fixmatch", flip_tta=True),
    "cutmix": functools.partial(trained, "cutmix", flip_tta=True),
    "frozen": frozen,
    "classifier": classifier,
}


def from_file(path: Path, inputs: TeacherInputs) -> PreparedTeacher:
    """Reads and checks a file of pseudo-labels, and returns a teacher that only hands them over.

    The file may be the user's own, another run's, or that of the run which is being resumed.
    """
    stored = pseudo_labels.read(path, inputs.rows, len(inputs.labels), inputs.num_classes)
    if not inputs.views:
        stored = stored._replace(view_probabilities=None)
    elif stored.view_probabilities is None or len(stored.view_probabilities) != len(inputs.views):
        raise UserError(
            f"{path} lacks the pseudo-labels of the run's {len(inputs.views):,} views. Delete it, "
            "and the teacher will label them again."
        )
    return PreparedTeacher(f"the pseudo-labels in {path}", lambda: stored)
