"""Brings an ordinary model's output, whatever its form, to one array of logits [B, K]."""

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
from wscat_jax.attacks.threat import Threat
from wscat_jax.evaluation import chance
from wscat_jax.evaluation.outputs import HOW_TO_CHOOSE, Choice, Output, ambiguity, choose
from wscat_jax.runtime.batching import Batcher
from wscat_jax.runtime.tracing import LogitsFn
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.pixels import to_float

NUM_IMAGES = 8  # That show what the numbers are.
MIN_PROBABILITY = 1e-30  # The gradient of the log of a smaller one may overflow.
OF_THE_MODEL = ("callback_backend", "class_names", "max_batch_size", "num_parameters")

log = logging.getLogger(__name__)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Converted:
    """A model, followed by `convert(output, batch_size)`, which may carry out a `choice`."""

    model: Any
    convert: Callable[[Any, int], Array] = dataclasses.field(metadata={"static": True})
    choice: Choice | None = dataclasses.field(default=None, metadata={"static": True})

    def __call__(self, images: Array) -> Array:
        return self.convert(self.model(images), len(images))

    def __getattr__(self, name: str) -> Any:
        if name not in OF_THE_MODEL:
            raise AttributeError(name)
        return getattr(self.model, name)


def as_logits(
    model: Any, images: np.ndarray, num_classes: int, batch_size: int | None = None
) -> tuple[LogitsFn, Batcher]:
    """The model as a `logits_fn`, which is the model itself if it is one already, and its batcher.

    It takes one logit for two classes, the logits among several outputs, probabilities, and logits
    that are masked with -inf.

    Args:
        model: maps images [B, H, W, C] to such an output.
        images: that it is meant for, as floats or as uint8.
        num_classes: how many classes it is thought to have, which tells logits from features.
        batch_size: the batcher's.
    """
    images = images[np.arange(NUM_IMAGES) % len(images)]
    images = to_float(images) if images.dtype == np.uint8 else images

    def run(output: Output) -> np.ndarray:
        part = Converted(model, output.logits)
        return outputs(Batcher(part, images.shape[1:], batch_size), images)

    choice = choose(model, images, num_classes, run)
    if not choice.is_plain:
        model = Converted(model, choice.chosen.logits, choice)
    batcher = Batcher(model, images.shape[1:], batch_size)
    first = outputs(batcher, images)
    convert: Callable[[Any, int], Array] | None = None
    if choice.chosen.width == 1:  # No input takes a probability out of [0, 1].
        noise = np.random.default_rng(0).normal(size=images.shape)
        values = 2 * np.concatenate([first, outputs(batcher, 30 * noise)])[:, 1]
        values = values[np.isfinite(values)]
        convert = _undo_sigmoid if len(values) and 0 <= values.min() < values.max() <= 1 else None
    elif diagnostics.are_probabilities(first):
        convert = _undo_softmax
    elif np.isneginf(first).any():
        convert = _unmask
    if not convert:
        return model, batcher
    if convert is not _unmask:
        log.info("The model gives probabilities, so their logarithms serve as its logits.")
    model = Converted(model, convert)
    return model, Batcher(model, images.shape[1:], batch_size)


def is_saturated(model: LogitsFn, logits: np.ndarray) -> np.ndarray:
    """For each image, whether a probability that the attacks would need has been rounded away."""
    if getattr(model, "convert", None) not in (_undo_softmax, _undo_sigmoid):
        return np.zeros(len(logits), bool)
    return np.sort(logits, axis=-1)[:, -10:].min(axis=-1) < np.log(2 * MIN_PROBABILITY)


def guessed_choice(model: LogitsFn) -> Choice | None:
    """Returns how `as_logits` chose among several outputs that are wide enough, if it did."""
    guess = _guessing(model)
    return guess.choice if guess else None


def check_rivals(model: LogitsFn, images: np.ndarray, labels: np.ndarray) -> None:
    """Refuses a model if an output that `as_logits` passed over also classifies these images."""
    guess = _guessing(model)
    if not (guess and guess.choice):
        return
    for rival in guess.choice.rivals:
        predictions = predict(Converted(guess.model, rival.logits), images)
        if chance.is_clearly_better(predictions, labels, max(rival.width, 2)):
            raise ambiguity([guess.choice.chosen, rival])


def check_borne_out(
    model: LogitsFn, images: np.ndarray, labels: np.ndarray, num_classes: int
) -> None:
    """Refuses a model if the output that `as_logits` guessed is no better than chance."""
    choice = guessed_choice(model)
    failure = chance.describe_failure(predict(model, images), labels, num_classes)
    if choice and failure:
        raise UserError(
            f"The model's output {choice.chosen.description} was guessed to be its logits, but "
            f"{failure}. {HOW_TO_CHOOSE}"
        )


def _guessing(model: LogitsFn) -> Converted | None:
    """Returns the conversion, among those of a model, that takes one of several outputs."""
    while isinstance(model, Converted):
        if model.choice and model.choice.rivals:
            return model
        model = model.model
    return None


def predict(model: LogitsFn, images: np.ndarray) -> np.ndarray:
    """Returns the largest logit of each image. The images are floats or uint8."""
    images = to_float(images) if images.dtype == np.uint8 else images
    return outputs(Batcher(model, images.shape[1:]), images).argmax(axis=-1)


def _undo_softmax(probs: Array, _: int) -> Array:
    return jnp.log(jnp.maximum(probs.astype(jnp.float32), MIN_PROBABILITY))


def _undo_sigmoid(halves: Array, batch_size: int) -> Array:
    """`Output.logits` has taken the probability for a logit."""
    probs = 2 * halves[:, 1:].astype(jnp.float32)
    return _undo_softmax(jnp.hstack([1 - probs, probs]), batch_size)


def _unmask(logits: Array, _: int) -> Array:
    return unmasked(logits)


def outputs(batcher: Batcher, images: np.ndarray) -> np.ndarray:
    """Returns the logits of the images. It uses a program that an evaluation compiles anyway."""
    batch = search.make_batch(jax.random.key(0), images, np.zeros(len(images)), Threat(0.0))
    return batcher.map(search.is_adversarial, (batch, batch.images))[1]
