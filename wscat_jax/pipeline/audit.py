"""Somebody else's model, read for the data that it is to be attacked on."""

import contextlib
import dataclasses
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

import jax
import numpy as np

from wscat_jax.data import cache
from wscat_jax.data.class_matching import is_by_name, stated_classes
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import DataContext, LoadMode
from wscat_jax.external import alternatives, fitting, loading, reading
from wscat_jax.external.alternatives import Answers, Variant
from wscat_jax.external.loading import ExternalModel
from wscat_jax.external.preprocessing import input_shape, resized
from wscat_jax.models import Classifier, model_file, resizing, source, state_dict, torch_import
from wscat_jax.models.architectures import SILU
from wscat_jax.pipeline import auto_config, outdated, resolve
from wscat_jax.pipeline.evaluated_model import EvaluatedModel
from wscat_jax.pipeline.resolved_run import Run
from wscat_jax.presets import AUTO
from wscat_jax.results import RunInfo
from wscat_jax.settings import ExperimentSettings
from wscat_jax.training import devices
from wscat_jax.utils import files, plugins
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import StoredConfig, Workdir

log = logging.getLogger(__name__)


def of_model(settings: ExperimentSettings, root: Path, name: str) -> EvaluatedModel:
    """Returns the classifier that --model names, with the test images as it takes them."""
    workdir = Workdir(root)
    stored = open_run(workdir).config if workdir.config.exists() else None
    origin = source.parse(name, stored.revisions if stored else {}, is_trained=True)
    settings = _with_stated_size(settings)
    if settings.data.resize and settings.data.image_size:
        raise UserError("data.resize and data.image_size both say how to resize. Keep one.")
    if len(settings.data.mean) != len(settings.data.std):
        raise UserError("data.mean and data.std must have equally many values.")
    model = loading.load(origin, settings.stated_normalisation)
    model = fitting.with_classes(model, settings.data.classes)
    on_refusal: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if stored and _is_same_audit(stored, origin, settings):
        on_refusal = outdated.removed_if_changed(workdir, model.logits_fn)

    with on_refusal:
        # The normalisation is for the model's channels, which need not be the data's.
        of_data = settings.updated({"data.mean": (), "data.std": ()})
        context = DataContext(class_names=model.class_names)
        data = resolve.load_data(of_data, root, load_mode=LoadMode.TEST, context=context)
        data.check_testable(is_external=True)
        side = settings.data.image_size
        model = fitting.with_resizing(model, data, settings.data.resize, side)
        model = fitting.with_logits(model, data)
        answers = fitting.check_reading(model, data, settings, is_teacher=False, of_test=True)
        images = _resized_for(model, origin, data)
        with plugins.reported_as_user_error(f"Cannot attack {model.name}", ""):
            batch = jax.ShapeDtypeStruct((2, *images.shape[1:]), np.float32)
            jax.eval_shape(jax.grad(lambda x: model.logits_fn(x).sum()), batch)

    backend = getattr(model.logits_fn, "callback_backend", None) or jax.default_backend()
    sizes = auto_config.external_test_sizes(images.shape[1:], backend)
    chosen = {key: size for key, size in sizes.items() if settings.values()[key] is AUTO}
    settings = settings.updated(chosen | {"eval.theory": False})
    run = _audit_run(settings, root, data, model.class_names)
    run = dataclasses.replace(run, data=dataclasses.replace(run.data, test_images=images))
    commit = origin.commit()
    run = run.recording(weights=origin.absolute, revisions={name: commit} if commit else {})
    info = _run_info(model.name, run, [model.describe()], answers.warnings)
    if backend not in ("cpu", jax.default_backend()):
        info = dataclasses.replace(info, device=f"PyTorch's {backend} device")
    return EvaluatedModel(run, model.logits_fn, info, is_external=True)


