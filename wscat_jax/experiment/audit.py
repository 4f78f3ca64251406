"""Somebody else's model, read for the data that it is to be attacked on."""

import dataclasses
import logging
from pathlib import Path

import jax
import numpy as np

from wscat_jax.data import cache
from wscat_jax.data.class_matching import stated_classes
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import Known, Purpose
from wscat_jax.experiment import alternatives, auto_config, given_model, resolve
from wscat_jax.experiment.alternatives import Stated, Variant
from wscat_jax.experiment.migration import open_run
from wscat_jax.experiment.resolved_run import Run
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.experiment.write_results import Subject
from wscat_jax.models import Classifier, external, source, state_dict, torch_import
from wscat_jax.models.architectures import SILU
from wscat_jax.models.external import ExternalModel, Normalisation
from wscat_jax.presets import AUTO
from wscat_jax.results import RunInfo
from wscat_jax.settings import ExperimentSettings
from wscat_jax.teachers.classifier import input_shape, resized
from wscat_jax.training import devices
from wscat_jax.utils import files, plugins
from wscat_jax.utils.errors import UserError

log = logging.getLogger(__name__)


def of_model(
    settings: ExperimentSettings, root: Path, name: str, normalisation: Normalisation | None
) -> Subject:
    """The classifier that --model names, with the test images as it takes them."""
    workdir = Workdir(root)
    revisions = open_run(workdir).config.revisions if workdir.config.exists() else {}
    origin = source.parse(name, revisions, is_trained=True)
    model = given_model.with_classes(external.load(origin, normalisation), settings.data.classes)
    settings = auto_config.with_model_sizes(settings)
    known = Known(class_names=model.class_names)
    data = resolve.load_data(settings, root, purpose=Purpose.TEST, known=known)
    data.check_testable(is_external=True)
    if side := settings.data.image_size:
        channels = model.resizing.channels if model.resizing else data.dataset.image_shape[-1]
        model = model._replace(resizing=external.stretching(side, side, channels))
    model = given_model.with_logits(model, data)
    matched = data.with_classes(model.class_names)
    given_model.check_reading(
        model,
        matched,
        given_model.sample(model, matched, of_test=True),
        is_order_stated=bool(settings.data.classes),
        size_advice="--config.data.image_size={}",
    )
    images = _resized_for(model, origin, data)
    with plugins.reported_as_user_error(f"Cannot attack {model.name}", ""):
        batch = jax.ShapeDtypeStruct((2, *images.shape[1:]), np.float32)
        jax.eval_shape(jax.grad(lambda x: model.logits_fn(x).sum()), batch)
    backend = getattr(model.logits_fn, "callback_backend", None) or jax.default_backend()
    sizes = auto_config.external_test_sizes(images.shape[1:], backend)
    chosen = {key: size for key, size in sizes.items() if settings.values()[key] is AUTO}
    settings = settings.updated(chosen | {"eval.theory": False})
    run = resolve.with_data(settings, root, data, model.class_names)
    run = dataclasses.replace(run, data=dataclasses.replace(run.data, test_images=images))
    commit = origin.commit()
    run = run.recording(weights=origin.absolute, revisions={name: commit} if commit else {})
    info = _run_info(model.name, run, [model.describe()], [])
    if backend not in ("cpu", jax.default_backend()):
        info = dataclasses.replace(info, device=f"PyTorch's {backend} device")
    return Subject(run, model.logits_fn, info, is_external=True)


def of_checkpoint(
    settings: ExperimentSettings,
    root: Path,
    checkpoint: Path,
    architecture: str | None,
    normalisation: Normalisation | None,
) -> Subject:
    """The weights that --checkpoint names. They are stored as the work directory's model."""
    settings = auto_config.with_model_sizes(settings)
    stated = stated_classes(settings.data.classes)
    known = Known(class_names=stated)
    data = resolve.load_data(settings, root, purpose=Purpose.KNOWN_CLASSES, known=known)
    data.check_testable(is_external=True)
    default = data.normalisation if data.mean or len(data.training_rows) else torch_import.CIFAR10
    mean, std = normalisation or (None, None)
    model, notes, guessed = torch_import.read(checkpoint, mean, std, architecture, default)
    network, shape, warnings = model.network, data.dataset.image_shape, []
    if len(network.mean) != shape[-1]:
        raise UserError(f"{checkpoint} has {len(network.mean)} channels, but the data {shape[-1]}.")
    weights = files.fingerprint(state_dict.to_state_dict(model.variables).values())
    if stated and len(stated) != len(model.class_names):
        raise UserError(
            f"{checkpoint} has {len(model.class_names)} classes, but data.classes {len(stated)}."
        )
    run = resolve.with_data(settings, root, data, stated or model.class_names).recording(
        weights=weights
    )
    if model.image_shape not in ((), shape):
        warnings.append(f"The model was trained on images of {model.image_shape}, not {shape}.")
    means, stds = (", ".join(map("{:.4g}".format, part)) for part in (network.mean, network.std))
    notes.append(f"It is read as a {network.architecture}, with mean {means} and std {stds}.")
    if guessed:  # Otherwise it is one of our own exports, which state everything.
        is_normalisation_stated = bool(normalisation) or "normalisation" not in guessed
        choices = Stated(bool(architecture), is_normalisation_stated, bool(stated))
        _check_weights(checkpoint.name, model, run.data, choices)
    info = _run_info(network.architecture, run, notes, warnings)
    with run.lock():
        run.register()
        run.save_model(model, info, run.data.seen_images)
    return Subject.of(run)


def _resized_for(model: ExternalModel, origin: source.Source, data: Data) -> np.ndarray:
    originals = data.test_originals(len(data.test.labels))
    shape = input_shape(model, originals, data.dataset.image_shape[-1])

    def fill(folder: Path) -> None:
        images = resized(model, originals, shape)
        cache.write(folder / "images.npy", (len(originals), *shape), np.dtype(np.uint8), images)

    first = next(resized(model, originals[:1], shape))  # It shows any change in the resizing.
    state = model.describe(), files.fingerprint([data.test_hashes, first])
    (images,) = cache.arrays(f"test images of {origin.absolute}", state, ["images"], fill)
    return images


def _check_weights(name: str, model: Classifier, data: Data, stated: Stated) -> None:
    """Tries the other usual choices of what weights do not show, on training images if it can."""
    network, labeled = model.network, data.split.labeled
    examples, rows = (
        (data.dataset.train, labeled)
        if len(labeled)
        else (data.test, np.arange(len(data.test.labels)))
    )
    images, labels = examples.take(
        alternatives.sample(rows, data.dataset.image_shape, len(data.class_names))
    )
    own = network.architecture
    other = own.removesuffix(SILU) if own.endswith(SILU) else own + SILU
    changed = dataclasses.replace(model, network=network.clone(architecture=other))
    variants = {"": Variant(model, lambda: images)}
    variants[f"--config.model={other}"] = Variant(changed, lambda: images)
    normalisation = network.mean, network.std
    alternatives.check(name, variants, labels, data.class_names, normalisation, stated)


def _run_info(model: str, run: Run, notes: list[str], warnings: list[str]) -> RunInfo:
    notes = [*notes, run.data.class_matching]
    log.info("%s", "\n".join(notes))
    for warning in warnings:
        log.warning("%s", warning)
    return RunInfo(
        method="external",
        model=model,
        dataset=run.settings.data.name,
        uses_unlabeled=False,
        adversarial_training=None,
        train_seconds=None,
        device=devices.describe(),
        reading=notes,
        warnings=warnings,
        **run.data.counts,
    )
