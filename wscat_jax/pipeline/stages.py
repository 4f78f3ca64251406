"""Builds a stage of training, the teacher's or the student's, from a run's settings and data."""

import dataclasses
import functools
import math
from pathlib import Path

import jax
import numpy as np

from wscat_jax.data import extra, near_copies, splits
from wscat_jax.data.dataset import UNLABELED, Examples
from wscat_jax.data.prepared import Data
from wscat_jax.data.views import Views
from wscat_jax.evaluation.evaluator import validate
from wscat_jax.methods import Method, registry
from wscat_jax.models import pretrained
from wscat_jax.models.classifier import AnyNetwork, build_network
from wscat_jax.models.network import Variables
from wscat_jax.models.source import Source
from wscat_jax.pipeline import warm_start
from wscat_jax.pipeline.run import Run
from wscat_jax.settings import ExperimentSettings
from wscat_jax.teachers.pseudo_labels import PseudoLabels
from wscat_jax.training import method_checks
from wscat_jax.training.input_pipeline import Sampler
from wscat_jax.training.stage import Stage, Targets
from wscat_jax.training.state import StepSpec
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.stored_run import StoredRun

PSEUDO_VALIDATION = 0.07  # The fraction to validate on, where there are no labels for that.
MAX_VIEWS_GIB = 32


def make_stage(
    name: str, settings: ExperimentSettings, run: Run, parent: StoredRun | None = None
) -> Stage:
    """Builds a stage of the run's training, and refuses one that could not train.

    Args:
        name: "teacher" or "student".
        settings: the settings that this stage trains by. A teacher's differ from the run's.
        run: gives the data and the work directory.
        parent: a finished run whose weights the stage starts from.
    """
    data, train = run.data, settings.train
    images = data.visible.images
    method = registry.find(settings.method)
    seed = stage_seed(settings.seed, name)

    network, initial_variables = _network(run.source(settings.model), settings.num_blocks, data)
    if parent:
        initial_variables = warm_start.initial_variables(parent, network, data)
        settings = settings.updated({"train.epsilon_ramp": 0.0})  # Its weights need no easing in.

    unlabeled = _unlabeled_rows_to_train_on(settings, method, data, seed)
    trained_on = np.concatenate([data.split.labeled, unlabeled])
    views = _views(settings, method, data, trained_on, seed)
    end_of_views = len(images) + (len(views) if views else 0)
    extra_images = _load_extra(settings, data, trained_on)
    sampler = Sampler(
        data.split.labeled,
        np.concatenate([unlabeled, np.arange(len(images), end_of_views)]),
        batch_size=train.batch_size,
        unlabeled_fraction=train.unlabeled_share if method.teacher or method.uses_unlabeled else 0,
        seed=seed,
        extra=end_of_views + extra_images.rows if extra_images else None,
        extra_fraction=train.extra_share,
    )
    streams = bool(views or extra_images) or images.nbytes > settings.data.device_gib * 2**30

    steps_per_epoch = math.ceil(len(data.training_rows) / train.batch_size)
    planned_steps = train.epochs * steps_per_epoch
    if run.workdir.steps.exists():  # An earlier command has shared out a time budget.
        planned_steps = files.read_json(run.workdir.steps)["steps"].get(name, planned_steps)

    stage = Stage(
        name=name,
        method_name=settings.method,
        spec=dataclasses.replace(StepSpec.of(network, method, settings), streams=streams),
        sampler=sampler,
        planned_steps=planned_steps,
        steps_per_epoch=steps_per_epoch,
        seed=seed,
        images=images,
        class_names=data.class_names,
        validate=functools.partial(
            validate,
            threat=run.threat if method.adversarial else None,
            seed=seed,
            batch_size=train.batch_size // jax.process_count(),
        ),
        validate_every=train.validate_every,
        later_margin=train.later_margin,
        paths=run.workdir.stage_paths(name),
        views=views,
        extra=extra_images,
        initial_variables=initial_variables,
        is_warm_start=parent is not None,
    )
    stage.check()
    if settings.method not in registry.METHODS:
        method_checks.check(stage, is_new_run=not run.workdir.config.exists())
    return stage