def of_checkpoint(settings: ExperimentSettings, root: Path, checkpoint: Path) -> EvaluatedModel:
    """Returns the model of the weights that --checkpoint names, and stores it in `root`."""
    settings = _with_stated_size(settings)
    if settings.data.resize not in ("", resizing.OWN):
        raise UserError("data.resize is for --model. With --checkpoint, give data.image_size.")
    stated = stated_classes(settings.data.classes)
    is_export = model_file.is_export(checkpoint)
    own_shape = model_file.image_shape(checkpoint) if is_export else ()
    context = DataContext(() if settings.data.image_size else own_shape, stated)
    data = resolve.load_data(settings, root, load_mode=LoadMode.KNOWN_CLASSES, context=context)
    data.check_testable(is_external=True)
    default = data.normalisation if data.mean or len(data.training_rows) else torch_import.CIFAR10
    mean, std = settings.stated_normalisation or (None, None)
    architecture = settings.model if "model" in settings.stated else None
    model, notes, guessed = torch_import.read(checkpoint, mean, std, architecture, default)
    network, shape = model.network, data.dataset.image_shape
    if len(network.mean) != shape[-1]:
        raise UserError(f"{checkpoint} has {len(network.mean)} channels, but the data {shape[-1]}.")
    weights = files.fingerprint(state_dict.to_state_dict(model.variables).values())
    if stated and len(stated) != len(model.class_names):
        raise UserError(
            f"{checkpoint} has {len(model.class_names)} classes, but data.classes {len(stated)}."
        )
    run = _audit_run(settings, root, data, stated or model.class_names).recording(weights=weights)
    means, stds = (", ".join(map("{:.4g}".format, part)) for part in (network.mean, network.std))
    notes.append(f"It is read as a {network.architecture}, with mean {means} and std {stds}.")

    declared = {"activation", "normalisation"} - set(guessed)
    if own_shape:
        declared.add("size")
    if is_export and is_by_name(model.class_names, data.class_names):
        declared.add("classes")
    warnings = list(_check_weights(checkpoint.name, model, run, declared).warnings)
    if own_shape not in ((), shape):  # The user has stated another size.
        warnings.append(f"The model was trained on images of {own_shape}, not {shape}.")
    info = _run_info(network.architecture, run, notes, warnings)
    with run.lock():
        run.register()
        run.save_model(model, info, run.data.seen_images)
    return EvaluatedModel.of_finished_run(run)


def _with_stated_size(settings: ExperimentSettings) -> ExperimentSettings:
    """Drops the sizes that a preset has for its student, which say nothing of another model."""
    side = settings.data.image_size if "data.image_size" in settings.stated else 0
    return settings.updated({"data.image_size": side, "num_blocks": settings.num_blocks or 0})


def _is_same_audit(
    stored: StoredConfig, origin: source.Source, settings: ExperimentSettings
) -> bool:
    """Says whether the stored audit had this model's name, and stated the same normalisation."""
    is_normalised_alike = stored.settings.stated_normalisation == settings.stated_normalisation
    return stored.weights == origin.absolute and is_normalised_alike


def _audit_run(
    settings: ExperimentSettings, root: Path, data: Data, class_names: Sequence[str]
) -> Run:
    """Returns the run of an audit, whose settings replace any that are stored in `root`."""
    run = resolve.with_data(settings, root, data, class_names)
    return dataclasses.replace(run, is_audit=True).recording(stated=sorted(settings.stated))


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


def _check_weights(name: str, model: Classifier, run: Run, declared: Collection[str]) -> Answers:
    """Checks how weights are read, on training images if it can. The file gives the `declared`."""
    data, network, labeled = run.data, model.network, run.data.split.labeled
    examples, rows = data.dataset.train, labeled
    if not len(labeled):
        examples, rows = data.test, np.arange(len(data.test.labels))
    shape = data.dataset.image_shape
    images, labels = examples.take(alternatives.sample(rows, shape, len(data.class_names)))

    stated = reading.stated_parts(run.settings, is_teacher=False)
    stated |= {"activation", "normalisation"} & set(declared)  # No flag overrides the file's own.
    normalisation, own = (network.mean, network.std), network.architecture
    parts = reading.describe(stated, declared, data.class_names, shape, normalisation)
    parts["activation"] = reading.activation(own, is_stated="activation" in stated)
    variants = [Variant(model, lambda: images)]
    if "activation" not in declared:
        other = own.removesuffix(SILU) if own.endswith(SILU) else own + SILU
        changed = dataclasses.replace(model, network=network.clone(architecture=other))
        variants.append(Variant(changed, lambda: images, {"activation": f"--config.model={other}"}))
    return alternatives.check(name, parts, variants, labels, data.class_names, normalisation)


def _run_info(model: str, run: Run, notes: list[str], warnings: Sequence[str]) -> RunInfo:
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
        num_labeled=run.data.num_labeled,
        num_unlabeled=run.data.num_unlabeled,
    )
