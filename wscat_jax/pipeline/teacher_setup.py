"""Chooses where a run's pseudo-labels come from: a file that exists already, or a teacher."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wscat_jax import teachers
from wscat_jax.data.prepared import Data
from wscat_jax.data.views import Views
from wscat_jax.models import pretrained
from wscat_jax.models.source import Source, parse
from wscat_jax.pipeline import teacher_cache
from wscat_jax.pipeline.run import Run
from wscat_jax.pipeline.stages import make_stage, stage_seed
from wscat_jax.settings import ExperimentSettings
from wscat_jax.teachers import features
from wscat_jax.teachers.frozen import DEFAULT_ENCODER
from wscat_jax.training import devices
from wscat_jax.training.stage import Stage
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, check_choice

MAX_TEACHER_TEST_IMAGES = 512


def prepare_teacher(
    run: Run, student: Stage, peers: Sequence[Path]
) -> tuple[teachers.PreparedTeacher | None, Source | None]:
    """Returns the run's checked teacher, and the source of the model that this teacher loads.

    The teacher is None if the student takes no pseudo-labels. The source is None in that case too,
    and also if the pseudo-labels are read from a file.

    Args:
        run: a run that has not finished.
        student: the student's stage, whose method names the teacher that it has by default.
        peers: the work directories of other runs, which may hold the same teacher's labels.
    """
    settings, method = run.settings, student.spec.method
    if not method.teacher or not (run.data.num_unlabeled or student.views):
        if settings.data.pseudo_labels:
            cause = "no image is unlabelled" if method.teacher else f"{settings.method} takes none"
            raise UserError(f"data.pseudo_labels is given, but {cause}.")
        return None, None
    name = settings.teacher.method or method.teacher
    inputs = _teacher_inputs(run, name, student.views)
    path = _existing_pseudo_labels(run, peers)
    if path:
        return teachers.from_file(path, inputs), None
    check_choice("teacher", name, teachers.TEACHERS)
    return teachers.TEACHERS[name](inputs), inputs.source


def teacher_source(run: Run, teacher_name: str) -> Source:
    """Returns the source of the model that the teacher of this name uses in the run."""
    model_name = run.settings.teacher.model
    if teacher_name in ("frozen", "classifier"):
        return run.source(model_name or DEFAULT_ENCODER, is_trained=True)
    return run.source(model_name or run.settings.model)


def encoder_dtype(settings: ExperimentSettings) -> np.dtype:
    """Returns the type in which a frozen encoder computes its matrix products."""
    return devices.compute_dtype(settings.precision, is_vit=True)


def load_frozen_encoder(settings: ExperimentSettings, data: Data) -> pretrained.Encoder:
    """Loads the frozen teacher's encoder for a new run, and refuses images that it cannot read."""
    features.check_channels(data.dataset.image_shape[-1])
    encoder_source = parse(settings.teacher.model or DEFAULT_ENCODER, is_trained=True)
    return pretrained.load(encoder_source, encoder_dtype(settings))


def _existing_pseudo_labels(run: Run, peers: Sequence[Path]) -> Path | None:
    """Returns the run's own file of pseudo-labels, else the user's, else a peer's, else None."""
    if run.workdir.pseudo_labels.exists():
        return run.workdir.pseudo_labels
    if run.settings.data.pseudo_labels:
        return files.run_path(run.settings.data.pseudo_labels)
    return teacher_cache.find_labels(run.settings, run.config, peers)


def _teacher_inputs(run: Run, teacher_name: str, views: Views | None) -> teachers.TeacherInputs:
    """Returns all that a teacher may know of the run, which leaves out the hidden labels."""
    settings, data = run.settings, run.data

    def make_teacher_stage(method_name: str) -> Stage:
        return make_stage("teacher", teacher_cache.as_teacher(settings, method_name), run)

    return teachers.TeacherInputs(
        train=teachers.Images(data.visible.images, data.originals),
        labels=data.visible.labels,
        known_labels=data.known_labels,
        validation=data.validation,
        rows=data.split.unlabeled,
        test=teachers.Images(
            data.test.images[:MAX_TEACHER_TEST_IMAGES], data.test_originals(MAX_TEACHER_TEST_IMAGES)
        ),
        num_classes=len(data.class_names),
        seed=stage_seed(settings.seed, "teacher"),
        source=teacher_source(run, teacher_name),
        classifier=run.teacher,
        stage=make_teacher_stage,
        encoder_dtype=encoder_dtype(settings),
        first_copy=None if data.near_pairs is None else data.first_copy,
        views=views,
    )
