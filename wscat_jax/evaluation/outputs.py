"""Finds the logits among the outputs of a model, and refuses it where two of them fit."""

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


class Output(NamedTuple):
    """An array of a model's output that has some floats for each image, and so may be logits."""

    number: int  # Among the leaves of the output.
    width: int  # How many floats an image has. One stands for two classes.
    description: str

    def logits(self, output: Any, batch_size: int) -> Array:
        """Returns this part of the model's `output` as logits [B, K]."""
        logits = jax.tree.leaves(_named(output))[self.number].reshape(batch_size, -1)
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
    """Chooses the output that holds the logits.

    The name `logits` decides. Failing that, it is the one with a number for each class. If the data
    has only some of the model's classes, it is the first of a tuple, provided that is narrowest.

    Args:
        model: maps images to an array, or to a tuple, a dict or an object of arrays.
        images: a batch of floats that it takes.
        num_classes: how many classes the model is thought to have.
        run: gives an output's logits for those images.
    """
    outputs, kind = _trace(model, images)
    if not outputs:
        checks.check_logits(model, images, np.zeros(len(images), int))  # It says what is wrong.
    if len(outputs) == 1:
        return Choice(outputs[0], (), is_plain=kind == "matrix" and outputs[0].width > 1)
    candidates = [output for output in outputs if max(output.width, 2) >= num_classes] or outputs
    narrowest = min(output.width for output in candidates)
    fitting = [output for output in candidates if output.width == num_classes]
    is_first_narrowest = kind != "dict" and candidates[0].width == narrowest
    if not fitting and (is_first_narrowest or len(candidates) == 1):
        fitting = [output for output in candidates if output.width == narrowest]
    if not fitting:
        raise ambiguity(candidates)
    rivals = tuple(output for output in candidates if output not in fitting)
    return Choice(_one_of(fitting, run), rivals, is_plain=False)


def ambiguity(outputs: Sequence[Output]) -> UserError:
    """Returns the refusal of a model of which each of these outputs may be the logits."""
    listed = " and ".join(output.description for output in outputs)
    return UserError(f"The model's outputs {listed} may each be its logits. {HOW_TO_CHOOSE}")


def _one_of(outputs: Sequence[Output], run: Callable[[Output], np.ndarray]) -> Output:
    """Returns the logits among outputs of one width, if the others are only their softmax."""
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
        raise ambiguity(outputs)
    return (logits or outputs)[0]


def _trace(model: Any, images: np.ndarray) -> tuple[list[Output], str]:
    """Returns the outputs that may be logits, and what holds them: a matrix, a dict or other."""
    kinds: list[str] = []
    paths: list[str] = []

    def leaves(images: Array) -> list[Any]:
        output = model(images)
        if len(getattr(output, "shape", ())) == 2:
            kinds.append("matrix")
        else:
            kinds.append("dict" if isinstance(_named(output), Mapping) else "other")
        with_paths = jax.tree.leaves_with_path(_named(output))
        paths.extend(jax.tree_util.keystr(path) for path, _ in with_paths)
        return [leaf for _, leaf in with_paths]

    _, arrays = checks.trace(leaves, jax.ShapeDtypeStruct(images.shape, np.float32))
    outputs = []
    for number, array in enumerate(arrays):
        has_rows = array.shape[:1] == (len(images),) and array.size
        # A network that ends in a convolution gives [B, K, 1, 1], or [B, 1, 1, K] in JAX.
        is_flat = sum(size > 1 for size in array.shape[1:]) <= 1
        if has_rows and is_flat and jnp.issubdtype(array.dtype, jnp.floating):
            shape = ", ".join(["B", *map(str, array.shape[1:])])
            description = f"{paths[number]} of shape [{shape}]"
            outputs.append(Output(number, array.size // len(images), description))
    return outputs, kinds[0]


def _named(output: Any) -> Any:
    """Returns the part of an output that is called `logits`, or else all of it."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)
