"""The one check of a model and its images, which every attack and the evaluation go through.

What cannot be attacked raises a `ValueError`. What can, but to a misleading figure, is warned of.
Shapes and types are checked everywhere, and values wherever they are concrete.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, jaxprs_in_params

from wscat_jax.attacks.threat import NORMS, ROUNDING, Threat
from wscat_jax.attacks.tracing import AnyArray, LogitsFn, is_traced
from wscat_jax.utils.errors import UserError, check_choice, warn

Loss = Callable[[Array, Array], Array]  # From logits and labels to one value per image.

SOFTMAX = (
    "The model ends in a softmax. Probabilities flatten the attacks' losses, so its robustness "
    "would be overstated. Return the logits from before the softmax."
)
RANDOM = (
    "The model is random: the same images gave other logits the second time. The attacks assume a "
    "fixed model, so their result would mislead. Is the model in inference mode?"
)
CHANGES_STATE = (
    "The model changes its own state when it is called, as batch norm and dropout do in training "
    "mode. Call model.eval() before you attack it."
)
BATCH_DEPENDENT = (
    "An image's logits depend on the other images of its batch, or on its place there, so the "
    "result would mislead. Are batch norm and dropout in inference mode?"
)


def check_epsilon(threat: Threat) -> None:
    check_choice("norm", threat.norm, NORMS)
    largest = threat.largest_epsilon
    for value in () if is_traced(threat.epsilon) else np.ravel(threat.epsilon):
        if not 0 <= value <= largest:
            why = ", a pixel's range" if threat.norm == "linf" else ""
            fix = f" For {value:g} grey levels, write {value:g}/255." * bool(value > largest == 1)
            raise UserError(f"epsilon is {value:g}, but it must lie in [0, {largest:g}]{why}.{fix}")


def check_threat(images: AnyArray, threat: Threat) -> None:
    """Refuses arrays that are no images, and images or an ε that do not fit the bounds."""
    bounds = threat.bounds
    if np.shape(bounds) != (2,) or not -np.inf < bounds[0] < bounds[1] < np.inf:
        raise UserError(f"bounds is {bounds}, but must be two finite numbers, the lower first.")
    if not isinstance(images, AnyArray) or images.ndim != 4:
        raise UserError(
            f"Images must be an array [B, H, W, C], not {_describe(images)}. Add the axes that are "
            "missing, as in x[..., None] or x[:, :, None, None], and drop them inside the model."
        )
    low, high = bounds
    advice = (
        "Divide 0..255 pixels by 255 and move any normalisation inside the model, or give "
        "bounds=(low, high)."
    )
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise UserError(
            f"Images must be floats in [{low:g}, {high:g}], not {images.dtype}. {advice}"
        )
    if not is_traced(images) and images.size:
        values = np.asarray(images)
        lowest, highest = float(values.min()), float(values.max())
        ends = np.array(bounds).astype(images.dtype).astype(float)  # As the images round them.
        slack = ROUNDING * max(1, -low, high)
        if not min(low, ends[0]) - slack <= lowest <= highest <= max(high, ends[1]) + slack:
            raise UserError(
                f"Images must lie in [{low:g}, {high:g}], but span [{lowest:g}, {highest:g}]. "
                + advice
            )
        if lowest < highest <= low + (high - low) / 200:
            warn(
                f"The images span only [{lowest:g}, {highest:g}] of [{low:g}, {high:g}], so "
                "epsilon swamps them. Were they divided by 255 once too often?"
            )
    check_epsilon(threat)


def check_model(logits_fn: LogitsFn, images: Any, labels: AnyArray) -> int:
    """Refuses a model that gives no logits, and labels outside its classes, which it counts."""
    try:
        traced, logits = jax.make_jaxpr(lambda x: logits_fn(x), return_shape=True)(images)
    except Exception as error:
        if type(error).__name__ == "TraceContextError":  # By name, so that Flax is not imported.
            raise UserError(CHANGES_STATE) from error
        raise
    size, shape = images.shape[0], list(getattr(logits, "shape", ()))
    if len(shape) != 2 or shape[0] != size or not jnp.issubdtype(logits.dtype, jnp.floating):
        raise UserError(
            f"logits_fn must return one array of floats [{size}, K] for {size} images, but returns "
            f"{_describe(logits)}. Wrap it to give the logits alone, as in lambda x: model(x)[0]. "
            "For a single logit z, give jnp.stack([-z, z], axis=-1) / 2."
        )
    if shape[1] < 2:
        raise UserError(
            f"logits_fn must return logits [B, K] of at least two classes, but returns "
            f"{_describe(logits)}. For a single logit z, give jnp.hstack([-z, z]) / 2."
        )
    if jnp.shape(labels) != (size,):
        raise UserError(
            f"Labels must be class numbers [{size}], not {_describe(labels)}. For one-hot "
            "labels, give labels.argmax(axis=-1)."
        )
    if not is_traced(labels) and not np.isin(labels, np.arange(shape[1])).all():
        raise UserError(f"The model has {shape[1]} classes: labels must be 0..{shape[1] - 1}.")
    if is_traced(jnp.zeros(()), images, *traced.consts) and _ends_in_softmax(traced.jaxpr):
        warn(SOFTMAX)  # No value can be seen here, but the program can.
    return shape[1]


@functools.cache  # The same function each time, so that it is compiled once.
def logits_and_grad_norms(loss: Loss) -> Callable[[LogitsFn, tuple[Any, Any]], tuple[Array, Array]]:
    """A pure function of a model and `(points, labels)`. The norms are of the input gradients."""

    def measure(logits_fn: LogitsFn, batch: tuple[Array, Array]) -> tuple[Array, Array]:
        def total(points: Array) -> tuple[Array, Array]:
            with jax.default_matmul_precision("float32"):
                logits = logits_fn(points).astype(jnp.float32)
            return loss(logits, batch[1]).sum(), logits

        grad, logits = jax.grad(total, has_aux=True)(batch[0])
        return logits, jnp.abs(grad).sum(axis=(1, 2, 3), dtype=jnp.float32)

    return measure


def output_warnings(logits: np.ndarray | None, grad_norms: np.ndarray | None) -> list[str]:
    """What would make an attack's figure mislead, in words."""
    found = []

    def count(flags: np.ndarray) -> str:
        return f"{flags.sum()} of {len(flags)} images"

    if logits is not None and (broken := ~np.isfinite(logits).all(axis=-1)).any():
        found.append(f"The logits are NaN or infinite at {count(broken)}. NaN counts as wrong.")
    elif logits is not None and logits.min() >= 0 and np.allclose(logits.sum(-1), 1, atol=0.01):
        found.append(SOFTMAX)
    if grad_norms is not None and (broken := ~np.isfinite(grad_norms)).any():
        found.append(
            f"The gradient is NaN or infinite at {count(broken)}. Attacks cannot follow it, and so "
            "overstate the robustness. Look for a sqrt, a log or a division at 0."
        )
    if grad_norms is not None and not grad_norms.all():
        found.append(
            f"Masked gradients: the loss has zero gradient at {count(grad_norms == 0)}, so the "
            "attacks that follow it overstate the robustness."
        )
    return found


