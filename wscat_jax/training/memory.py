"""Refuses a training step that does not fit in a device's memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from wscat_jax.models.classifier import AnyNetwork
from wscat_jax.runtime import gpus
from wscat_jax.training.state import StepSpec
from wscat_jax.utils.errors import UserError, gibibytes

COPIES_OF_WEIGHTS = 4  # The weights, their gradient, their momentum and their average.
BYTES_PER_WEIGHT = 4  # They are kept in float32.


def compiled_bytes(compiled: Any) -> int:
    """Returns the compiler's figure for the bytes that one device needs to run the program."""
    analysis = compiled.memory_analysis()
    results = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return analysis.argument_size_in_bytes + analysis.temp_size_in_bytes + results


def device_bytes() -> int:
    """Returns the bytes that JAX may use on one device. CPU devices share the host's."""
    return _accelerator_bytes() or psutil.virtual_memory().total // jax.local_device_count()


def _accelerator_bytes() -> int | None:
    """Returns the limit of XLA's allocator on an accelerator, or None on a CPU."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit")


def check_shapes(spec: StepSpec, image_shape: tuple[int, ...], batch_size: int) -> None:
    """Refuses, without compiling, a step whose weights and one forward pass alone do not fit."""
    num_weights, num_activations = count_weights_and_activations(spec.network, image_shape)
    weight_bytes = BYTES_PER_WEIGHT * COPIES_OF_WEIGHTS * num_weights
    pass_bytes = spec.dtype.itemsize * num_activations * (batch_size // jax.device_count())
    check(weight_bytes + pass_bytes, spec, image_shape, batch_size)


def check(needed: int, spec: StepSpec, image_shape: tuple[int, ...], batch_size: int) -> None:
    """Refuses a step whose `needed` bytes are more than JAX may use on a device.

    The other arguments describe the step in the message.
    """
    limit = device_bytes()
    if needed <= limit:
        return
    message = (
        f"A step of {spec.network.architecture} on {batch_size} images of {image_shape[0]} x "
        f"{image_shape[1]} needs at least {gibibytes(needed)} of memory, but JAX may use "
        f"{gibibytes(limit)} of a device. Lower train.batch_size or data.image_size, or choose a "
        "smaller model."
    )
    raise UserError(f"{message} {gpus.MEMORY_ADVICE}" if _accelerator_bytes() else message)


@functools.lru_cache(maxsize=16)
def count_weights_and_activations(
    network: AnyNetwork, image_shape: tuple[int, ...]
) -> tuple[int, int]:
    """Returns the network's number of weights, and its number of activations for one image."""
    init = functools.partial(network.init, mutable=True, capture_intermediates=True)
    images = jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
    shapes = jax.eval_shape(init, jax.random.key(0), images)

    def count(tree: Any) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(tree))

    return count(shapes["params"]), count(shapes["intermediates"])
