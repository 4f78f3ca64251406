"""Measures a model's size and latency, and keeps some pictures, for a later comparison."""

import statistics
import time
from typing import Any

import jax
import numpy as np

from wscat_jax.evaluation.cache import EvalCache
from wscat_jax.results import ModelProfile, ReportImages
from wscat_jax.runtime.tracing import LogitsFn, as_pytree

MAX_PICTURES = 32
NUM_TIMINGS = 9


def measure(model: LogitsFn, shown: ReportImages, cache: EvalCache) -> ModelProfile:
    image = np.zeros((1, *shown.images[0].shape[1:]), np.float32)
    weights: Any = as_pytree(model, image)
    leaves = jax.tree.leaves(
        weights.variables["params"] if hasattr(weights, "variables") else weights
    )
    pixels = np.stack([view[:MAX_PICTURES] for view in shown.images])
    return ModelProfile(
        num_parameters=getattr(model, "num_parameters", sum(map(np.size, leaves))),
        latency_ms=cache.value(
            f"latency on {jax.default_backend()}", lambda: _latency(weights, image)
        ),
        robust=shown.robust,
        names=np.array(shown.names[:MAX_PICTURES], str),
        pixels=np.rint(255 * pixels).astype(np.uint8),
        predictions=np.argmax(shown.logits, axis=-1)[:, :MAX_PICTURES],
    )


def _latency(model: LogitsFn, image: np.ndarray) -> float:
    """The median, in milliseconds, which the first call's compilation does not move."""
    arguments, seconds = jax.device_put((model, image)), []
    for _ in range(NUM_TIMINGS):
        start = time.perf_counter()
        _logits(*arguments).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds)


@jax.jit
def _logits(model: LogitsFn, images: jax.Array) -> jax.Array:
    return model(images)
