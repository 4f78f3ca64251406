"""Checks the arguments of `evaluate`, and turns its model into a function that returns logits."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from wscat_jax.attacks import checks
from wscat_jax.attacks.random_model import WithDefaultKey
from wscat_jax.attacks.registry import Attack
from wscat_jax.attacks.threat import UNIT, Threat
from wscat_jax.attacks.transfer import TransferAttack
from wscat_jax.data.dataset import Examples
from wscat_jax.evaluation import logit_conversion
from wscat_jax.evaluation.cache import is_cache
from wscat_jax.evaluation.model_check import HOW_TO_MEASURE_RANDOM, RANDOM_CONTRACT
from wscat_jax.runtime.batching import Batcher
from wscat_jax.runtime.tracing import LogitsFn
from wscat_jax.utils import files, own_files, plugins
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.logit_names import by_logit
from wscat_jax.utils.pixels import to_float

NUM_GUESS_IMAGES = 256  # This many images test a guess of which output holds the logits.


class PreparedModel(NamedTuple):
    """A model as a function that returns logits [B, K], with its batcher and its K class names."""

    logits_fn: LogitsFn
    batcher: Batcher
    class_names: tuple[str, ...]


def checked_examples(images: ArrayLike, labels: ArrayLike, threat: Threat) -> Examples:
    """Returns the test set as NumPy arrays, or refuses images that do not fit the threat."""
    images = np.asarray(images)
    has_unit_bounds = all(map(np.array_equal, threat.bounds, UNIT))
    if images.dtype == np.uint8 and has_unit_bounds:
        # Such pixels will be scaled to [0, 1], so there is only their shape to check.
        checks.check_threat(to_float(images[:0]), threat)
    else:
        checks.check_threat(images, threat)
    if not len(images):
        raise UserError("There are no images to evaluate on.")
    return Examples(images, np.asarray(labels))


def check_not_negative(*numbers: float) -> None:
    """Refuses a negative number of images or of draws, batch size or scale of the curve."""
    if min(numbers) < 0:
        raise UserError(
            "The numbers of images and of draws, the batch size and the scales must not be "
            "negative."
        )


def check_transferred(
    attacks: Mapping[str, Attack], images: np.ndarray, *, is_shuffled: bool
) -> None:
    """Refuses an array of attacked images that does not have one for each of the test images.

    If the test images are in a random order, the first ones are a fair sample, and will do.
    """
    for name, attack in attacks.items():
        if not isinstance(attack.run, TransferAttack):
            continue
        attacked = attack.run.images
        expected = images[: len(attacked)] if is_shuffled and attacked.size else images
        if attacked.shape != expected.shape:
            raise UserError(
                f"The attacked images of {name} have the shape {attacked.shape}, but the test "
                f"images have {images.shape}. Give one for each test image, in the same order."
            )


def check_replaceable(
    report: str | os.PathLike[str] | None, cache: str | os.PathLike[str] | None
) -> None:
    """Refuses a path for the report or the cache at which a file of another kind exists."""
    if report:
        own_files.check_replaceable(files.user_path(report), "report", own_files.is_page)
    if cache and not own_files.may_replace(files.run_path(cache), is_cache):
        raise UserError(
            f"{cache} exists, and is not the cache of an evaluation. Give the cache another name."
        )


def with_default_key(model: Any, images: np.ndarray, eot_samples: int) -> Any:
    """Returns a model that can be called without a key, or refuses one that takes other arguments.

    Args:
        model: as for `evaluate`.
        images: the test images.
        eot_samples: as for `evaluate`.
    """
    if not eot_samples:
        if plugins.accepts_arguments(model, 2) and not plugins.accepts_arguments(model, 1):
            raise UserError(f"The model needs a second argument. {HOW_TO_MEASURE_RANDOM}")
        return model
    model = WithDefaultKey(model)

    def call(batch: jax.Array) -> None:
        model(batch)  # The output is dropped, since it may have any form.

    with plugins.reported_as_user_error("The model fails on images and a key", RANDOM_CONTRACT):
        checks.trace(call, jax.ShapeDtypeStruct((2, *images.shape[1:]), np.float32))
    return model


def prepare_model(
    model: Any,
    test: Examples,
    order: np.ndarray,
    class_names: Sequence[str] | None,
    batch_size: int | None,
) -> PreparedModel:
    """Converts the model's output to logits, and refuses it if it does not fit the labels.

    Args:
        model: as for `evaluate`.
        test: the test images and their labels.
        order: the order in which the images are sampled. The model is tried on the first ones.
        class_names: as for `evaluate`.
        batch_size: as for `evaluate`.
    """
    if class_names is None:
        class_names = getattr(model, "class_names", None)
    names = by_logit(class_names, "class_names")
    expected_classes = len(names) if names else max(len(np.unique(test.labels)), 2)
    first_images = test.images[order[: logit_conversion.NUM_IMAGES]]
    logits_fn, batcher = logit_conversion.as_logits(
        model, first_images, expected_classes, batch_size
    )

    all_images = jax.ShapeDtypeStruct(test.images.shape, np.float32)
    num_classes = checks.check_logits(logits_fn, all_images, test.labels)
    if names and len(names) != num_classes:
        raise UserError(
            f"The model has {num_classes} classes, but class_names has {len(names)} names. Give "
            "one name for each logit."
        )

    was_converted_here = logits_fn is not model
    if was_converted_here and logit_conversion.guessed_choice(logits_fn):
        images, labels = test.take(order[:NUM_GUESS_IMAGES])
        logit_conversion.check_rivals(logits_fn, images, labels)
        if not names:  # With class names, their number has decided which output is taken.
            logit_conversion.check_guess_beats_chance(logits_fn, images, labels, num_classes)

    if not names:
        names = tuple(str(number) for number in range(num_classes))
    return PreparedModel(logits_fn, batcher, names)
