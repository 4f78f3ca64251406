"""Looks for behaviour of a model that would make an attack's result misleading.

The functions here return warnings as sentences. The attacks pass them on as Python warnings. An
evaluation refuses the model for the worst of them, in `evaluation/model_check.py`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wscat_jax.attacks.criteria import Loss
from wscat_jax.attacks.threat import image_axes
from wscat_jax.runtime.tracing import AnyArray, LogitsFn, is_traced

# Maps `(images, labels)` to their logits and gradient norms. It pads a short batch with copies.
Measure = Callable[[tuple[Any, Any]], tuple[Any, Any]]

# How far two logits may differ and still count as equal. Other devices and batch sizes round
# differently, but by far less than this.
TOLERANCE = 1e-3  # A share of the logit's size.
GAP_TOLERANCE = 1e-2  # A share of the logit's distance from the largest one.
FLOAT_TOLERANCE = 1e-6  # A share of the logit's size that is a few steps of float32.
MIN_TOLERANCE = 1e-5  # An absolute difference.

SOFTMAX = (
    "The model ends in a softmax. Probabilities flatten the attacks' losses, so its robustness "
    "would be overstated. Return the logits from before the softmax."
)
RANDOM = (
    "The model is random: the same images gave other logits the second time. The attacks assume a "
    "fixed model, so their result would mislead. Is the model in inference mode?"
)
MIXED_BATCH = (
    "An image's logits depend on the other images of its batch, or on its place there, so the "
    "result would mislead. Are batch norm and dropout in inference mode?"
)


@functools.cache  # The same function each time, so that it is compiled once.
def logits_and_grad_norms(loss: Loss | None) -> Callable[[LogitsFn, tuple[Any, Any]], Any]:
    """Returns a function from `(logits_fn, (images, labels))` to logits and gradient norms.

    Each norm is the L1 norm of the gradient of `loss` with respect to one image. Without a `loss`,
    the norms are None.
    """

    def forward(logits_fn: LogitsFn, images: Array) -> Array:
        with jax.default_matmul_precision("float32"):
            return logits_fn(images).astype(jnp.float32)

    def measure(logits_fn: LogitsFn, batch: tuple[Array, Array]) -> tuple[Array, Array | None]:
        images, labels = batch
        if loss is None:
            return forward(logits_fn, images), None

        def total(points: Array) -> tuple[Array, Array]:
            logits = forward(logits_fn, points)
            return loss(logits, labels).sum(), logits

        grad, logits = jax.grad(total, has_aux=True)(images)
        return logits, jnp.abs(grad).sum(axis=image_axes(grad), dtype=jnp.float32)

    return measure


def probe(
    measure: Measure,
    images: AnyArray,
    labels: AnyArray,
    *,
    moved: AnyArray | None = None,
    retraced: Measure | None = None,
) -> list[str]:
    """Runs the model on the images, and returns a warning for each misleading behaviour.

    It looks for logits or gradients that are not finite, gradients of zero, a final softmax,
    randomness, and logits that change when the first image is run alone. Inside `jit` no value
    can be seen, and there are no warnings.

    Args:
        measure: runs the model.
        images: at least one image.
        labels: their classes.
        moved: a point within ε of each image. Only NaN and infinity count there, since a loss may
            well be flat where an attack ends.
        retraced: runs a second trace of the model. A trace freezes any randomness, so randomness
            shows only as a difference between two traces.
    """
    at_clean = measure((images, labels))
    if is_traced(*at_clean):
        return []
    at_clean = jax.device_get(at_clean)
    clean_logits, _ = at_clean

    logits, grad_norms = at_clean
    if moved is not None:
        at_moved = jax.device_get(measure((moved, labels)))
        logits, grad_norms = jax.tree.map(_with_non_finite, at_clean, at_moved)
    warnings = logit_warnings(logits)
    if grad_norms is not None:
        warnings += gradient_warnings(grad_norms)

    if retraced:
        retraced_logits, _ = retraced((images, labels))
        if not logits_agree(clean_logits, retraced_logits):
            warnings.append(RANDOM)
    logits_alone, _ = measure((images[:1], labels[:1]))
    if not logits_agree(logits_alone, clean_logits[:1]):
        warnings.append(MIXED_BATCH)
    return warnings


def gradient_warnings(norms: np.ndarray) -> list[str]:
    """Returns a warning if any of the gradients' norms is not finite, and one if any is zero."""
    warnings = []
    is_broken = ~np.isfinite(norms)
    if is_broken.any():
        warnings.append(
            f"The gradient is NaN or infinite at {describe_count(is_broken)}. Attacks cannot "
            "follow it, and so overstate the robustness. Look for a sqrt, a log or a division at 0."
        )
    is_zero = norms == 0
    if is_zero.any():
        warnings.append(
            f"Masked gradients: the loss has zero gradient at {describe_count(is_zero)}, so the "
            "attacks that follow it overstate the robustness."
        )
    return warnings


