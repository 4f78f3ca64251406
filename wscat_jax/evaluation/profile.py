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


def measure(model: LogitsFn, report_images: ReportImages, cache: EvalCache) -> ModelProfile:
    """Returns the model's number of parameters and its latency, with the report's first pictures.

    The latency is measured once for each kind of device, and is then kept in the `cache`.
    """
    clean_images, _ = report_images.images
    image = np.zeros((1, *clean_images.shape[1:]), np.float32)
    pytree = as_pytree(model, image)
    latency_entry = f"latency on {jax.default_backend()}"
    pixels = np.stack([view[:MAX_PICTURES] for view in report_images.images])
    return ModelProfile(
        num_parameters=_count_parameters(model, pytree),
        latency_ms=cache.value(latency_entry, lambda: _latency_ms(pytree, image)),
        robust=report_images.robust,
        names=np.array(report_images.names[:MAX_PICTURES], str),
        pixels=np.rint(255 * pixels).astype(np.uint8),
        predictions=np.argmax(report_images.logits, axis=-1)[:, :MAX_PICTURES],
    )


def _count_parameters(model: Any, pytree: Any) -> int:
    """Returns the number of parameters that the model states, or else that of its `pytree`.

    Of a `Classifier`, the batch statistics do not count.
    """
    if hasattr(model, "num_parameters"):
        return model.num_parameters
    parameters = pytree.variables["params"] if hasattr(pytree, "variables") else pytree
    return sum(np.size(leaf) for leaf in jax.tree.leaves(parameters))


def _latency_ms(model: LogitsFn, image: np.ndarray) -> float:
    """Returns the median time of a forward pass, in milliseconds.

    The first call includes the compilation, which does not move the median.
    """
    arguments = jax.device_put((model, image))
    seconds = []
    for _ in range(NUM_TIMINGS):
        start = time.perf_counter()
        _logits(*arguments).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds)


@jax.jit
def _logits(model: LogitsFn, images: jax.Array) -> jax.Array:
    """Runs the model as a compiled program that takes its weights as arguments."""
    return model(images)
