"""Reads the weights that --checkpoint names into a network of our own, and checks the reading."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wscat_jax.data.class_matching import all_match_by_name, stated_classes
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import DataContext
from wscat_jax.external import assumptions, verdict
from wscat_jax.external.alternatives import Variant
from wscat_jax.external.assumptions import Aspect
from wscat_jax.external.loading import describe_normalisation
from wscat_jax.models import Classifier, model_file, resizing, torch_import
from wscat_jax.models.architectures import SILU
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils.errors import UserError


class Checkpoint(NamedTuple):
    """A file of weights that has been read, and has yet to be checked.

    Attributes:
        name: the file's name, for messages.
        classifier: the network with the file's weights.
        class_names: the class of each logit, from `data.classes` or else from the classifier.
        trained_shape: the (H, W, C) that it was trained on, or () if the file does not say.
        declared: the aspects of the model that the file itself gives.
        notes: sentences that tell the user how the file was read.
    """

    name: str
    classifier: Classifier
    class_names: Sequence[str]
    trained_shape: tuple[int, ...]
    declared: frozenset[Aspect]
    notes: list[str]


def load(
    path: Path, settings: ExperimentSettings, load_data: Callable[[DataContext], Data]
) -> tuple[Checkpoint, Data]:
    """Returns the model in a file of weights and the data to test it on, unless they do not fit.

    Args:
        path: a PyTorch state dict of a WideResNet or a ResNet, or a model that wscat-jax wrote.
        settings: hold the architecture, classes, size and normalisation that the user has stated.
        load_data: returns the data, given the model's image shape and class names where known.
    """
    if settings.data.resize not in ("", resizing.OWN):
        raise UserError("data.resize is for --model. With --checkpoint, give data.image_size.")
    stated_names = stated_classes(settings.data.classes)
    is_export = model_file.is_export(path)
    trained_shape = model_file.image_shape(path) if is_export else ()
    wanted_shape = () if settings.data.image_size else trained_shape
    data = load_data(DataContext(shape=wanted_shape, class_names=stated_names))
    data.check_testable(is_external=True)

    imported = _import_weights(path, settings, data)
    classifier = imported.classifier
    _check_fits(path, classifier, data, stated_names)
    declared = set()
    if imported.declares_activation:
        declared.add(Aspect.ACTIVATION)
    if imported.declares_normalisation:
        declared.add(Aspect.NORMALISATION)
    if trained_shape:
        declared.add(Aspect.SIZE)
    if is_export and all_match_by_name(classifier.class_names, data.class_names):
        declared.add(Aspect.CLASSES)

    network = classifier.network
    normalisation = describe_normalisation((network.mean, network.std))
    checkpoint = Checkpoint(
        name=path.name,
        classifier=classifier,
        class_names=stated_names or classifier.class_names,
        trained_shape=trained_shape,
        declared=frozenset(declared),
        notes=[*imported.notes, f"It is read as a {network.architecture}, with {normalisation}."],
    )
    return checkpoint, data


def check(checkpoint: Checkpoint, data: Data, settings: ExperimentSettings) -> list[str]:
    """Refuses weights that may be read wrongly, and otherwise returns any warnings about them.

    Args:
        checkpoint: the weights, as `load` returns them.
        data: the data, whose labels number the model's logits.
        settings: say which aspects of the model the user has stated.
    """
    classifier = checkpoint.classifier
    network = classifier.network
    normalisation = network.mean, network.std
    shape = data.dataset.image_shape
    images, labels = _sample_images(data)

    stated = assumptions.stated_aspects(settings, is_teacher=False)
    # No flag overrides the file's own activation or normalisation, so these are beyond doubt.
    stated |= checkpoint.declared & {Aspect.ACTIVATION, Aspect.NORMALISATION}
    assumed = assumptions.about_classes_and_preprocessing(
        stated, checkpoint.declared, data.class_names, shape, normalisation
    )
    assumed[Aspect.ACTIVATION] = assumptions.about_activation(
        network.architecture, is_stated=Aspect.ACTIVATION in stated
    )
    variants = [Variant(classifier, lambda: images)]
    if Aspect.ACTIVATION not in checkpoint.declared:
        variants.append(_with_other_activation(classifier, images))
    passed = verdict.judge(
        checkpoint.name, assumed, variants, labels, data.class_names, normalisation
    )

    warnings = list(passed.warnings)
    trained_shape = checkpoint.trained_shape
    if trained_shape and trained_shape != shape:  # The user has stated another size.
        warnings.append(f"The model was trained on images of {trained_shape}, not {shape}.")
    return warnings


def _import_weights(
    path: Path, settings: ExperimentSettings, data: Data
) -> torch_import.ImportedModel:
    """Reads the file, with the architecture and normalisation that the user has stated.

    The normalisation to fall back on is the data's, or CIFAR-10's if the data has none.
    """
    has_normalisation = bool(data.mean) or len(data.training_rows) > 0
    default = data.normalisation if has_normalisation else torch_import.CIFAR10
    mean, std = settings.stated_normalisation or (None, None)
    architecture = settings.model if "model" in settings.stated else None
    return torch_import.read(path, mean, std, architecture, default)


def _check_fits(
    path: Path, classifier: Classifier, data: Data, stated_names: Sequence[str]
) -> None:
    """Refuses a model with other channels than the data, or another class count than is stated."""
    model_channels = len(classifier.network.mean)
    data_channels = data.dataset.image_shape[-1]
    if model_channels != data_channels:
        raise UserError(
            f"{path} has {model_channels} channels, but the data's images have {data_channels}. "
            "Give images with the model's channels."
        )
    num_classes = len(classifier.class_names)
    if stated_names and len(stated_names) != num_classes:
        raise UserError(
            f"{path} has {num_classes} classes, but data.classes names {len(stated_names)}. Give "
            "a name for each logit, in their order."
        )


def _sample_images(data: Data) -> tuple[np.ndarray, np.ndarray]:
    """Returns a sample of the labelled training images, or else of the test images, with labels."""
    if len(data.split.labeled):
        examples = data.dataset.train
        rows = data.split.labeled
    else:
        examples = data.test
        rows = np.arange(len(data.test.labels))
    return examples.take(verdict.sample_rows(rows, data.dataset.image_shape, len(data.class_names)))


def _with_other_activation(classifier: Classifier, images: np.ndarray) -> Variant:
    """Returns the variant that runs the same weights with SiLU for ReLU, or the other way round."""
    architecture = classifier.network.architecture
    other = architecture.removesuffix(SILU) if architecture.endswith(SILU) else architecture + SILU
    changed = dataclasses.replace(classifier, network=classifier.network.clone(architecture=other))
    return Variant(changed, lambda: images, {Aspect.ACTIVATION: f"--config.model={other}"})
