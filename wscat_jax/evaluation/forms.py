"""Brings an ordinary model's output, whatever its form, to one array of logits [B, K]."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wscat_jax.attacks import checks, findings, search
from wscat_jax.attacks.batching import Batcher
from wscat_jax.attacks.criteria import unmasked
from wscat_jax.attacks.threat import Threat
from wscat_jax.attacks.tracing import LogitsFn
from wscat_jax.utils.pixels import to_float

NUM_IMAGES = 8  # That show what the numbers are.
MIN_PROBABILITY = 1e-30  # The gradient of the log of a smaller one may overflow.
OF_THE_MODEL = ("callback_backend", "class_names", "max_batch_size", "num_parameters")

log = logging.getLogger(__name__)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Converted:
    """A model, followed by `convert(output, batch_size)`."""

    model: Any
    convert: Callable[[Any, int], Array] = dataclasses.field(metadata={"static": True})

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
    model, is_single = _with_one_array(model, images, num_classes)
    batcher = Batcher(model, images.shape[1:], batch_size)
    first = outputs(batcher, images)
    convert: Callable[[Any, int], Array] | None = None
    if is_single:  # No input takes a probability out of [0, 1].
        noise = np.random.default_rng(0).normal(size=images.shape)
        values = 2 * np.concatenate([first, outputs(batcher, 30 * noise)])[:, 1]
        values = values[np.isfinite(values)]
        convert = _undo_sigmoid if len(values) and 0 <= values.min() < values.max() <= 1 else None
    elif findings.are_probabilities(first):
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


def _with_one_array(model: Any, images: np.ndarray, num_classes: int) -> tuple[LogitsFn, bool]:
    """Also says whether that array was made of a single number for each image."""
    kinds = []

    def leaves(images: Array) -> list[Any]:
        output = model(images)
        kinds.append((hasattr(output, "shape"), isinstance(_named(output), Mapping)))
        return jax.tree.leaves(_named(output))

    _, shapes = checks.trace(leaves, jax.ShapeDtypeStruct(images.shape, np.float32))
    (is_array, is_mapping), widths = kinds[0], {}
    for number, output in enumerate(shapes):
        is_float = jnp.issubdtype(output.dtype, jnp.floating)
        if is_float and output.ndim in (1, 2) and output.shape[0] == len(images):
            widths[number] = output.size // len(images)
    fitting = [n for n, width in widths.items() if max(width, 2) == num_classes]
    is_first_narrowest = (
        widths and not is_mapping and min(widths, key=widths.__getitem__) == min(widths)
    )
    chosen = fitting or ([min(widths)] if is_first_narrowest else list(widths))
    if not chosen or (len(chosen) > 1 and (is_mapping or not fitting)):
        checks.check_logits(model, images, np.zeros(len(images), int))  # It says what is wrong.
    if is_array and widths[0] > 1:
        return model, False
    return Converted(model, functools.partial(_take, chosen[0])), widths[chosen[0]] == 1


def _named(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)


def _take(number: int, output: Any, batch_size: int) -> Array:
    logits = jax.tree.leaves(_named(output))[number].reshape(batch_size, -1)
    return logits if logits.shape[1] > 1 else jnp.hstack([-logits, logits]) / 2


def _undo_softmax(probs: Array, _: int) -> Array:
    return jnp.log(jnp.maximum(probs.astype(jnp.float32), MIN_PROBABILITY))


def _undo_sigmoid(halves: Array, batch_size: int) -> Array:
    """`_take` has taken the probability for a logit."""
    probs = 2 * halves[:, 1:].astype(jnp.float32)
    return _undo_softmax(jnp.hstack([1 - probs, probs]), batch_size)


def _unmask(logits: Array, _: int) -> Array:
    return unmasked(logits)


def outputs(batcher: Batcher, images: np.ndarray) -> np.ndarray:
    """By the program that an evaluation compiles anyway."""
    batch = search.make_batch(jax.random.key(0), images, np.zeros(len(images)), Threat(0.0))
    return batcher.map(search.is_adversarial, (batch, batch.images))[1]
