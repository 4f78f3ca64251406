"""Refuses somebody else's model if it is probably read wrongly, and names the flags to add."""

import functools
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from wscat_jax.attacks.batching import Batcher
from wscat_jax.attacks.tracing import LogitsFn
from wscat_jax.data import ordering
from wscat_jax.evaluation import misreading
from wscat_jax.models import torch_import
from wscat_jax.models.external import Normalisation
from wscat_jax.utils import progress
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.pixels import to_float

MIN_IMAGES, MAX_IMAGES, MAX_PIXELS = 64, 1000, 2**22
MAX_LISTED_CLASSES = 50
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Variant(NamedTuple):
    """A model, and a function that gives it uint8 images."""

    logits_fn: LogitsFn
    images: Callable[[], np.ndarray]


class Stated(NamedTuple):
    """What the user has stated. If changing that would help, the model is measured as it is."""

    variant: bool
    normalisation: bool
    classes: bool


def sample(rows: np.ndarray, image_shape: tuple[int, ...], num_classes: int) -> np.ndarray:
    """As many of the `rows` as are quick to classify, but a few for each class."""
    size = max(MAX_PIXELS // (image_shape[0] * image_shape[1]), MIN_IMAGES, 4 * num_classes)
    return rows[ordering.shuffled(len(rows))[: min(size, MAX_IMAGES)]]


def check(
    name: str,
    variants: Mapping[str, Variant],
    labels: np.ndarray,
    class_names: Sequence[str],
    normalisation: Normalisation,
    stated: Stated,
) -> np.ndarray:
    """Returns the model's predictions, unless an alternative is clearly more accurate.

    Args:
        name: the model's.
        variants: by the flags that choose them. The one in use is called "".
        labels: of their images.
        class_names: of the logits.
        normalisation: the one in use. The usual ones are tried too.
        stated: which of these are the user's own choice.
    """
    predictions: dict[str, np.ndarray] = {}
    overruling = set()
    for flags, (logits_fn, load_images) in variants.items():
        images = to_float(load_images())
        batcher = Batcher(logits_fn, images.shape[1:])
        for more, renormalise in _renormalisations(normalisation, images.shape[1:]).items():
            both = f"{flags} {more}".strip()
            chunks = progress.chunks("checking preprocessing", images, batcher.capacity)
            parts = (batcher.map(_predict, renormalise(x).astype(np.float32)) for x in chunks)
            predictions[both] = np.concatenate([*parts])
            if (flags and stated.variant) or (more and stated.normalisation):
                overruling.add(both)
            if all(stated) or not misreading.may_be_beaten(predictions[""] == labels):
                return predictions[""]
    if not (better := misreading.find(predictions, labels, len(class_names))):
        return predictions[""]
    names = [class_names[label] for label in better.order]
    if better.name in overruling or (stated.classes and names != list(class_names)):
        return predictions[""]
    flags = f"{better.name} {_classes_flag(names) * (names != list(class_names))}".strip()
    raise UserError(
        f"{name} is probably read wrongly: it gets {np.mean(predictions[''] == labels):.1%} of "
        f"{len(labels)} images right, but {better.accuracy:.1%} with {flags}. Check how it was "
        "trained, and state that. What you state always holds."
    )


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
            means, stds = (",".join(map("{:g}".format, part)) for part in other)
            flags = f"--config.data.mean={means} --config.data.std={stds}"
            found[flags] = functools.partial(_renormalised, other, current)
    return found


def _renormalised(other: Normalisation, current: Normalisation, images: np.ndarray) -> np.ndarray:
    return (images - np.array(other[0])) / other[1] * current[1] + current[0]


def _classes_flag(names: Sequence[str]) -> str:
    if len(names) > MAX_LISTED_CLASSES:
        return "its classes in another order, as --config.data.classes=FILE.txt can list them"
    separator = ";" if any("," in name for name in names) else ","
    return f"--config.data.classes={shlex.quote(separator.join(names))}"


def _predict(logits_fn: LogitsFn, images: jax.Array) -> jax.Array:
    return logits_fn(images).argmax(axis=-1)
