"""Converts whatever a model returns to one array of logits [B, K].

A model may return one logit for two classes, its logits among other outputs, probabilities, or
logits of which some are masked with -inf.
"""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wscat_jax.attacks import diagnostics, search
from wscat_jax.attacks.criteria import unmasked
from wscat_jax.attacks.random_model import FORWARDED_ATTRIBUTES
from wscat_jax.attacks.threat import Threat
from wscat_jax.evaluation import chance
from wscat_jax.evaluation.outputs import HOW_TO_CHOOSE, Choice, Output, ambiguity_error, choose
from wscat_jax.runtime.batching import Batcher
from wscat_jax.runtime.tracing import LogitsFn
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.pixels import as_floats

NUM_IMAGES = 8  # The model is run on this many images, to see what kind of numbers it returns.
NOISE_SCALE = 30  # Noise this large is expected to drive a real logit out of [0, 1].
MIN_PROBABILITY = 1e-30  # The gradient of the log of a smaller one may overflow.
NUM_ATTACKED_CLASSES = 10  # The attacks follow the likeliest class and nine targets.

Convert = Callable[[Any, int], Array]  # Maps a model's output and the batch size to logits.

log = logging.getLogger(__name__)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Converted:
    """A model whose output passes through a conversion.

    Attributes:
        model: the wrapped model, which may itself be a `Converted`.
        convert: maps its output and the batch size to logits.
        choice: how one of several outputs was chosen, if `convert` takes that output.
    """

    model: Any
    convert: Convert = dataclasses.field(metadata={"static": True})
    choice: Choice | None = dataclasses.field(default=None, metadata={"static": True})

    def __call__(self, images: Array, *key: Array) -> Array:
        """Returns the converted output for a batch of images. A random model also gets a key."""
        return self.convert(self.model(images, *key), len(images))

    def __getattr__(self, name: str) -> Any:
        """Returns one of the `FORWARDED_ATTRIBUTES` of the wrapped model."""
        if name not in FORWARDED_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self.model, name)


def as_logits(
    model: Any, images: np.ndarray, num_classes: int, batch_size: int | None = None
) -> tuple[LogitsFn, Batcher]:
    """Returns the model as a function that gives logits [B, K], and a batcher for that function.

    A model that gives such logits already is returned as it is.

    Args:
        model: maps images [B, H, W, C] to any output that this module can convert.
        images: a few images like those that the model is meant for, as floats or as uint8.
        num_classes: how many classes it is thought to have, which tells logits from features.
        batch_size: the most images in one batch of the batcher.
    """
    images = as_floats(images[np.arange(NUM_IMAGES) % len(images)])
    image_shape = images.shape[1:]

    def run(output: Output) -> np.ndarray:
        batcher = Batcher(Converted(model, output.logits), image_shape, batch_size)
        return compute_logits(batcher, images)

    choice = choose(model, images, num_classes, run)
    if not choice.is_plain:
        model = Converted(model, choice.chosen.logits, choice)
    batcher = Batcher(model, image_shape, batch_size)

    convert = _conversion_of_values(batcher, images, is_single_number=choice.chosen.width == 1)
    if not convert:
        return model, batcher
    if convert in _FROM_PROBABILITIES:
        log.info("The model gives probabilities, so their logarithms serve as its logits.")
    model = Converted(model, convert)
    return model, Batcher(model, image_shape, batch_size)


def compute_logits(batcher: Batcher, images: np.ndarray) -> np.ndarray:
    """Returns the logits for float images. It uses a program that an evaluation compiles anyway."""
    batch = search.make_batch(jax.random.key(0), images, np.zeros(len(images)), Threat(0.0))
    _, logits = batcher.map(search.is_adversarial, (batch, batch.images))
    return logits


def is_saturated(model: LogitsFn, logits: np.ndarray) -> np.ndarray:
    """Returns for each image whether a probability that the attacks need has been rounded away.

    That can happen only to a model whose logits `as_logits` has taken from probabilities.
    """
    if getattr(model, "convert", None) not in _FROM_PROBABILITIES:
        return np.zeros(len(logits), bool)
    likeliest = np.sort(logits, axis=-1)[:, -NUM_ATTACKED_CLASSES:]
    return likeliest.min(axis=-1) < np.log(2 * MIN_PROBABILITY)


