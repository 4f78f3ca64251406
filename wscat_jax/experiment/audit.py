"""Somebody else's weights, read for the data that they are to be attacked on."""

import logging
from pathlib import Path

from wscat_jax.experiment import audit_checks
from wscat_jax.experiment.setup import Run
from wscat_jax.models import Classifier, torch_import
from wscat_jax.results import RunInfo
from wscat_jax.training import devices
from wscat_jax.utils.errors import UserError, list_some

log = logging.getLogger(__name__)


def read(checkpoint: Path, run: Run, architecture: str | None) -> tuple[Classifier, RunInfo]:
    """The model, and what the results must say of how it was read."""
    data = run.data
    # CIFAR-10's config has a normalisation, but says nothing by it of a network that has another.
    is_given = data.mean and (data.mean, data.std) != torch_import.CIFAR10
    mean, std = (data.mean, data.std) if is_given else (None, None)
    model, notes, guessed = torch_import.read(
        checkpoint, mean, std, architecture, data.normalisation
    )
    network, names, shape = model.network, model.class_names, data.dataset.image_shape
    for what, in_model, in_data in (
        ("classes", len(names), len(data.class_names)),
        ("channels", len(network.mean), shape[-1]),
    ):
        if in_model != in_data:
            raise UserError(f"{checkpoint} has {in_model} {what}, but the data {in_data}.")
    warnings = []
    if model.image_shape not in ((), shape):
        warnings.append(f"The model was trained on images of {model.image_shape}, not {shape}.")
    numbers = tuple(map(str, range(len(names))))
    if names != data.class_names and numbers not in (names, data.class_names):
        warnings.append(
            f"The model's classes are {list_some(names)}, but the data's "
            f"{list_some(data.class_names)}."
        )
    means, stds = (", ".join(map("{:.4g}".format, part)) for part in (network.mean, network.std))
    notes.append(f"It is read as a {network.architecture}, with mean {means} and std {stds}.")
    log.info("%s", "\n".join(notes))
    warnings += audit_checks.warnings(model, guessed, data)
    for warning in warnings:
        log.warning("%s", warning)
    return model, RunInfo(
        method="external",
        model=network.architecture,
        dataset=run.settings.data.name,
        uses_unlabeled=False,
        adversarial_training=None,
        train_seconds=None,
        device=devices.describe(),
        reading=notes,
        warnings=warnings,
        **data.counts,
    )
