"""Somebody else's model, read for the data that it is to be attacked on."""

import dataclasses
import logging
from collections.abc import Collection
from pathlib import Path

import jax
import numpy as np
from jax.tree_util import Partial

from wscat_jax.attacks.tracing import LogitsFn
from wscat_jax.config import as_stored
from wscat_jax.data import cache
from wscat_jax.data.prepared import Data
from wscat_jax.evaluation import model_check
from wscat_jax.experiment import auto_config
from wscat_jax.experiment.setup import Run
from wscat_jax.models import Classifier, external, hub, torch_import
from wscat_jax.models.architectures import SILU
from wscat_jax.models.external import ExternalModel, Normalisation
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


def read_model(
    name: str, settings: ExperimentSettings, root: Path, normalisation: Normalisation | None
) -> tuple[Run, LogitsFn, RunInfo]:
    """The model that --model names, and a run whose test images are as that model takes them."""
    model = external.load(name, normalisation)
    if settings.data.image_size and model.resizing:
        raise UserError(f"{name} resizes the images itself. Leave out data.image_size.")
    run = Run(settings, root, needs_labels=False, only_test=True)
    data = run.data if settings.data.image_size else _resized_for(model, run.data)
    shape = data.test.images.shape[1:]
    run.data = data = data.with_classes(model.class_names(shape))
    backend = getattr(model.logits_fn, "callback_backend", jax.default_backend())
    sizes = auto_config.external_test_sizes(shape, backend)
    chosen = {key: size for key, size in sizes.items() if settings.values()[key] is None}
    run.settings = ExperimentSettings.of(run.settings.values() | chosen | {"eval.theory": False})
    config = run.stored.config if run.workdir.config.exists() else as_stored(run.settings)
    run.stored = run.stored._replace(config=config, weights=hub.absolute(name))
    info = _run_info(name, run, [model.describe()], [HELD_OUT] * bool(len(data.split.test)))
    if backend not in ("cpu", jax.default_backend()):
        info = dataclasses.replace(info, device=f"PyTorch's {backend} device")
    return run, model.logits_fn, info


def _resized_for(model: ExternalModel, data: Data) -> Data:
    originals = data.test_originals(len(data.test.labels))
    shape = input_shape(model, originals, data.dataset.image_shape[-1])

    def fill(folder: Path) -> None:
        images = resized(model, originals, shape)
        cache.write(folder / "images.npy", (len(originals), *shape), np.dtype(np.uint8), images)

    first = next(resized(model, originals[:1], shape))  # It shows any change in the resizing.
    state = model.describe(), files.fingerprint([data.test_hashes, first])
    (images,) = cache.arrays(f"test images of {hub.absolute(model.name)}", state, ["images"], fill)
    return dataclasses.replace(data, test_images=images)


def read_checkpoint(
    checkpoint: Path, run: Run, architecture: str | None, normalisation: Normalisation | None
) -> tuple[Classifier, RunInfo]:
    """The model, and what the results must say of how it was read."""
    data, shape = run.data, run.data.dataset.image_shape
    default = data.normalisation if len(data.training_rows) else torch_import.CIFAR10
    mean, std = normalisation or (None, None)
    model, notes, guessed = torch_import.read(checkpoint, mean, std, architecture, default)
    network = model.network
    if len(network.mean) != shape[-1]:
        raise UserError(f"{checkpoint} has {len(network.mean)} channels, but the data {shape[-1]}.")
    run.match_classes(model.class_names)
    warnings = []
    if model.image_shape not in ((), shape):
        warnings.append(f"The model was trained on images of {model.image_shape}, not {shape}.")
    means, stds = (", ".join(map("{:.4g}".format, part)) for part in (network.mean, network.std))
    notes.append(f"It is read as a {network.architecture}, with mean {means} and std {stds}.")
    if len(data.split.labeled):
        description = f"a {network.architecture} with the std {network.std}"
        others, train = alternatives(model, guessed), data.dataset.train
        found = model_check.check_alternatives(
            model, description, others, train, data.split.labeled
        )
        warnings += [finding.message for finding in found]
    return model, _run_info(network.architecture, run, notes, warnings)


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
                found[" ".join(flags)] = Partial(_renormalised, variant, *np.float32(other))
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
