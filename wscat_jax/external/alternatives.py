"""Runs a model under other assumptions than those in use: other sizes and other normalisations."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from wscat_jax.data import image_io
from wscat_jax.data.dataset import MAX_SIDE, Originals
from wscat_jax.data.prepared import Data
from wscat_jax.external import logits, preprocessing
from wscat_jax.external.assumptions import Aspect, Normalisation, normalisation_flags
from wscat_jax.external.loading import ExternalModel
from wscat_jax.models import resizing, torch_import
from wscat_jax.runtime.batching import Batcher
from wscat_jax.runtime.tracing import LogitsFn
from wscat_jax.utils import progress
from wscat_jax.utils.pixels import to_float

# The mean and std of models that take pixels in [0, 1], in [-1, 1] and in [0, 255].
PIXEL_RANGES = (0, 1), (0.5, 0.5), (0, 1 / 255)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MNIST = (0.1307,), (0.3081,)
MAX_CIFAR_HEIGHT = 64  # CIFAR's normalisations are not tried on larger images.


class Variant(NamedTuple):
    """One way to run a model on the sampled images, such as at another size.

    Attributes:
        logits_fn: the model.
        load_images: returns the uint8 images. It is called only if the variant is tried.
        changes: for each aspect that differs from the way in use, the flags that would state it.
    """

    logits_fn: LogitsFn
    load_images: Callable[[], np.ndarray]
    changes: Mapping[Aspect, str] = {}


class Trial(NamedTuple):
    """What a model predicts for the sampled images under one set of assumptions.

    Attributes:
        changes: for each aspect that differs from the way in use, the flags that would state it.
        predictions: the index of the largest logit of each image.
    """

    changes: Mapping[Aspect, str]
    predictions: np.ndarray

    @property
    def flags(self) -> str:
        """All flags of the changes in one string, which is empty for the assumptions in use."""
        return " ".join(self.changes.values())


def run_trials(variants: Sequence[Variant], normalisation: Normalisation) -> Iterator[Trial]:
    """Yields the predictions of each variant under `normalisation` and under each usual other one.

    The first trial is that of the first variant under `normalisation`, which is the one that the
    model applies itself. Each trial runs only when it is asked for.
    """
    for variant in variants:
        images = to_float(variant.load_images())
        image_shape = images.shape[1:]
        batcher = Batcher(variant.logits_fn, image_shape)
        yield Trial(variant.changes, _classify(batcher, images, np.asarray))
        for other in _other_normalisations(normalisation, image_shape):
            flags = normalisation_flags(other, channels=image_shape[-1])
            renormalise = functools.partial(_renormalise, current=normalisation, wanted=other)
            changes = {**variant.changes, Aspect.NORMALISATION: flags}
            yield Trial(changes, _classify(batcher, images, renormalise))


def at_other_sizes(
    model: ExternalModel, data: Data, originals: Originals, *, is_teacher: bool
) -> list[Variant]:
    """Returns variants that stretch the images to the data's size and to the first original's.

    Both sizes are square. One is left out if the model has it already, or cannot take it.

    Args:
        model: the model, with the resizing in use.
        data: the data, with a class for each of the model's logits.
        originals: the sampled images, before any resizing.
        is_teacher: decides which flag states a size, since `data.image_size` is not a teacher's.
    """
    shape_in_use = preprocessing.input_shape(model, originals, data.dataset.image_shape[-1])
    channels = shape_in_use[-1]
    first_original = next(image_io.transform(originals[:1], channels, np.asarray))  # type: ignore[arg-type]
    side_of_data = data.dataset.image_shape[0]
    side_of_original = min(*first_original.shape[:2], MAX_SIDE)

    variants = []
    for side in sorted({side_of_data, side_of_original}):
        shape = (side, side, channels)
        if shape == shape_in_use or not _takes_shape(model, shape, len(data.class_names)):
            continue
        stretched = model._replace(resizing=resizing.stretching(side, side, channels))
        load_images = functools.partial(preprocessing.resize_to_batch, stretched, originals, shape)
        if is_teacher:
            flag = f"--config.data.resize=bicubic-{side}x{side}"
        else:
            flag = f"--config.data.image_size={side}"
        variants.append(Variant(model.logits_fn, load_images, {Aspect.SIZE: flag}))
    return variants


def _takes_shape(model: ExternalModel, image_shape: tuple[int, ...], num_classes: int) -> bool:
    """Returns whether the model gives `num_classes` logits for images of this shape."""
    with contextlib.suppress(Exception):  # Many models take only one size.
        return logits.count_logits(model.logits_fn, image_shape) == num_classes
    return False


def _other_normalisations(
    current: Normalisation, image_shape: tuple[int, ...]
) -> list[Normalisation]:
    """Returns the normalisations that are usual for such images, other than the `current` one."""
    height, _, channels = image_shape
    usual: list[Normalisation] = [
        ((mean,) * channels, (std,) * channels) for mean, std in PIXEL_RANGES
    ]
    if channels == 3:
        usual.append(IMAGENET)
        if height <= MAX_CIFAR_HEIGHT:
            usual += [torch_import.CIFAR10, torch_import.DEEPMIND_NORMALISATION[10]]
    elif channels == 1:
        usual.append(MNIST)
    return [other for other in usual if not _are_close(other, current)]


def _are_close(first: Normalisation, second: Normalisation) -> bool:
    """Returns whether two normalisations agree to about three decimals."""
    return all(np.allclose(a, b, atol=1e-3) for a, b in zip(first, second, strict=True))


def _renormalise(images: np.ndarray, current: Normalisation, wanted: Normalisation) -> np.ndarray:
    """Returns images on which the `current` normalisation gives the result of the `wanted` one."""
    current_mean, current_std = current
    wanted_mean, wanted_std = wanted
    return (images - np.array(wanted_mean)) / wanted_std * current_std + current_mean


def _classify(
    batcher: Batcher, images: np.ndarray, transform: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Returns the class that the batcher's model predicts for each image, after `transform`."""
    predictions = []
    for chunk in progress.chunks("checking preprocessing", images, batcher.capacity):
        predictions.append(batcher.map(_largest_logit, transform(chunk).astype(np.float32)))
    return np.concatenate(predictions)


def _largest_logit(logits_fn: LogitsFn, images: jax.Array) -> jax.Array:
    """Returns the index of each image's largest logit."""
    return logits_fn(images).argmax(axis=-1)
