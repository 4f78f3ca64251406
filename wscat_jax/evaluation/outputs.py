"""Finds the logits among the outputs of a model, and refuses the model if two outputs fit."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wscat_jax.attacks import checks, diagnostics
from wscat_jax.utils.errors import UserError

HOW_TO_CHOOSE = (
    "Make it return its logits alone, as lambda x: model(x)[0] does, or in a dict under the key "
    "'logits'."
)


class _Container(enum.Enum):
    """The kind of value that a model returns."""

    MATRIX = enum.auto()  # A single array with two axes.
    DICT = enum.auto()
    OTHER = enum.auto()


class Output(NamedTuple):
    """An array in a model's output that has a row of floats for each image, and so may be logits.

    Attributes:
        number: its place among the leaves of the model's output.
        width: how many floats it has for each image. A single one stands for two classes.
        description: its path in the output and its shape, for a message.
    """

    number: int
    width: int
    description: str

    def logits(self, output: Any, batch_size: int) -> Array:
        """Returns this array of the model's `output` as logits [B, K].

        A single logit z becomes the two logits -z/2 and z/2.
        """
        logits = jax.tree.leaves(_named_logits(output))[self.number].reshape(batch_size, -1)
        return logits if self.width > 1 else jnp.hstack([-logits, logits]) / 2


class Choice(NamedTuple):
    """The output that is taken for the logits.

    Attributes:
        chosen: that output.
        rivals: the others that are wide enough for the classes. If there are any, it is a guess.
        is_plain: whether the model returns just logits [B, K], and needs no conversion.
    """

    chosen: Output
    rivals: tuple[Output, ...]
    is_plain: bool


def choose(
    model: Any, images: np.ndarray, num_classes: int, run: Callable[[Output], np.ndarray]
) -> Choice:
    """Returns the output that holds the model's logits, or refuses a model that leaves it open.

    An output that is named `logits` is taken. Failing that, the output with one number for each
    class is. If none has, the data may have only some of the model's classes. Then the first of the
    outputs that are wide enough is taken, provided that it is the narrowest. A dict has no first
    output, so there it must be the only one that is wide enough.

    Args:
        model: maps images to an array, or to a tuple, a dict or an object of arrays.
        images: a batch of floats that the model takes.
        num_classes: how many classes the model is thought to have.
        run: returns an output's logits for those images.
    """
    outputs, container = _possible_logits(model, images)
    if not outputs:
        checks.check_logits(model, images, np.zeros(len(images), int))  # It says what is wrong.
    if len(outputs) == 1:
        (only,) = outputs
        return Choice(only, rivals=(), is_plain=container is _Container.MATRIX and only.width > 1)

    candidates = [output for output in outputs if max(output.width, 2) >= num_classes]
    if not candidates:
        candidates = outputs
    narrowest = min(output.width for output in candidates)
    fitting = [output for output in candidates if output.width == num_classes]
    is_first_narrowest = container is not _Container.DICT and candidates[0].width == narrowest
    if not fitting and (is_first_narrowest or len(candidates) == 1):
        fitting = [output for output in candidates if output.width == narrowest]
    if not fitting:
        raise ambiguity_error(candidates)
    rivals = tuple(output for output in candidates if output not in fitting)
    return Choice(_logits_among_equals(fitting, run), rivals, is_plain=False)


def ambiguity_error(outputs: Sequence[Output]) -> UserError:
    """Returns the error that refuses a model because each of these outputs may be its logits."""
    listed = " and ".join(output.description for output in outputs)
    return UserError(f"The model's outputs {listed} may each be its logits. {HOW_TO_CHOOSE}")


def _logits_among_equals(outputs: Sequence[Output], run: Callable[[Output], np.ndarray]) -> Output:
    """Returns the logits among outputs of one width, or refuses the model if the outputs disagree.

    They agree if all give the same probabilities, as logits and their softmax do.
    """
    if len(outputs) == 1:
        return outputs[0]
    logits, distributions = [], []
    for output in outputs:
        values = run(output)
        if diagnostics.are_probabilities(values):
            distributions.append(values)
        else:
            distributions.append(np.asarray(jax.nn.softmax(values)))
            logits.append(output)
    if not all(np.allclose(other, distributions[0], atol=1e-5) for other in distributions):
        raise ambiguity_error(outputs)
    return (logits or outputs)[0]


def _possible_logits(model: Any, images: np.ndarray) -> tuple[list[Output], _Container]:
    """Traces the model, and returns the outputs that may be logits, and their container."""
    # A trace can return only arrays, so the function notes the rest in these variables.
    container = _Container.OTHER
    paths: list[str] = []

    def leaves(images: Array) -> list[Any]:
        nonlocal container
        output = model(images)
        if len(getattr(output, "shape", ())) == 2:
            container = _Container.MATRIX
        elif isinstance(_named_logits(output), Mapping):
            container = _Container.DICT
        with_paths = jax.tree.leaves_with_path(_named_logits(output))
        paths.extend(jax.tree_util.keystr(path) for path, _ in with_paths)
        return [leaf for _, leaf in with_paths]

    _, arrays = checks.trace(leaves, jax.ShapeDtypeStruct(images.shape, np.float32))
    outputs = []
    for number, array in enumerate(arrays):
        has_rows = array.shape[:1] == (len(images),) and array.size > 0
        # A network that ends in a convolution gives [B, K, 1, 1], or [B, 1, 1, K] in JAX.
        is_flat = sum(size > 1 for size in array.shape[1:]) <= 1
        if has_rows and is_flat and jnp.issubdtype(array.dtype, jnp.floating):
            shape = ", ".join(["B", *map(str, array.shape[1:])])
            description = f"{paths[number]} of shape [{shape}]"
            outputs.append(Output(number, array.size // len(images), description))
    return outputs, container


def _named_logits(output: Any) -> Any:
    """Returns the part of an output that is called `logits`, or else all of it."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)
