"""Builds a stage of training, the teacher's or the student's, from a run's settings and data."""

import dataclasses
import functools
import math

import jax
import numpy as np

from wscat_jax.data import splits
from wscat_jax.data.dataset import Examples
from wscat_jax.data.prepared import Data
from wscat_jax.evaluation.evaluator import validate
from wscat_jax.experiment.setup import Run
from wscat_jax.methods import registry
from wscat_jax.models import hub, pretrained
from wscat_jax.models.classifier import AnyNetwork, build_network
from wscat_jax.models.network import Variables
from wscat_jax.settings import ExperimentSettings, RunSettings
from wscat_jax.teachers.pseudo_labels import PseudoLabels
from wscat_jax.training import method_checks
from wscat_jax.training.input_pipeline import Sampler
from wscat_jax.training.stage import Stage
from wscat_jax.training.state import StepSpec
from wscat_jax.utils import files, keys
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.plugins import is_plugin

PSEUDO_VALIDATION = 0.07  # The fraction to validate on, where there are no labels for that.


def make_stage(name: str, settings: ExperimentSettings, run: Run) -> Stage:
    """The checked stage. Under a time budget, it has the length that `steps.json` gives it."""
    data, workdir, loop, (images, labels) = run.data, run.workdir, settings.loop, run.data.visible
    method, seed = registry.find(settings.run.method), stage_seed(settings.run.seed, name)
    own = keys.build(method.settings, settings.method_settings) if method.settings else None
    steps_per_epoch = math.ceil(len(data.training_rows) / loop.batch_size)
    budgeted = files.read_json(workdir.steps)["steps"] if workdir.steps.exists() else {}
    network, start = _network(settings.run, data)
    spec = StepSpec(
        network=network,
        method=method,
        loss=dataclasses.replace(settings.loss, own=own),
        step=settings.step,
        streams=images.nbytes > loop.device_gib * 2**30,
    )
    held_out = loop.pseudo_validation if method.teacher else 0
    if not len(data.split.validation):
        held_out = held_out or PSEUDO_VALIDATION
    unlabeled = splits.without_fraction(data.split.unlabeled, held_out, seed, data.first_copy)
    if not len(data.split.validation) and len(unlabeled) == len(data.split.unlabeled):
        raise UserError(
            f"{len(data.training_rows)} images are too few to train and validate on. Put more in "
            "unlabeled/."
        )
    sampler = Sampler(
        data.split.labeled,
        unlabeled,
        batch_size=loop.batch_size,
        unlabeled_fraction=loop.unlabeled_share if method.teacher or method.uses_unlabeled else 0,
        seed=seed,
    )
    stage = Stage(
        name=name,
        method_name=settings.run.method,
        spec=spec,
        sampler=sampler,
        num_steps=budgeted.get(name, loop.epochs * steps_per_epoch),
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
            batch_size=loop.batch_size // jax.process_count(),
        ),
        validate_every=loop.validate_every,
        later_margin=loop.later_margin,
        paths=workdir.stage_paths(name),
        start=start,
    )
    stage.check()
    if is_plugin(stage.method_name) or settings.loss.weight_perturbation:
        method_checks.check(stage, with_options=not workdir.config.exists())  # A run may resume.
    return stage


def _network(settings: RunSettings, data: Data) -> tuple[AnyNetwork, Variables | None]:
    """The network and, if it is pretrained, its first variables."""
    name, num_classes, shape = settings.model, len(data.class_names), data.dataset.image_shape
    if hub.is_pretrained(name):
        return pretrained.for_finetuning(name, num_classes, shape, settings.num_blocks)
    if settings.num_blocks:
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