def guessed_choice(model: LogitsFn) -> Choice | None:
    """Returns the output that `as_logits` guessed to be the logits, with its rivals.

    The result is None if no other output was wide enough for the classes, so that it was no guess.
    """
    conversion = _guessing_conversion(model)
    return conversion.choice if conversion else None


def check_rivals(model: LogitsFn, images: np.ndarray, labels: np.ndarray) -> None:
    """Refuses a model if an output that `as_logits` passed over also classifies these images."""
    conversion = _guessing_conversion(model)
    if not (conversion and conversion.choice):
        return
    for rival in conversion.choice.rivals:
        predictions = _predict_classes(Converted(conversion.model, rival.logits), images)
        if chance.is_clearly_better(predictions, labels, max(rival.width, 2)):
            raise ambiguity_error([conversion.choice.chosen, rival])


def check_guess_beats_chance(
    model: LogitsFn, images: np.ndarray, labels: np.ndarray, num_classes: int
) -> None:
    """Refuses a model if the output that `as_logits` guessed is no better than chance."""
    choice = guessed_choice(model)
    failure = chance.describe_failure(_predict_classes(model, images), labels, num_classes)
    if choice and failure:
        raise UserError(
            f"The model's output {choice.chosen.description} was guessed to be its logits, but "
            f"{failure}. {HOW_TO_CHOOSE}"
        )


def _conversion_of_values(
    batcher: Batcher, images: np.ndarray, *, is_single_number: bool
) -> Convert | None:
    """Returns the conversion that turns the model's [B, K] numbers into logits, if they need one.

    Args:
        batcher: runs the model, whose output has been brought to the shape [B, K] already.
        images: floats to try it on.
        is_single_number: whether the model itself returns just one number for each image.
    """
    values = compute_logits(batcher, images)
    if is_single_number:
        # A probability stays in [0, 1] whatever the input is.
        noise = NOISE_SCALE * np.random.default_rng(0).normal(size=images.shape)
        values = np.concatenate([values, compute_logits(batcher, noise)])
        numbers = 2 * values[:, 1]  # `Output.logits` has made [-z/2, z/2] of each number z.
        numbers = numbers[np.isfinite(numbers)]
        is_probability = len(numbers) > 0 and 0 <= numbers.min() < numbers.max() <= 1
        return _undo_sigmoid if is_probability else None
    if diagnostics.are_probabilities(values):
        return _undo_softmax
    if np.isneginf(values).any():
        return _unmask
    return None


def _guessing_conversion(model: LogitsFn) -> Converted | None:
    """Returns the wrapper, among those around a model, that guesses one of several outputs."""
    while isinstance(model, Converted):
        if model.choice and model.choice.rivals:
            return model
        model = model.model
    return None


def _predict_classes(model: LogitsFn, images: np.ndarray) -> np.ndarray:
    """Returns the class with the largest logit for each image. The images are floats or uint8."""
    batcher = Batcher(model, images.shape[1:])
    return compute_logits(batcher, as_floats(images)).argmax(axis=-1)


def _undo_softmax(probabilities: Array, batch_size: int) -> Array:
    """Returns the logarithms of the probabilities, which serve as logits."""
    return jnp.log(jnp.maximum(probabilities.astype(jnp.float32), MIN_PROBABILITY))


def _undo_sigmoid(halves: Array, batch_size: int) -> Array:
    """Returns two logits for a single probability p, of which `Output.logits` made [-p/2, p/2]."""
    probability = 2 * halves[:, 1:].astype(jnp.float32)
    return _undo_softmax(jnp.hstack([1 - probability, probability]), batch_size)


def _unmask(logits: Array, batch_size: int) -> Array:
    """Returns the logits with each -inf replaced by a finite value far below the others."""
    return unmasked(logits)


_FROM_PROBABILITIES = (_undo_softmax, _undo_sigmoid)
