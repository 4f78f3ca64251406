"""Somebody else's model, read for the data that it is to be attacked on."""

import dataclasses
import logging
from collections.abc import Collection
from pathlib import Path

import jax
import numpy as np
from jax.tree_util import Partial

from wscat_jax.attacks.tracing import LogitsFn
from wscat_jax.data import cache
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import Purpose
from wscat_jax.evaluation import model_check
from wscat_jax.experiment import auto_config, resolve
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
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError

HELD_OUT = (
    "The data has no test images of its own, so some were held out of its labelled ones. If the "
    "model was trained on those, that flatters the figures. Put others in test/CLASS/."
)

log = logging.getLogger(__name__)


def of_model(
    settings: ExperimentSettings, root: Path, name: str, normalisation: Normalisation | None
) -> Subject:
    """The classifier that --model names, with the test images as it takes them."""
    workdir = Workdir(root)
    revisions = open_run(workdir).config.revisions if workdir.config.exists() else {}
    origin = source.parse(name, revisions, is_trained=True)
    model, settings = external.load(origin, normalisation), auto_config.with_model_sizes(settings)
    if settings.data.image_size and model.resizing:
        raise UserError(f"{name} resizes the images itself. Leave out data.image_size.")
    data = resolve.load_data(settings, root, purpose=Purpose.TEST)
    images = data.test.images if settings.data.image_size else _resized_for(model, origin, data)
    backend = getattr(model.logits_fn, "callback_backend", None) or jax.default_backend()
    sizes = auto_config.external_test_sizes(images.shape[1:], backend)
    chosen = {key: size for key, size in sizes.items() if settings.values()[key] is AUTO}
    settings = settings.updated(chosen | {"eval.theory": False})
    run = resolve.with_data(settings, root, data, model.class_names(images.shape[1:]))
    run = dataclasses.replace(run, data=dataclasses.replace(run.data, test_images=images))
    commit = origin.commit()
    run = run.recording(weights=origin.absolute, revisions={name: commit} if commit else {})
    info = _run_info(name, run, [model.describe()], [HELD_OUT] * data.is_test_held_out)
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
    data = resolve.load_data(settings, root, purpose=Purpose.KNOWN_CLASSES)
    default = data.normalisation if data.mean or len(data.training_rows) else torch_import.CIFAR10
    mean, std = normalisation or (None, None)
    model, notes, guessed = torch_import.read(checkpoint, mean, std, architecture, default)
    network, shape, warnings = model.network, data.dataset.image_shape, []
    if len(network.mean) != shape[-1]:
        raise UserError(f"{checkpoint} has {len(network.mean)} channels, but the data {shape[-1]}.")
    weights = files.fingerprint(state_dict.to_state_dict(model.variables).values())
    run = resolve.with_data(settings, root, data, model.class_names).recording(weights=weights)
    if model.image_shape not in ((), shape):
        warnings.append(f"The model was trained on images of {model.image_shape}, not {shape}.")
    means, stds = (", ".join(map("{:.4g}".format, part)) for part in (network.mean, network.std))
    notes.append(f"It is read as a {network.architecture}, with mean {means} and std {stds}.")
    if len(data.split.labeled):
        description = f"a {network.architecture} with the std {network.std}"
        found = model_check.check_alternatives(
            model, description, alternatives(model, guessed), data.dataset.train, data.split.labeled
        )
        warnings += [finding.message for finding in found]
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


def alternatives(model: Classifier, guessed: Collection[str]) -> dict[str, LogitsFn]:
    """The model under the other usual choices of what its weights do not show, by their flags."""
    network = model.network
    name, channels = network.architecture, len(network.mean)
    names, normalisations = [name], [current := (network.mean, network.std)]
    if "activation" in guessed:
        names.append(name.removesuffix(SILU) if name.endswith(SILU) else name + SILU)
    if "normalisation" in guessed:
        normalisations += [((m,) * channels, (s,) * channels) for m, s in ((0.0, 1.0), (0.5, 0.5))]
        if channels == 3:
            normalisations += [torch_import.CIFAR10, torch_import.DEEPMIND_NORMALISATION[10]]
    found: dict[str, LogitsFn] = {}
    for architecture in names:
        variant = dataclasses.replace(model, network=network.clone(architecture=architecture))
        for other in normalisations:
            means, stds = (",".join(map("{:g}".format, part)) for part in other)
            flags = [f"--config.model={architecture}"] * (architecture != name)
            flags += [f"--config.data.mean={means} --config.data.std={stds}"] * (other != current)
            if flags:
                found[" ".join(flags)] = Partial(
                    _renormalised, variant, *np.array(other, np.float32)
                )
    return found


def _renormalised(model: Classifier, mean: jax.Array, std: jax.Array, x: jax.Array) -> jax.Array:
    """The images are moved, since other constants in the network would be compiled anew."""
    moved = (x - mean) / std * np.array(model.network.std) + np.array(model.network.mean)
    return model.logits_and_features(moved)[0]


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