def _unlabeled_rows_to_train_on(
    settings: ExperimentSettings, method: Method, data: Data, seed: int
) -> np.ndarray:
    """Returns the unlabelled rows, less those that validate the stage by their pseudo-labels."""
    has_validation_labels = len(data.split.validation) > 0
    held_out_fraction = settings.train.pseudo_validation if method.teacher else 0
    if not has_validation_labels and not held_out_fraction:
        held_out_fraction = PSEUDO_VALIDATION
    rows = splits.without_validation_share(
        data.split.unlabeled, held_out_fraction, seed, data.first_copy, data.near_pairs
    )
    if not has_validation_labels and len(rows) == len(data.split.unlabeled):
        raise UserError(
            f"{len(data.training_rows)} images are too few to train and validate on. Put more in "
            "unlabeled/."
        )
    return rows


def _views(
    settings: ExperimentSettings, method: Method, data: Data, trained_on: np.ndarray, seed: int
) -> Views | None:
    """Returns the views of the rows `trained_on`, or None if the stage has none.

    Without a teacher to label them there are none, and a stated `data.num_views` is refused.
    """
    count, shape = settings.data.num_views, data.dataset.image_shape
    if not count:
        return None
    if not method.teacher or settings.data.pseudo_labels:
        if "data.num_views" not in settings.stated:  # It came from the run that this starts from.
            return None
        cause = f"{settings.method} has none"
        if method.teacher:
            cause = "data.pseudo_labels replaces it"
        raise UserError(f"Views need a teacher to label them, but {cause}. Set data.num_views=0.")
    gib = count * math.prod(shape) / 2**30
    if gib > MAX_VIEWS_GIB:
        raise UserError(
            f"{count:,} views would take {gib:.0f} GiB of memory, and the limit is "
            f"{MAX_VIEWS_GIB}. Lower data.num_views."
        )
    return Views(data.originals, trained_on, count, shape, seed)


def extra_fingerprint(settings: ExperimentSettings) -> str | None:
    """Returns the fingerprint of `data.extra` for `config.json`, or None if the run takes none."""
    path = _extra_path(settings)
    return extra.fingerprint(path) if path else None


def _extra_path(settings: ExperimentSettings) -> Path | None:
    """Returns the file of `data.extra`, if the run's batches take any of its images."""
    if settings.data.extra and settings.train.extra_share:
        return files.run_path(settings.data.extra)
    return None


def _load_extra(
    settings: ExperimentSettings, data: Data, trained_on: np.ndarray
) -> extra.Extra | None:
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
    """Returns the network for the data, and its pretrained weights if it has any."""
    num_classes, shape = len(data.class_names), data.dataset.image_shape
    if source.is_pretrained:
        return pretrained.for_finetuning(source, num_classes, shape, num_blocks)
    if num_blocks:
        raise UserError(
            f"num_blocks is for a pretrained model, and {source.name} is not pretrained. Leave "
            "num_blocks out."
        )
    return build_network(source.name, num_classes, data.normalisation, shape), None


def stage_seed(seed: int, name: str) -> int:
    """Derives the seed of the stage called `name` from the run's `seed`.

    The student thus starts from other weights than its teacher, and sees other batches.
    """
    return int(np.random.SeedSequence([seed, name == "teacher"]).generate_state(1)[0])


def labeled_targets(data: Data) -> Targets:
    """Returns the targets that exist without a teacher: the labels that training may see."""
    return Targets(data.visible.labels, data.validation)


def with_pseudo_labels(targets: Targets, pseudo: PseudoLabels, student: Stage) -> Targets:
    """Returns the student's `targets` with the teacher's pseudo-labels added.

    Hard pseudo-labels that never change simply join the labels. Others stay probabilities. The
    pseudo-labelled images that the student does not train on join its validation images. The
    targets of any views follow those of the training images.
    """
    is_held_out = ~np.isin(pseudo.rows, student.sampler.unlabeled)
    if is_held_out.any():
        validation = Examples(
            np.concatenate([targets.validation.images, student.images[pseudo.rows[is_held_out]]]),
            np.concatenate([targets.validation.labels, pseudo.labels[is_held_out]]),
        )
        targets = targets._replace(validation=validation)
    step = student.spec.step
    labels = np.pad(targets.labels, (0, student.num_views), constant_values=UNLABELED)
    pseudo = pseudo.with_views_as_rows(first_row=len(student.images))
    if step.soft_labels or step.relabel_rate:
        probs = np.zeros((len(labels), len(student.class_names)), np.float32)
        probs[pseudo.rows] = pseudo.softened(step.label_temperature)
        return targets._replace(labels=labels, pseudo_label_probs=probs)
    labels[pseudo.rows] = pseudo.labels
    return targets._replace(labels=labels)
