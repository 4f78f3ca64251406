"""Builds the run of an audit, which is the evaluation of an external model.

`external/` loads and checks the model. This module adds the work directory, the settings of the
evaluation, and the record of how the model was read.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import jax

from wscat_jax import external
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import DataContext, LoadMode
from wscat_jax.external import checkpoint
from wscat_jax.models import source, state_dict
from wscat_jax.pipeline import auto_config, outdated, resolve
from wscat_jax.pipeline.evaluated_model import EvaluatedModel
from wscat_jax.pipeline.run import Run
from wscat_jax.presets import AUTO
from wscat_jax.results import RunInfo
from wscat_jax.settings import ExperimentSettings
from wscat_jax.training import devices
from wscat_jax.utils import files
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir
from wscat_jax.workdir.stored_config import StoredConfig

log = logging.getLogger(__name__)


def of_model(settings: ExperimentSettings, root: Path, name: str) -> EvaluatedModel:
    """Loads and checks the external model that --model names, and returns it ready to evaluate.

    The result has a new `Run`, whose test images are resized as the model takes them.

    If an earlier audit in `root` measured a model of this name, which has since changed and is now
    refused, then the results of that audit are removed.

    Args:
        settings: the settings of this command.
        root: the work directory.
        name: the value of --model, which is a factory, a folder or a name on the Hugging Face hub.
    """
    workdir = Workdir(root)
    stored = open_run(workdir).config if workdir.config.exists() else None
    model_source = source.parse(name, stored.revisions if stored else {}, is_trained=True)
    settings = _without_student_sizes(settings)

    def on_refusal(model: external.ExternalModel) -> contextlib.AbstractContextManager[None]:
        if stored and _is_same_audit(stored, model_source, settings):
            return outdated.removed_if_changed(workdir, model.logits_fn)
        return contextlib.nullcontext()

    load_data = functools.partial(_load_test_data, settings, root)
    checked = external.load_checked(
        model_source, settings, load_data, external.Role.AUDIT, on_refusal=on_refusal
    )
    model = checked.model
    assert checked.test_images is not None

    backend = getattr(model.logits_fn, "callback_backend", None) or jax.default_backend()
    eval_settings = _with_evaluation_keys(settings, checked.test_images.shape[1:], backend)
    run = _audit_run(eval_settings, root, checked.data, model.class_names)
    resized_data = dataclasses.replace(run.data, test_images=checked.test_images)
    run = dataclasses.replace(run, data=resized_data)
    commit = model_source.commit()
    run = run.with_config_fields(
        weights=model_source.absolute, revisions={name: commit} if commit else {}
    )

    info = _report_reading(model.name, run, [model.describe()], checked.warnings)
    if backend not in ("cpu", jax.default_backend()):
        info = dataclasses.replace(info, device=f"PyTorch's {backend} device")
    return EvaluatedModel(run, model.logits_fn, info, is_external=True)


def of_checkpoint(settings: ExperimentSettings, root: Path, path: Path) -> EvaluatedModel:
    """Returns the checked model of the weights that --checkpoint names, and stores it in `root`.

    The work directory then holds a finished run, as if the model had been trained there.
    """
    settings = _without_student_sizes(settings)

    def load_data(context: DataContext) -> Data:
        return resolve.load_data(settings, root, load_mode=LoadMode.KNOWN_CLASSES, context=context)

    loaded, data = checkpoint.load(path, settings, load_data)
    classifier = loaded.classifier
    fingerprint = files.fingerprint(state_dict.to_state_dict(classifier.variables).values())
    run = _audit_run(settings, root, data, loaded.class_names).with_config_fields(
        weights=fingerprint
    )
    warnings = checkpoint.check(loaded, run.data, run.settings)
    info = _report_reading(classifier.network.architecture, run, loaded.notes, warnings)
    with run.lock():
        run.register()
        run.save_model(classifier, info, run.data.seen_images)
    return EvaluatedModel.of_finished_run(run)


def _without_student_sizes(settings: ExperimentSettings) -> ExperimentSettings:
    """Returns the settings with 0 for an unstated `data.image_size` and an unset `num_blocks`.

    A preset's image size is meant for its student, and says nothing about an external model.
    """
    side = settings.data.image_size if "data.image_size" in settings.stated else 0
    return settings.updated({"data.image_size": side, "num_blocks": settings.num_blocks or 0})


def _load_test_data(settings: ExperimentSettings, root: Path, class_names: Sequence[str]) -> Data:
    """Returns the data on which to test a model that has these class names."""
    # The stated normalisation is for the model's channels, which need not be the data's.
    settings = settings.updated({"data.mean": (), "data.std": ()})
    context = DataContext(class_names=class_names)
    return resolve.load_data(settings, root, load_mode=LoadMode.TEST, context=context)


def _is_same_audit(
    stored: StoredConfig, model_source: source.Source, settings: ExperimentSettings
) -> bool:
    """Returns whether the stored audit had this model's name and the same stated normalisation."""
    is_normalised_alike = stored.settings.stated_normalisation == settings.stated_normalisation
    return stored.weights == model_source.absolute and is_normalised_alike


def _with_evaluation_keys(
    settings: ExperimentSettings, image_shape: tuple[int, ...], backend: str
) -> ExperimentSettings:
    """Returns the settings with the automatic numbers of test images chosen, and no theory.

    Args:
        settings: the settings of this command.
        image_shape: the (H, W, C) that the model takes.
        backend: the kind of device that runs the model, such as "cpu".
    """
    values = settings.values()
    sizes = auto_config.external_test_sizes(image_shape, backend)
    chosen = {key: size for key, size in sizes.items() if values[key] is AUTO}
    return settings.updated(chosen | {"eval.theory": False})


def _audit_run(
    settings: ExperimentSettings, root: Path, data: Data, class_names: Sequence[str]
) -> Run:
    """Returns the run of an audit, whose settings replace any that are stored in `root`."""
    run = resolve.with_data(settings, root, data, class_names)
    return dataclasses.replace(run, is_audit=True).with_config_fields(
        stated=sorted(settings.stated)
    )


def _report_reading(
    model_name: str, run: Run, notes: Sequence[str], warnings: Sequence[str]
) -> RunInfo:
    """Logs how the model was read and any warnings, and returns the record of both for the results.

    Args:
        model_name: the model's name in the results.
        run: the audit's run.
        notes: sentences on how the model was read. One on the matching of the classes is added.
        warnings: the doubts that the checks have left.
    """
    reading = [*notes, run.data.class_matching]
    log.info("%s", "\n".join(reading))
    for warning in warnings:
        log.warning("%s", warning)
    return RunInfo(
        method="external",
        model=model_name,
        dataset=run.settings.data.name,
        uses_unlabeled=False,
        adversarial_training=None,
        train_seconds=None,
        device=devices.describe(),
        reading=reading,
        warnings=warnings,
        num_labeled=run.data.num_labeled,
        num_unlabeled=run.data.num_unlabeled,
    )
