"""The probe of a model's behaviour, which finds what would make an attack's figure mislead.

The attacks turn its findings into warnings. An evaluation refuses the model, in `check_model`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wscat_jax.attacks.criteria import Loss
from wscat_jax.runtime.tracing import AnyArray, LogitsFn, is_traced

# From `(images, labels)` to their logits and gradient norms. It pads its batch with copies.
Measure = Callable[[tuple[Any, Any]], tuple[Any, Any]]

TOLERANCE = 1e-3  # Of a logit's size. Devices and batches round otherwise, by far less than this.
GAP_TOLERANCE = 1e-2  # Of a logit's distance from the largest.
FLOAT_TOLERANCE = 1e-6  # Of a logit's size: a few steps of float32.
MIN_TOLERANCE = 1e-5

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
    """A `Measure` that takes the model first. The norms are of the `loss`'s input gradients."""

    def forward(logits_fn: LogitsFn, images: Array) -> Array:
        with jax.default_matmul_precision("float32"):
            return logits_fn(images).astype(jnp.float32)

    def measure(logits_fn: LogitsFn, batch: tuple[Array, Array]) -> tuple[Array, Array | None]:
        if loss is None:
            return forward(logits_fn, batch[0]), None

        def total(images: Array) -> tuple[Array, Array]:
            logits = forward(logits_fn, images)
            return loss(logits, batch[1]).sum(), logits

        grad, logits = jax.grad(total, has_aux=True)(batch[0])
        return logits, jnp.abs(grad).sum(axis=(1, 2, 3), dtype=jnp.float32)

    return measure


def probe(
    measure: Measure,
    images: AnyArray,
    labels: AnyArray,
    *,
    moved: AnyArray | None = None,
    retraced: Measure | None = None,
) -> list[str]:
    """Looks at the model's outputs on the `images`, and on the first of them alone.

    Args:
        measure: runs the model.
        images: at least one.
        labels: their classes.
        moved: a point within ε of each image. Only NaN and infinity count there, since a loss may
            well be flat where an attack ends.
        retraced: runs a second trace of the model. A trace freezes any randomness.
    """
    clean = measure((images, labels))
    if is_traced(*clean):
        return []
    logits, grad_norms = clean = jax.device_get(clean)
    if moved is not None:
        at_moved = jax.device_get(measure((moved, labels)))
        logits, grad_norms = jax.tree.map(_unless_broken, clean, at_moved)
    found = in_logits(logits)
    if grad_norms is not None:
        found += in_gradients(grad_norms)
    if retraced and not agree(clean[0], retraced((images, labels))[0]):
        found.append(RANDOM)
    if not agree(measure((images[:1], labels[:1]))[0], clean[0][:1]):
        found.append(MIXED_BATCH)
    return found


def in_gradients(norms: np.ndarray) -> list[str]:
    found = []
    if (broken := ~np.isfinite(norms)).any():
        found.append(
            f"The gradient is NaN or infinite at {count(broken)}. Attacks cannot follow it, and "
            "so overstate the robustness. Look for a sqrt, a log or a division at 0."
        )
    if not norms.all():
        found.append(
            f"Masked gradients: the loss has zero gradient at {count(norms == 0)}, so the "
            "attacks that follow it overstate the robustness."
        )
    return found


def in_two_calls(logits_fn: LogitsFn, images: AnyArray) -> list[str]:
    """Tracing would freeze a model's randomness, so it is called as it is."""
    if is_traced(images) or isinstance(logits_fn, jax.stages.Wrapped):
        return []
    first, second = (logits_fn(jnp.asarray(images[:2])) for _ in range(2))
    return [] if is_traced(first) or agree(first, second) else [RANDOM]


def in_layout(shape: tuple[int, ...]) -> list[str]:
    message = (
        f"Images of shape {shape} seem to have their channels first, which weakens Square. "
        "Give [B, H, W, C], and transpose inside the model."
    )
    return [message] if shape[1] in (1, 3) and min(shape[2:]) > 4 else []


def in_logits(logits: np.ndarray) -> list[str]:
    if (broken := ~np.isfinite(logits.max(axis=-1))).any():  # Some classes may be masked by -inf.
        return [f"The logits are NaN or infinite at {count(broken)}. NaN counts as wrong."]
    return [SOFTMAX] if are_probabilities(logits) else []


def are_probabilities(outputs: np.ndarray) -> bool:
    return bool(outputs.min() >= 0 and np.allclose(outputs.sum(-1), 1, atol=0.01))


def _unless_broken(at_clean: np.ndarray, at_moved: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(at_moved), at_clean, at_moved)


def count(flags: np.ndarray) -> str:
    return f"{flags.sum()} of {len(flags)} images"


def agree(logits: AnyArray, others: AnyArray) -> bool:
    """Returns whether two sets of logits [B, K] differ by no more than rounding.

    Each logit has its own tolerance, which goes by its own size and by the typical size of an
    image's two largest logits. So a mask, or any one huge logit, loosens only its own comparison.
    """
    first, second = np.asarray(logits, np.float64), np.asarray(others, np.float64)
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
