"""Works out the training that a run has left to do, and checks it before any work starts."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from wscat_jax.data.hashes import SeenImages
from wscat_jax.models import pretrained
from wscat_jax.models.source import Source
from wscat_jax.pipeline import distillation, teacher_setup
from wscat_jax.pipeline.run import Run
from wscat_jax.pipeline.stages import make_stage
from wscat_jax.teachers import PreparedTeacher
from wscat_jax.training import devices
from wscat_jax.training.stage import Stage
from wscat_jax.utils import files
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir
from wscat_jax.workdir.stored_run import StoredRun


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The training that a run has left to do. `make_plan` builds it, and `execute` carries it out.

    Attributes:
        run: the run, whose config records the revision of each model from the hub.
        teacher: gives the pseudo-labels. It is None if the student takes none.
        student: the stage that trains the run's model.
        encoder: the pretrained network whose features the student learns, if there is one.
        parent: the finished run whose weights the student starts from, if there is one.
        parent_outside_data: names the outside data that those weights have learned from.
        pretrained_models: the names of the pretrained models that the run loads.
        seen_images: every image that the model will have been trained on, its parent's included.
        minutes: the time budget that the stages must be scaled to, or 0 if their length is fixed.
    """

    run: Run
    teacher: PreparedTeacher | None
    student: Stage
    encoder: pretrained.Encoder | None
    parent: Path | None
    parent_outside_data: str | None
    pretrained_models: tuple[str, ...]
    seen_images: SeenImages
    minutes: float

    @property
    def stages(self) -> list[Stage]:
        """The stages in the order in which they train. Some teachers need no training."""
        if self.teacher and self.teacher.stage:
            return [self.teacher.stage, self.student]
        return [self.student]

    def describe(self) -> list[str]:
        """Returns lines that describe the preprocessing, teacher, student and devices."""
        spec = self.student.spec
        lines = [
            f"Normalisation: mean {spec.network.mean}, std {spec.network.std}",
            f"Augmentation: {self._describe_augmentation()}",
        ]
        if self.student.views:
            num_sources = len(self.student.views.source_rows)
            lines.append(
                f"Views: {self.student.num_views} distorted copies of {num_sources} training "
                "images, for the teacher to label"
            )
        if self.teacher:
            lines.append(f"Teacher: {self.teacher.description}")
        start = f", from the weights of {self.parent}" if self.parent else ""
        epsilon = self.run.threat.describe()
        lines.append(f"Student: {self.student.describe()}, at epsilon {epsilon}{start}")
        streaming = ", with the images streamed" if spec.streams else ""
        lines.append(f"Devices: {devices.describe()}{streaming}")
        return lines

    def describe_length(self) -> str:
        """Returns a line that gives the number of steps of each stage."""
        counts = [f"{stage.planned_steps:,} of the {stage.name}" for stage in self.stages]
        budget = f", to be scaled to {self.minutes:g} min" if self.minutes else ""
        return f"Steps: {' and '.join(counts)}{budget}"

    def _describe_augmentation(self) -> str:
        """Returns a list in words of the random changes that are made to the training images."""
        step = self.student.spec.step
        changes = [f"shifts of up to {step.crop_padding} pixels"]
        if step.zoom:
            changes.append(f"zoom of up to {step.zoom:.0%}")
        if step.jitter:
            changes.append(f"colour jitter of up to {step.jitter:.0%}")
        changes.append("and mirroring (data.flip)" if step.flip else "no mirroring")
        return ", ".join(changes)


def make_plan(run: Run, peers: Sequence[Path] = ()) -> Plan:
    """Returns the plan of the run's training, or refuses a run that could not be trained.

    It loads any pretrained weights, but compiles and writes nothing.

    Args:
        run: a run that has not finished.
        peers: the work directories of other runs. If one of them has had this run's teacher, its
            pseudo-labels are taken.
    """
    settings = run.settings
    parent = None
    if settings.train.start_from:
        parent = open_run(Workdir(files.run_path(settings.train.start_from)))
    student = make_stage("student", settings, run, parent)
    teacher, teacher_source = teacher_setup.prepare_teacher(run, student, peers)

    sources = [teacher_source] if teacher_source else []
    sources.append(run.source(settings.model))
    encoder = None
    if settings.train.feature_distillation:
        encoder_source = distillation.encoder_source(run)
        encoder = pretrained.load(encoder_source, teacher_setup.encoder_dtype(settings))
        sources.append(encoder_source)

    has_fixed_steps = run.workdir.steps.exists()  # An earlier command has shared out the budget.
    return Plan(
        run=_with_inputs_recorded(run, student, sources),
        teacher=teacher,
        student=student,
        encoder=encoder,
        parent=parent.workdir.root if parent else None,
        parent_outside_data=parent.info().without_paths().outside_data if parent else None,
        pretrained_models=tuple(source.name for source in sources if source.is_pretrained),
        seen_images=_seen_images(run, student, parent),
        minutes=0 if has_fixed_steps else settings.train.minutes,
    )


def _with_inputs_recorded(run: Run, student: Stage, sources: Sequence[Source]) -> Run:
    """Returns the run with its hub models' commits and `data.extra`'s fingerprint recorded."""
    revisions = {}
    for source in sources:
        commit = source.commit()
        if commit:
            revisions[source.name] = commit
    revisions.update(run.config.revisions)  # A run keeps the commits that it began with.
    extra = student.extra.fingerprint if student.extra else None
    return run.with_config_fields(revisions=revisions, extra=extra)


def _seen_images(run: Run, student: Stage, parent: StoredRun | None) -> SeenImages:
    """Returns the record of the run's training images, its extra ones, and those of its parent."""
    seen = run.data.seen_images
    if student.extra:
        seen = seen.union(student.extra.seen_images)
    if parent:
        seen = seen.union(parent.seen_images())
    return seen
