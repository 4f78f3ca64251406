"""Refuses the arguments that no attack can take, with a `ValueError` that names the fix.

Shapes and types are always checked. Values are checked unless they are traced, as inside `jit`.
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
SCALING_ADVICE = (
    "Divide 0..255 pixels by 255 and move any normalisation inside the model, or give "
    "bounds=(low, high)."
)
# Images that stay within 1/200 of the range have probably been divided by 255 twice.
TOO_DARK_RATIO = 200
MAX_SHAPES_SHOWN = 4


def check_epsilon(threat: Threat) -> None:
    """Refuses an unknown norm, and a radius that is negative or too large for the bounds."""
    check_choice("norm", threat.norm, NORMS)
    if is_traced(threat.epsilon):
        return
    largest = threat.largest_epsilon
    for value in np.ravel(threat.epsilon):
        if 0 <= value <= largest and np.isfinite(value):
            continue
        reason = ", a pixel's range" if threat.norm == "linf" else ""
        message = f"epsilon is {value:g}, but it must lie in [0, {largest:g}]{reason}."
        if largest == 1 and value > 1:
            message += f" For {value:g} grey levels, write {value:g}/255."
        raise UserError(message)


def check_threat(images: AnyArray, threat: Threat) -> None:
    """Refuses an array that is not a batch of inputs, and inputs or an ε that exceed the bounds."""
    if is_traced(*jax.tree.leaves(threat.bounds)):  # As in an evaluation, which has checked them.
        return
    if not isinstance(images, AnyArray) or images.ndim < 2:
        raise UserError(
            f"The inputs must be a batch, such as [B, H, W, C] or [B, D], not {_describe(images)}. "
            "If each is a single number, give x[:, None]."
        )
    lows, highs = _bounds_by_channel(threat.bounds, images.shape[-1])
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise UserError(
            f"Images must be floats in [{lows.min():g}, {highs.max():g}], not {images.dtype}. "
            f"{SCALING_ADVICE}"
        )
    if not is_traced(images) and images.size:
        _check_pixel_range(np.asarray(images), lows, highs)
    check_epsilon(threat)


def check_suits_square(images: AnyArray) -> None:
    """Refuses inputs that are not images, since Square changes squares of pixels."""
    if images.ndim != 4:
        raise UserError(
            f"Square, which is a part of AutoAttack, needs images [B, H, W, C], not "
            f"{_describe(images)}. The other attacks, such as apgd_targeted, take any shape."
        )


def _check_pixel_range(images: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> None:
    """Refuses pixels outside the bounds of their channel, and warns of images that are too dark."""
    all_but_channels = tuple(range(images.ndim - 1))
    minima = images.min(axis=all_but_channels).astype(float)
    maxima = images.max(axis=all_but_channels).astype(float)
    low, high = lows.min(), highs.max()

    # A pixel at a bound may lie beyond it once it is rounded to the type of the images.
    rounded_lows = lows.astype(images.dtype).astype(float)
    rounded_highs = highs.astype(images.dtype).astype(float)
    ends = np.concatenate([lows, highs])
    slack = ROUNDING * np.abs(ends).max(initial=1, where=np.isfinite(ends))
    floor = np.minimum(lows, rounded_lows) - slack
    ceiling = np.maximum(highs, rounded_highs) + slack
    is_inside = (floor <= minima) & (maxima <= ceiling) & np.isfinite([minima, maxima]).all(axis=0)
    if not is_inside.all():
        channel = np.argmin(is_inside)
        place = f" in channel {channel}" if len(minima) > 1 else ""
        raise UserError(
            f"Images must lie in [{lows[channel]:g}, {highs[channel]:g}], but span "
            f"[{minima[channel]:g}, {maxima[channel]:g}]{place}. {SCALING_ADVICE}"
        )

    darkest, brightest = minima.min(), maxima.max()
    if np.isfinite(ends).all() and darkest < brightest <= low + (high - low) / TOO_DARK_RATIO:
        warn(
            f"The images span only [{darkest:g}, {brightest:g}] of [{low:g}, {high:g}], so "
            "epsilon swamps them. Were they divided by 255 once too often?"
        )


def _bounds_by_channel(bounds: Any, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lowest and the highest value of each channel, or refuses malformed bounds."""
    with contextlib.suppress(TypeError, ValueError):
        low, high = bounds
        lows = np.broadcast_to(np.asarray(low, float).squeeze(), channels)
        highs = np.broadcast_to(np.asarray(high, float).squeeze(), channels)
        if np.all(lows < highs):
            return lows, highs
    raise UserError(
        f"bounds is {bounds}, but must be two numbers, the lower first. Either may also be "
        f"an array with one for each of the {channels} channels."
    )


