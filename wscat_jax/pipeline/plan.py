"""The training that a run has left to do: its teacher, and then its student."""

import dataclasses
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wscat_jax import teachers
from wscat_jax.models import Classifier, pretrained
from wscat_jax.models.source import Source
from wscat_jax.pipeline import teacher_cache, time_budget, unread_keys, warm_start
from wscat_jax.pipeline.resolved_run import Run
from wscat_jax.pipeline.stages import make_stage, stage_seed, with_pseudo_labels
from wscat_jax.results import RunInfo
from wscat_jax.runtime import hosts
from wscat_jax.teachers import features, label_review
from wscat_jax.teachers.frozen import DEFAULT_ENCODER
from wscat_jax.teachers.pseudo_labels import PseudoLabels
from wscat_jax.training import devices, history, initialization, loop
from wscat_jax.training.profiling import StepTiming, profile_step
from wscat_jax.training.stage import Stage
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, check_choice
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir
from wscat_jax.workdir.stored_run import StoredRun

MAX_TEACHER_TEST_IMAGES = 512

log = logging.getLogger(__name__)


class Plan:
    """Making it checks all that can be checked before any work starts, and writes nothing.

    `peers` are other runs. If one has had this run's teacher, its pseudo-labels are taken.
    """

    def __init__(self, run: Run, peers: Sequence[Path] = ()) -> None:
        self._run, self.seen_images = run, run.data.seen_images
        self._minutes = 0 if run.workdir.steps.exists() else run.settings.train.minutes
        self._timed: list[tuple[Stage, StepTiming]] = []
        self._inherited: dict[str, Any] = {}  # Fields of the results.
        self._encoder_dtype = devices.compute_dtype(run.settings.precision, is_vit=True)
        self._sources = [run.source(run.settings.model)]  # Of every model that the run takes.
        self.student = make_stage("student", run.settings, run)
        if self.student.extra:
            self.seen_images = self.seen_images.union(self.student.extra.seen_images)
        if path := run.settings.train.start_from:
            self._start_from(open_run(Workdir(files.run_path(path))))
        self.teacher = self._prepare_teacher(peers)
        self._encoder = self._prepare_distillation()

    def checked(self, run: Run) -> Run:
        """The run, with the commit of each model from the hub and a fingerprint of `data.extra`."""
        commits = {model.name: commit for model in self._sources if (commit := model.commit())}
        extra = self.student.extra.fingerprint if self.student.extra else None
        run = run.recording(revisions={**commits, **run.config.revisions}, extra=extra)
        run.check_same()
        return run

    def describe(self) -> list[str]:
        spec, parent = self.student.spec, self._inherited.get("started_from")
        changes = [
            f"shifts of up to {spec.step.crop_padding} pixels",
            f"zoom of up to {spec.step.zoom:.0%}" if spec.step.zoom else "",
            f"colour jitter of up to {spec.step.jitter:.0%}" if spec.step.jitter else "",
            "and mirroring (data.flip)" if spec.step.flip else "no mirroring",
        ]
        start = f", from the weights of {parent}" if parent else ""
        return [
            f"Normalisation: mean {spec.network.mean}, std {spec.network.std}",
            f"Augmentation: {', '.join(filter(None, changes))}",
            *([f"Teacher: {self.teacher.description}"] if self.teacher else []),
            f"Student: {self.student.describe()}, at epsilon {self._run.threat.describe()}{start}",
            f"Devices: {devices.describe()}{', with the images streamed' * spec.streams}",
        ]

    def describe_length(self) -> str:
        stages = filter(None, [self.teacher and self.teacher.stage, self.student])
        steps = " and ".join(f"{stage.num_steps:,} of the {stage.name}" for stage in stages)
        return f"Steps: {steps}" + f", to be scaled to {self._minutes:g} min" * bool(self._minutes)

    def announce(self) -> None:
        for line in self.describe():
            log.info("%s", line)
        for warning in (*self.seen_images.warnings, *self._run.data.range_warnings):
            log.warning("%s", warning)

    def compile(self) -> None:
        """Compiles each stage's step and, under a time budget, times it."""
        stages = [self.student]
        if self.teacher:  # Uniform pseudo-labels stand in for the teacher's.
            rows, num_classes = self._run.data.split.unlabeled, len(self.student.class_names)
            uniform = np.broadcast_to(1 / num_classes, (len(rows), num_classes))
            student = with_pseudo_labels(self.student, PseudoLabels(rows, uniform, 0))
            stages = [self.teacher.stage, student] if self.teacher.stage else [student]
        for stage in stages:
            log.info("Compiling the %s's step.", stage.name)
            start = time.monotonic()
            timing = profile_step(stage, time_budget.timing_seconds(self._minutes))
            self._timed.append((stage._replace(setup_seconds=time.monotonic() - start), timing))

    def train(self) -> tuple[Classifier, RunInfo]:
        """Trains the stages that `compile` has prepared, and returns the student."""
        run, teacher, fields = self._run, self.teacher, dict(self._inherited)
        # A teacher that does not train goes first, and the student gets the time that is left.
        pseudo = teacher.pseudo_label() if teacher and not teacher.stage else None
        encoding_seconds = self._encode()
        seconds_spent = encoding_seconds + (pseudo.seconds if pseudo else 0)
        *teacher_stage, last = self._sized_stages(seconds_spent)
        setup_seconds = last.setup_seconds + encoding_seconds
        student = self.student._replace(num_steps=last.num_steps, setup_seconds=setup_seconds)
        if teacher:
            pseudo = pseudo or teacher.pseudo_label(*teacher_stage)
            fields |= self._save_and_score(pseudo)
            student = with_pseudo_labels(student, pseudo)
        model, state, probs = loop.train(self._initialized(student))
        if pseudo and probs is not None and student.spec.step.relabel_rate:
            relabeled = pseudo._replace(probabilities=probs[pseudo.rows])
            fields["relabeled_accuracy"] = relabeled.accuracy(run.data.dataset.train.labels)
        warnings = [*fields.pop("warnings", ()), *history.overfitting_warnings(state.history)]
        epoch_seconds = np.diff([0, *(epoch["seconds"] for epoch in state.history)])
        sources = [fields.pop("outside_data", ""), pseudo.outside_data if pseudo else ""]
        sources += [run.settings.data.extra] if student.extra else []
        pretrained_names = [model.name for model in self._sources if model.is_pretrained]
        return model, RunInfo(
            method=student.method_name,
            model=model.network.architecture,
            dataset=run.settings.data.name,
            uses_unlabeled=student.sampler.num_unlabeled > 0,
            adversarial_training=student.spec.method.adversarial,
            device=devices.describe(),
            train_seconds=(pseudo.seconds if pseudo else 0) + state.seconds,
            epoch_seconds=float(np.median(epoch_seconds)),
            best_epoch=state.best_epoch,
            validation_accuracy=state.history[state.best_epoch - 1]["val_natural"],
            validation_num_images=len(student.validation.labels),
            label_sources=run.data.label_sources or None,
            outside_data=_join_sources([*sources, *pretrained_names]),
            num_extra=len(student.extra.rows) if student.extra else None,
            unread_keys=unread_keys.find(run.settings),
            warnings=warnings,
            **run.data.counts,
            **fields,
        )

    def _start_from(self, parent: StoredRun) -> None:
        spec = self.student.spec
        start = warm_start.initial_variables(parent, spec.network, self._run.data)
        spec = dataclasses.replace(spec, loss=dataclasses.replace(spec.loss, epsilon_ramp=0.0))
        self.student = self.student._replace(spec=spec, start=start)
        self.seen_images = self.seen_images.union(parent.seen_images())
        outside_data = parent.info().without_paths().outside_data
        self._inherited = {"started_from": str(parent.workdir.root), "outside_data": outside_data}

    def _initialized(self, student: Stage) -> Stage:
        start, is_warm = time.monotonic(), bool(self._run.settings.train.start_from)
        fit = initialization.fit_distillation_head if is_warm else initialization.fit_pretrained
        student = fit(student)
        return student._replace(setup_seconds=student.setup_seconds + time.monotonic() - start)

    def _prepare_teacher(self, peers: Sequence[Path]) -> teachers.PreparedTeacher | None:
        run, settings, data = self._run, self._run.settings, self._run.data
        usual, given = self.student.spec.method.teacher, settings.data.pseudo_labels
        if not (usual and len(data.split.unlabeled)):
            if given:
                cause = "no image is unlabelled" if usual else f"{settings.method} takes none"
                raise UserError(f"data.pseudo_labels is given, but {cause}.")
            return None
        name, count = settings.teacher.method or usual, MAX_TEACHER_TEST_IMAGES
        inputs = teachers.TeacherInputs(
            train=teachers.Images(data.visible.images, data.originals),
            labels=data.visible.labels,
            known_labels=data.known_labels,
            rows=data.split.unlabeled,
            test=teachers.Images(data.test.images[:count], data.test_originals(count)),
            num_classes=len(data.class_names),
            seed=stage_seed(settings.seed, "teacher"),
            source=self._teacher_source(name),
            classifier=run.teacher,
            stage=lambda method: make_stage(
                "teacher", teacher_cache.as_teacher(settings, method), run
            ),
            encoder_dtype=self._encoder_dtype,
            first_copy=None if data.near_pairs is None else data.first_copy,
        )
        if run.workdir.pseudo_labels.exists():
            return teachers.from_file(run.workdir.pseudo_labels, inputs)
        if given:
            return teachers.from_file(files.run_path(given), inputs)
        shared = teacher_cache.find_labels(
            settings, data.fingerprint, peers, run.config.first_format
        )
        if shared:
            return teachers.from_file(shared, inputs)
        check_choice("teacher", name, teachers.TEACHERS)
        self._sources.insert(0, inputs.source)
        return teachers.TEACHERS[name](inputs)

    def _teacher_source(self, method: str) -> Source:
        run, name = self._run, self._run.settings.teacher.model
        if method in ("frozen", "classifier"):
            return run.source(name or DEFAULT_ENCODER, is_trained=True)
        return run.source(name or run.settings.model)

    def _encoder_source(self) -> Source:
        """The frozen teacher's encoder, or else the whole model that the student is cut from."""
        run, teacher = self._run, self._run.settings.teacher
        if teacher.method == "frozen":
            return self._teacher_source("frozen")
        student = run.source(run.settings.model)
        has_default = DEFAULT_ENCODER in (teacher.model, *run.config.revisions)
        return student if student.is_pretrained and not has_default else run.source(DEFAULT_ENCODER)

    def _prepare_distillation(self) -> pretrained.Encoder | None:
        if not self.student.spec.step.feature_distillation:
            return None
        self._sources.append(source := self._encoder_source())
        encoder = pretrained.load(source, self._encoder_dtype)
        shape = len(self.student.labels), encoder.network.config.hidden_size
        self.student = self.student._replace(teacher_features=np.zeros(shape, np.float16))
        return encoder

    def _encode(self) -> float:
        """Fills in the features to distil, which a frozen teacher has cached. Returns its time."""
        start, data, targets = time.monotonic(), self._run.data, self.student.teacher_features
        if self._encoder and targets is not None:
            rows = data.training_rows
            targets[rows] = features.encode(self._encoder, data.originals, rows)
            # Uncentred, they would reward a student that gives the same features for every image.
            targets -= targets[rows].mean(axis=0, dtype=np.float32)
        return time.monotonic() - start

    def _sized_stages(self, seconds_spent: float) -> list[Stage]:
        if not self._minutes:
            return [stage for stage, _ in self._timed]
        steps = time_budget.fit(self._timed, self._minutes, seconds_spent)
        if hosts.is_leader():
            files.write_json(self._run.workdir.steps, {"steps": steps})
        return [stage._replace(num_steps=steps[stage.name]) for stage, _ in self._timed]

    def _save_and_score(self, pseudo: PseudoLabels) -> dict[str, Any]:
        """No file is written twice, since the user may be filling in a table."""
        data, workdir = self._run.data, self._run.workdir
        if hosts.is_leader() and not workdir.pseudo_labels.exists():
            pseudo.save(workdir.pseudo_labels)
        names = data.class_names, data.dataset.file_names
        tables = {workdir.to_label: label_review.to_label(pseudo, *names)}
        if pseudo.check:
            doubtful = label_review.doubtful_labels(pseudo.check, data.known_labels, *names)
            tables[workdir.doubtful_labels] = doubtful
        if pseudo.outliers is not None:
            tables[workdir.outliers] = label_review.outliers(pseudo, *names)
        for path, table in tables.items():
            if hosts.is_leader() and not path.exists():  # Spreadsheets know UTF-8 by its BOM.
                files.write_bytes(path, table.encode("utf-8-sig"))
        fields = label_review.score(pseudo, data.known_labels)
        if warnings := label_review.outlier_warnings(pseudo):
            fields["warnings"] = [*fields.get("warnings", ()), *warnings]
        if (accuracy := pseudo.accuracy(data.dataset.train.labels)) is not None:
            log.info("The pseudo-labels are %.1f%% correct.", accuracy)
        return fields | {"pseudo_label_accuracy": accuracy}


def _join_sources(sources: Sequence[str | None]) -> str | None:
    """Returns each model or file once, by its public name. A source may itself be such a list."""
    names: list[str] = []
    for source in filter(None, sources):
        names += files.public_name(source).split(" and ")
    return " and ".join(dict.fromkeys(names)) or None
