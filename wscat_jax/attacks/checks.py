"""Refuses the arguments that no attack can take, with a `ValueError` that names the fix.

Shapes and types are checked everywhere, and values wherever they are concrete.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, jaxprs_in_params

from wscat_jax.attacks.diagnostics import SOFTMAX
from wscat_jax.attacks.threat import NORMS, ROUNDING, Threat
from wscat_jax.runtime.tracing import AnyArray, LogitsFn, is_traced
from wscat_jax.utils.errors import UserError, check_choice, warn

CHANGES_STATE = (
    "The model changes its own state when it is called, as batch norm and dropout do in training "
    "mode. Call model.eval() before you attack it. To train it, give an objective the module "
    "itself."
)


def check_epsilon(threat: Threat) -> None:
    """Refuses an unknown norm, and a radius that is negative or too large for the bounds."""
    check_choice("norm", threat.norm, NORMS)
    if is_traced(threat.epsilon):
        return
    largest = threat.largest_epsilon
    for value in np.ravel(threat.epsilon):
        if not 0 <= value <= largest:
            why = ", a pixel's range" if threat.norm == "linf" else ""
            fix = (
                f" For {value:g} grey levels, write {value:g}/255." if value > largest == 1 else ""
            )
            raise UserError(f"epsilon is {value:g}, but it must lie in [0, {largest:g}]{why}.{fix}")


def check_threat(images: AnyArray, threat: Threat) -> None:
    """Refuses arrays that are no images, and images or an ε that do not fit the bounds."""
    if is_traced(*jax.tree.leaves(threat.bounds)):  # As in an evaluation, which has checked them.
        return
    if not isinstance(images, AnyArray) or images.ndim != 4:
        raise UserError(
            f"Images must be an array [B, H, W, C], not {_describe(images)}. Add the axes that are "
            "missing, as in x[..., None] or x[:, :, None, None], and drop them inside the model."
        )
    lows, highs = _check_bounds(threat.bounds, images.shape[-1])
    low, high = lows.min(), highs.max()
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
        lowest, highest = (f(values, axis=(0, 1, 2)).astype(float) for f in (np.min, np.max))
        ends = np.array([lows, highs]).astype(images.dtype).astype(float)  # As the images round.
        slack = ROUNDING * max(1, -low, high)
        floor, ceiling = np.minimum(lows, ends[0]) - slack, np.maximum(highs, ends[1]) + slack
        is_inside = (floor <= lowest) & (highest <= ceiling)
        if not is_inside.all():
            c = np.argmin(is_inside)
            channel = f" in channel {c}" if len(lowest) > 1 else ""
            raise UserError(
                f"Images must lie in [{lows[c]:g}, {highs[c]:g}], but span [{lowest[c]:g}, "
                f"{highest[c]:g}]{channel}. {advice}"
            )
        lowest, highest = lowest.min(), highest.max()
        if lowest < highest <= low + (high - low) / 200:
            warn(
                f"The images span only [{lowest:g}, {highest:g}] of [{low:g}, {high:g}], so "
                "epsilon swamps them. Were they divided by 255 once too often?"
            )
    check_epsilon(threat)


def _check_bounds(bounds: Any, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest value of each channel."""
    with contextlib.suppress(TypeError, ValueError):
        ends = (np.asarray(end, float).squeeze() for end in bounds)
        lows, highs = (np.broadcast_to(end, channels) for end in ends)
        if np.all((-np.inf < lows) & (lows < highs) & (highs < np.inf)):
            return lows, highs
    raise UserError(
        f"bounds is {bounds}, but must be two finite numbers, the lower first. Either may also be "
        f"an array with one for each of the {channels} channels."
    )


def trace(function: Callable[[Any], Any], images: Any) -> tuple[Any, Any]:
    """The program of a `function` that calls a model, and the shapes of its result."""
    with _explained():
        return jax.make_jaxpr(lambda x: function(x), return_shape=True)(images)


def as_constant(objective: Callable[[Array], Array], images: Any) -> Callable[[Array], Array]:
    """Stops the gradient to what `objective` closes over, so that no ascent is differentiated."""
    with _explained():
        converted, closed_over = jax.closure_convert(lambda x: objective(x), jnp.asarray(images))
    constants = lax.stop_gradient(closed_over)
    return lambda points: converted(points, *constants)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "TraceContextError":  # By name, so that Flax is not imported.
            raise UserError(CHANGES_STATE) from error
        raise


def check_logits(
    logits_fn: LogitsFn, images: Any, labels: AnyArray, *, takes_soft: bool = False
) -> int:
    """Refuses a model that gives no logits, and labels outside its classes, which it counts."""
    traced, logits = trace(logits_fn, images)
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
    is_soft = takes_soft and list(jnp.shape(labels)) == shape
    if jnp.shape(labels) != (size,) and not is_soft:
        raise UserError(
            f"Labels must be class numbers [{size}], not {_describe(labels)}. For one-hot "
            "labels, give labels.argmax(axis=-1), and for a column of numbers, labels[:, 0]."
        )
    if not (is_soft or is_traced(labels)) and not np.isin(labels, np.arange(shape[1])).all():
        raise UserError(f"The model has {shape[1]} classes: labels must be 0..{shape[1] - 1}.")
    if is_traced(jnp.zeros(()), images, *traced.consts) and _ends_in_softmax(traced.jaxpr):
        warn(SOFTMAX)  # No value can be seen here, but the program can.
    return shape[1]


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