def trace(function: Callable[[Any], Any], images: Any) -> tuple[Any, Any]:
    """Traces a function that calls a model, and returns its jaxpr and the shapes of its result.

    It refuses a model that changes its own state.
    """
    with _refusing_state_changes():
        return jax.make_jaxpr(lambda x: function(x), return_shape=True)(images)


def as_constant(objective: Callable[[Array], Array], images: Any) -> Callable[[Array], Array]:
    """Returns `objective` with no gradient to the arrays that it closes over, such as weights.

    An ascent of the result is therefore never differentiated. `images` are an example of its input.
    """
    with _refusing_state_changes():
        converted, closed_over = jax.closure_convert(lambda x: objective(x), jnp.asarray(images))
    constants = lax.stop_gradient(closed_over)
    return lambda points: converted(points, *constants)


@contextlib.contextmanager
def _refusing_state_changes() -> Iterator[None]:
    """Turns Flax's error for a module that changes its state in a trace into a `UserError`."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "TraceContextError":  # By name, so that Flax is not imported.
            raise UserError(CHANGES_STATE) from error
        raise


def check_logits(
    logits_fn: LogitsFn, images: Any, labels: AnyArray, *, takes_soft: bool = False
) -> int:
    """Refuses a model that returns no logits [B, K], and labels that do not fit it. Returns K.

    Args:
        logits_fn: the model, which is traced and not run.
        images: a batch, or just its shape and type.
        labels: class numbers [B].
        takes_soft: whether the labels may also be probabilities [B, K].
    """
    traced, logits = trace(logits_fn, images)
    batch_size = images.shape[0]
    num_classes = _count_classes(logits, batch_size)
    is_soft = takes_soft and jnp.shape(labels) == (batch_size, num_classes)
    if not is_soft:
        _check_class_numbers(labels, batch_size, num_classes)

    # Inside `jit` no value can be seen, but the program can. There even a new array is traced.
    is_inside_trace = is_traced(jnp.zeros(()), images, *traced.consts)
    if is_inside_trace and _ends_in_softmax(traced.jaxpr):
        warn(SOFTMAX)
    return num_classes


def _count_classes(logits: Any, batch_size: int) -> int:
    """Returns K if a model's output is floats [batch_size, K] with K > 1, or else refuses it."""
    shape: tuple[int, ...] = getattr(logits, "shape", ())
    if len(shape) != 2 or shape[0] != batch_size or not jnp.issubdtype(logits.dtype, jnp.floating):
        raise UserError(
            f"logits_fn must return one array of floats [{batch_size}, K] for {batch_size} images, "
            f"but returns {_describe(logits)}. Wrap it to give the logits alone, as in "
            "lambda x: model(x)[0]. For a single logit z, give jnp.stack([-z, z], axis=-1) / 2."
        )
    _, num_classes = shape
    if num_classes < 2:
        raise UserError(
            f"logits_fn must return logits [B, K] of at least two classes, but returns "
            f"{_describe(logits)}. For a single logit z, give jnp.hstack([-z, z]) / 2."
        )
    return num_classes


def _check_class_numbers(labels: AnyArray, batch_size: int, num_classes: int) -> None:
    """Refuses labels that are not one number from 0 to `num_classes` - 1 for each image."""
    if jnp.shape(labels) != (batch_size,):
        raise UserError(
            f"Labels must be class numbers [{batch_size}], not {_describe(labels)}. For one-hot "
            "labels, give labels.argmax(axis=-1), and for a column of numbers, labels[:, 0]."
        )
    if not is_traced(labels) and not np.isin(labels, np.arange(num_classes)).all():
        raise UserError(
            f"The model has {num_classes} classes: labels must be 0..{num_classes - 1}."
        )


def _ends_in_softmax(jaxpr: Jaxpr) -> bool:
    """Returns whether a program's result is an exponential divided by something.

    It looks through changes of type, and into a nested program that computes the result.
    """
    producers = {}
    for equation in jaxpr.eqns:
        for variable in equation.outvars:
            producers[id(variable)] = equation
    last = producers.get(id(jaxpr.outvars[0]))
    while last and last.primitive.name == "convert_element_type":
        last = producers.get(id(last.invars[0]))
    if not last:
        return False
    if last.primitive.name == "div":
        numerator = producers.get(id(last.invars[0]))
        return numerator is not None and numerator.primitive.name == "exp"
    return any(_ends_in_softmax(inner) for inner in jaxprs_in_params(last.params))


def _describe(value: Any) -> str:
    """Returns a phrase for an error message, with the type of a value and its arrays' shapes."""
    if hasattr(value, "shape"):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    description = f"a {type(value).__name__}"
    shapes = [tuple(leaf.shape) for leaf in jax.tree.leaves(value) if hasattr(leaf, "shape")]
    if shapes:
        description += f" of the shapes {shapes[:MAX_SHAPES_SHOWN]}"
    return description