def randomness_warnings(logits_fn: LogitsFn, images: AnyArray) -> list[str]:
    """Calls the model twice on the same images, and returns a warning if the logits differ.

    The model is called directly, since tracing would freeze its randomness. For the same reason,
    a model under `jit` is not checked.
    """
    if is_traced(images) or isinstance(logits_fn, jax.stages.Wrapped):
        return []
    first = logits_fn(jnp.asarray(images[:2]))
    second = logits_fn(jnp.asarray(images[:2]))
    if is_traced(first) or logits_agree(first, second):
        return []
    return [RANDOM]


def layout_warnings(shape: tuple[int, ...]) -> list[str]:
    """Returns a warning if a batch of this shape looks like [B, C, H, W]."""
    has_channels_first = len(shape) == 4 and shape[1] in (1, 3) and min(shape[2:]) > 4
    if not has_channels_first:
        return []
    return [
        f"Images of shape {shape} seem to have their channels first, which weakens Square. "
        "Give [B, H, W, C], and transpose inside the model."
    ]


def logit_warnings(logits: np.ndarray) -> list[str]:
    """Returns a warning if the logits are not finite, or if they are really probabilities."""
    is_broken = ~np.isfinite(logits.max(axis=-1))  # Some classes may be masked by -inf.
    if is_broken.any():
        return [
            f"The logits are NaN or infinite at {describe_count(is_broken)}. NaN counts as wrong."
        ]
    return [SOFTMAX] if are_probabilities(logits) else []


def are_probabilities(outputs: np.ndarray) -> bool:
    """Returns whether no output is negative, and those of each image add up to about 1."""
    return bool(outputs.min() >= 0 and np.allclose(outputs.sum(-1), 1, atol=0.01))


def _with_non_finite(at_clean: np.ndarray, at_moved: np.ndarray) -> np.ndarray:
    """Returns the clean values, with any NaN or infinity of the moved ones in its place."""
    return np.where(np.isfinite(at_moved), at_clean, at_moved)


def describe_count(flags: np.ndarray) -> str:
    """Returns a phrase such as "3 of 24 images", for one flag for each image."""
    return f"{flags.sum()} of {len(flags)} images"


def logits_agree(logits: AnyArray, others: AnyArray) -> bool:
    """Returns whether two sets of logits [B, K] differ by no more than rounding.

    Each logit has its own tolerance, which goes by its own size and by the typical size of an
    image's two largest logits. So a mask, or any one huge logit, loosens only its own comparison.
    """
    first = np.asarray(logits, np.float64)
    second = np.asarray(others, np.float64)
    if first.shape[-1] != second.shape[-1]:
        return False
    finite = np.nan_to_num(first.astype(np.float32)).astype(np.float64)
    top_two = np.sort(finite, axis=-1)[:, -2:]
    typical_size = np.quantile(np.abs(top_two), 0.5, method="lower")
    by_size = TOLERANCE * (np.abs(finite) + typical_size)
    # A large offset that all classes share says nothing of rounding. The gaps between them do.
    typical_lead = np.quantile(np.ptp(top_two, axis=-1), 0.5, method="lower")
    gaps = top_two[:, -1:] - finite
    by_gap = GAP_TOLERANCE * (1 + typical_lead + gaps) + FLOAT_TOLERANCE * np.abs(finite)
    tolerance = np.minimum(by_size, by_gap) + MIN_TOLERANCE
    return bool(np.isclose(first, second, rtol=0, atol=tolerance, equal_nan=True).all())
