"""Refuses somebody else's model if it may be read wrongly, and names the flags that state how.

Two rules decide. If another reading is clearly more accurate, then two readings fit, and neither
is taken. And if the model is no better than chance, then a guess is not borne out. What the user
has stated is never doubted.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from wscat_jax.data import ordering
from wscat_jax.evaluation import chance
from wscat_jax.external import misreading
from wscat_jax.external.loading import Normalisation
from wscat_jax.external.reading import Origin, Part, classes_flag, normalisation_flags
from wscat_jax.models import torch_import
from wscat_jax.runtime.batching import Batcher
from wscat_jax.runtime.tracing import LogitsFn
from wscat_jax.utils import progress
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.pixels import to_float

MIN_IMAGES, MAX_IMAGES, MAX_PIXELS = 64, 1000, 2**22
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Variant(NamedTuple):
    """A model with its uint8 images, and the flags that choose it, by the part that they state."""

    logits_fn: LogitsFn
    images: Callable[[], np.ndarray]
    changes: Mapping[str, str] = {}


class Answers(NamedTuple):
    """What a model that passed the check predicts for some images, and any doubt that is left."""

    predictions: np.ndarray
    labels: np.ndarray
    warnings: Sequence[str] = ()


def sample(rows: np.ndarray, image_shape: tuple[int, ...], num_classes: int) -> np.ndarray:
    """As many of the `rows` as are quick to classify, but a few for each class."""
    size = max(MAX_PIXELS // (image_shape[0] * image_shape[1]), MIN_IMAGES, 4 * num_classes)
    return rows[ordering.shuffled(len(rows))[: min(size, MAX_IMAGES)]]


def check(
    name: str,
    reading: Mapping[str, Part],
    variants: Sequence[Variant],
    labels: np.ndarray,
    class_names: Sequence[str],
    normalisation: Normalisation,
) -> Answers:
    """Returns the model's answers, unless one of the two rules refuses it.

    Args:
        name: the model's.
        reading: each part of how it is read, such as "classes" or "normalisation".
        variants: the model as it is read, and then at other sizes or with another activation.
        labels: of their images.
        class_names: of the logits.
        normalisation: the one in use. The usual ones are tried too.
    """
    is_all_stated = all(part.origin is Origin.STATED for part in reading.values())
    predictions: dict[str, np.ndarray] = {}
    changes_of = {}
    for changes, predicted in _readings(variants, normalisation):
        flags = " ".join(changes.values())
        predictions[flags], changes_of[flags] = predicted, changes
        if is_all_stated or not misreading.may_be_beaten(predictions[""] == labels):
            break
    warnings = []
    better = None if is_all_stated else misreading.find(predictions, labels, len(class_names))
    if better:
        changes = dict(changes_of[better.name])
        reordered = [class_names[label] for label in better.order]
        if reordered != list(class_names):
            changes["classes"] = classes_flag(reordered)
        accuracies = np.mean(predictions[""] == labels), better.accuracy
        warnings = _judge(name, reading, changes, accuracies, len(labels))
    failure = chance.describe_failure(predictions[""], labels, len(class_names))
    guesses = [part for part in reading.values() if part.origin is Origin.GUESSED]
    if failure and guesses:
        listed = " ".join(f"{part.description} {part.advice}" for part in guesses)
        raise UserError(
            f"{name} {failure}. It may be read wrongly, so it gets no figure until these guesses "
            f"are stated or corrected. {listed}"
        )
    return Answers(predictions[""], labels, warnings)


def _judge(
    name: str,
    reading: Mapping[str, Part],
    changes: Mapping[str, str],
    accuracies: tuple[float, float],
    num_images: int,
) -> list[str]:
    """Refuses a model that the `changes` make more accurate, unless they contradict what is known.

    A published size or normalisation is often left over from an earlier training, so it is doubted.
    A model's own names for its classes are not, and the warning that is returned says so.
    """
    if any(reading[part].origin is Origin.STATED for part in changes):
        return []
    if "classes" in changes and reading["classes"].origin is Origin.DECLARED:
        return [
            f"The classes go by the model's own names. In another order, it would get "
            f"{accuracies[1]:.1%} of {num_images} images right, and not {accuracies[0]:.1%}."
        ]
    current = " ".join(reading[part].flags for part in changes)
    raise UserError(
        f"{name} can be read in two ways. It gets {accuracies[0]:.1%} of {num_images} images right "
        f"with {current}, and {accuracies[1]:.1%} with {' '.join(changes.values())}. The accuracy "
        "does not show which way it was trained. Find that out, and add the flags of either one."
    )


def _readings(
    variants: Sequence[Variant], normalisation: Normalisation
) -> Iterator[tuple[dict[str, str], np.ndarray]]:
    """Yields the changes and the predictions of each reading. The one in use comes first."""
    for logits_fn, load_images, changes in variants:
        images = to_float(load_images())
        batcher = Batcher(logits_fn, images.shape[1:])
        for flags, renormalise in _renormalisations(normalisation, images.shape[1:]).items():
            chunks = progress.chunks("checking preprocessing", images, batcher.capacity)
            parts = [batcher.map(_predict, renormalise(x).astype(np.float32)) for x in chunks]
            yield {**changes, **({"normalisation": flags} if flags else {})}, np.concatenate(parts)


def _renormalisations(
    current: Normalisation, image_shape: tuple[int, ...]
) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    """Each moves the images so that the `current` normalisation gives what another one would."""
    height, _, channels = image_shape
    found: dict[str, Callable[[np.ndarray], np.ndarray]] = {"": np.asarray}
    usual: list[Normalisation] = [
        ((m,) * channels, (s,) * channels) for m, s in ((0, 1), (0.5, 0.5), (0, 1 / 255))
    ]
    if channels == 3:
        of_cifar = [torch_import.CIFAR10, torch_import.DEEPMIND_NORMALISATION[10]]
        usual += [IMAGENET, *of_cifar * (height <= 64)]
    elif channels == 1:
        usual += [((0.1307,), (0.3081,))]  # MNIST's.
    for other in usual:
        if not all(np.allclose(a, b, atol=1e-3) for a, b in zip(other, current, strict=True)):
            flags = normalisation_flags(other, channels)
            found[flags] = functools.partial(_renormalised, other, current)
    return found


def _renormalised(other: Normalisation, current: Normalisation, images: np.ndarray) -> np.ndarray:
    return (images - np.array(other[0])) / other[1] * current[1] + current[0]


def _predict(logits_fn: LogitsFn, images: jax.Array) -> jax.Array:
    return logits_fn(images).argmax(axis=-1)
