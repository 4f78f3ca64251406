"""Builds a stage of training, the teacher's or the student's, from a run's settings and data."""

import dataclasses
import functools
import math
from pathlib import Path

import jax
import numpy as np

from wscat_jax.data import extra, near_copies, splits
from wscat_jax.data.dataset import Examples
from wscat_jax.data.prepared import Data
from wscat_jax.evaluation.evaluator import validate
from wscat_jax.methods import registry
from wscat_jax.models import pretrained
from wscat_jax.models.classifier import AnyNetwork, build_network
from wscat_jax.models.network import Variables
from wscat_jax.models.source import Source
from wscat_jax.pipeline.resolved_run import Run
from wscat_jax.settings import ExperimentSettings
from wscat_jax.teachers.pseudo_labels import PseudoLabels
from wscat_jax.training import method_checks
from wscat_jax.training.input_pipeline import Sampler
from wscat_jax.training.stage import Stage
from wscat_jax.training.state import StepSpec
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError

PSEUDO_VALIDATION = 0.07  # The fraction to validate on, where there are no labels for that.


def make_stage(name: str, settings: ExperimentSettings, run: Run) -> Stage:
    """The checked stage. Under a time budget, it has the length that `steps.json` gives it."""
    data, workdir, train, (images, labels) = run.data, run.workdir, settings.train, run.data.visible
    method, seed = registry.find(settings.method), stage_seed(settings.seed, name)
    steps_per_epoch = math.ceil(len(data.training_rows) / train.batch_size)
    budgeted = files.read_json(workdir.steps)["steps"] if workdir.steps.exists() else {}
    network, start = _network(run.source(settings.model), settings.num_blocks, data)
    held_out = train.pseudo_validation if method.teacher else 0
    if not len(data.split.validation):
        held_out = held_out or PSEUDO_VALIDATION
    unlabeled = splits.without_fraction(
        data.split.unlabeled, held_out, seed, data.first_copy, data.near_pairs
    )
    if not len(data.split.validation) and len(unlabeled) == len(data.split.unlabeled):
        raise UserError(
            f"{len(data.training_rows)} images are too few to train and validate on. Put more in "
            "unlabeled/."
        )
    more = _extra(settings, data, np.concatenate([data.split.labeled, unlabeled]))
    streams = bool(more) or images.nbytes > settings.data.device_gib * 2**30
    spec = dataclasses.replace(StepSpec.of(network, method, settings), streams=streams)
    sampler = Sampler(
        data.split.labeled,
        unlabeled,
        batch_size=train.batch_size,
        unlabeled_fraction=train.unlabeled_share if method.teacher or method.uses_unlabeled else 0,
        seed=seed,
        extra=len(images) + more.rows if more else None,
        extra_fraction=train.extra_share,
    )
    stage = Stage(
        name=name,
        method_name=settings.method,
        spec=spec,
        sampler=sampler,
        num_steps=budgeted.get(name, train.epochs * steps_per_epoch),
        steps_per_epoch=steps_per_epoch,
        seed=seed,
        images=images,
        labels=labels,
        class_names=data.class_names,
        validation=data.validation,
        validate=functools.partial(
            validate,
            threat=run.threat if method.adversarial else None,
            seed=seed,
            batch_size=train.batch_size // jax.process_count(),
        ),
        validate_every=train.validate_every,
        later_margin=train.later_margin,
        paths=workdir.stage_paths(name),
        start=start,
        extra=more,
    )
    stage.check()
    if settings.method not in registry.METHODS:
        method_checks.check(stage, with_options=not workdir.config.exists())  # A run may resume.
    return stage


def extra_fingerprint(settings: ExperimentSettings) -> str | None:
    """Returns the fingerprint of `data.extra` for `config.json`, or None if the run takes none."""
    path = _extra_path(settings)
    return extra.fingerprint(path) if path else None


def _extra_path(settings: ExperimentSettings) -> Path | None:
    """Returns the file of `data.extra`, if the run's batches take any of its images."""
    if settings.data.extra and settings.train.extra_share:
        return files.run_path(settings.data.extra)
    return None


def _extra(settings: ExperimentSettings, data: Data, trained_on: np.ndarray) -> extra.Extra | None:
    """Returns the images of `data.extra`, less the copies of any row that is not `trained_on`."""
    path = _extra_path(settings)
    if not path:
        return None
    is_held_out = ~np.isin(data.pixel_hashes, data.pixel_hashes[trained_on])
    judge = near_copies.Judge(data.thumbnails)
    is_near = functools.partial(judge.has_copy, references=data.thumbnails[is_held_out])
    return extra.load(
        path,
        data.dataset.image_shape,
        len(data.class_names),
        data.pixel_hashes[is_held_out],
        class_names=data.class_names,
        is_near_held_out=None if data.near_pairs is None else is_near,
    )


def _network(source: Source, num_blocks: int, data: Data) -> tuple[AnyNetwork, Variables | None]:
    """The network and, if it is pretrained, its first variables."""
    name, num_classes, shape = source.name, len(data.class_names), data.dataset.image_shape
    if source.is_pretrained:
        return pretrained.for_finetuning(source, num_classes, shape, num_blocks)
    if num_blocks:
        raise UserError(f"num_blocks is for a pretrained model, and {name} is none. Leave it out.")
    return build_network(name, num_classes, data.normalisation, shape), None


def stage_seed(seed: int, name: str) -> int:
    """The student starts from other weights than its teacher, and sees other batches."""
    return int(np.random.SeedSequence([seed, name == "teacher"]).generate_state(1)[0])


def with_pseudo_labels(student: Stage, pseudo: PseudoLabels) -> Stage:
    """Fixed hard pseudo-labels simply join the labels. Others stay probabilities."""
    held_out, settings = ~np.isin(pseudo.rows, student.sampler.unlabeled), student.spec.step
    if held_out.any():
        more = student.images[pseudo.rows[held_out]], pseudo.labels[held_out]
        both = map(np.concatenate, zip(student.validation, more, strict=True))
        student = student._replace(validation=Examples(*both))
    if settings.soft_labels or settings.relabel_rate:
        probs = np.zeros((len(student.labels), len(student.class_names)), np.float32)
        probs[pseudo.rows] = pseudo.softened(settings.label_temperature)
        return student._replace(pseudo_label_probs=probs)
    labels = student.labels.copy()
    labels[pseudo.rows] = pseudo.labels
    return student._replace(labels=labels)