def warn_of_outputs(clean: tuple[Any, Any], moved: tuple[Any, Any]) -> None:
    """Takes the logits and gradient norms of the clean images, and of other points within ε.

    Of the other points, only NaN and infinity count: a loss may well be flat where an attack ends.
    """

    def worse(at_clean: np.ndarray, at_moved: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(at_moved), at_clean, at_moved)

    if not is_traced(*jax.tree.leaves((clean, moved))):
        warn(*output_warnings(*jax.tree.map(worse, *jax.device_get((clean, moved)))))


def randomness_warnings(logits_fn: LogitsFn, images: AnyArray) -> list[str]:
    """Tracing would freeze a model's randomness, so it is called as it is."""
    if is_traced(images) or isinstance(logits_fn, jax.stages.Wrapped):
        return []
    first, second = (logits_fn(jnp.asarray(images[:2])) for _ in range(2))
    return [] if is_traced(first) else repeat_warnings(first, second)


def repeat_warnings(logits: AnyArray, logits_again: AnyArray) -> list[str]:
    return [] if _agree(logits, logits_again) else [RANDOM]


def batch_warnings(logits_in_batch: AnyArray, logits_alone: AnyArray) -> list[str]:
    """Takes the logits of one image among others, and in a batch of copies of itself."""
    return [] if _agree(logits_alone, logits_in_batch) else [BATCH_DEPENDENT]


def layout_warnings(shape: tuple[int, ...]) -> list[str]:
    warning = (
        f"Images of shape {shape} seem to have their channels first, which weakens Square. "
        "Give [B, H, W, C], and transpose inside the model."
    )
    return [warning] if shape[1] in (1, 3) and min(shape[2:]) > 4 else []


def _agree(logits: AnyArray, others: AnyArray) -> bool:
    first, second = np.asarray(logits, np.float32), np.asarray(others, np.float32)
    size = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=1e-3 * size + 1e-5, equal_nan=True)


def _ends_in_softmax(jaxpr: Jaxpr) -> bool:
    """Whether the result is an exponential divided by something, in whatever type."""
    producers = {id(result): eqn for eqn in jaxpr.eqns for result in eqn.outvars}
    last = producers.get(id(jaxpr.outvars[0]))
    while last and last.primitive.name == "convert_element_type":
        last = producers.get(id(last.invars[0]))
    if last and last.primitive.name == "div":
        numerator = producers.get(id(last.invars[0]))
        return bool(numerator and numerator.primitive.name == "exp")
    return bool(last and any(map(_ends_in_softmax, jaxprs_in_params(last.params))))


def _describe(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    shapes = [tuple(leaf.shape) for leaf in jax.tree.leaves(value) if hasattr(leaf, "shape")]
    return f"a {type(value).__name__}" + (f" of the shapes {shapes[:4]}" if shapes else "")
