"""Runs a model over any number of host rows, in a few fixed shapes, on all local devices."""

import functools
import logging
import math
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from wscat_jax.runtime import threads
from wscat_jax.runtime.tracing import LogitsFn, as_pytree, callback_backend, product_bytes
from wscat_jax.utils.errors import is_out_of_memory

MIN_BATCH_SIZE = 8
MIN_BATCH_PIXELS = 2**12  # Padding to fewer costs less than compiling for them.
MAX_BATCH_SIZE = 512  # For each accelerator. The host holds several batches of the attacks' state.
MAX_THREADS = 4
COPIES_OF_PRODUCTS = 2  # What a gradient holds, as a multiple of the results of the products.
COPIES_OF_IMAGE = 24  # An attack's state, before and after a step.

log = logging.getLogger(__name__)


class _Batch(NamedTuple):
    model: LogitsFn  # For batches of this size.
    rows: Any  # On the devices, padded with copies of the last row.
    num_real: int  # How many of them are not padding.


class Batcher:
    """Holds a model's weights on the devices, and passes batches of rows through it.

    Rows are a pytree of host arrays with one row per image, and so are the results. An accelerator
    holds one batch at a time, so its memory does not depend on the number of rows. Whenever memory
    runs out, the batches are halved.

    Attributes:
        num_threads: how many batches are worked on together. It is 1, except on a lone CPU device,
            where XLA spreads one small batch poorly over the cores.
    """

    def __init__(
        self, logits_fn: LogitsFn, image_shape: tuple[int, ...], batch_size: int | None = None
    ) -> None:
        # A model that runs outside JAX spreads a batch over its own cores, and compiles nothing.
        devices, backend = jax.local_devices(), jax.default_backend()
        trial = jax.ShapeDtypeStruct((batch_size or MIN_BATCH_SIZE, *image_shape), np.float32)
        if outside := callback_backend(logits_fn, trial):
            devices = devices[:1]
        self._num_devices, self._is_outside = len(devices), bool(outside)
        self._per_device = (
            -(-batch_size // len(devices))
            if batch_size
            else default_size(logits_fn, image_shape, outside, free_bytes(devices[0]))
        )
        self._has_one_map_size = backend == "cpu" and not outside
        is_lone_cpu = backend == "cpu" and len(devices) == 1 and not outside
        self.num_threads = min(os.cpu_count() or 1, MAX_THREADS) if is_lone_cpu else 1
        mesh = Mesh(devices, ("batch",))
        self._sharded = NamedSharding(mesh, PartitionSpec("batch"))
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self.logits_fn, self._image_shape = logits_fn, image_shape
        self._models: dict[int, LogitsFn] = {}
        self._weights: dict[int, tuple[Any, Array]] = {}
        self._programs: dict[tuple[Any, ...], Any] = {}

    @property
    def sizes(self) -> list[int]:
        """The batch sizes that are compiled for, largest first."""
        height, width, _ = self._image_shape
        smallest = np.clip(MIN_BATCH_PIXELS // (height * width), 2, MIN_BATCH_SIZE)
        halves = [self._per_device >> shift for shift in range(1, self._per_device.bit_length())]
        smaller = halves if self._is_outside else [n for n in halves[1::2] if n >= smallest]
        return [self._num_devices * size for size in (self._per_device, *smaller)]

    @property
    def capacity(self) -> int:
        """How many rows are worked on at the same time."""
        return self.sizes[0] * self.num_threads

    @property
    def model(self) -> LogitsFn:
        """The model as a pytree on the devices, for batches of the largest size."""
        return self._model(self.sizes[0])

    def map(self, step: Callable[..., Any], rows: Any) -> Any:
        """`step(logits_fn, batch)` over all `rows`. A CPU compiles it for one size only."""

        def job(batch: _Batch) -> threads.Job[Any]:
            program = self._program(_jit(step, self._sharded), batch.model, batch.rows)
            return lambda stop: _fetch(program(batch.model, batch.rows), batch.num_real)

        return self._run(job, rows, num_sizes=1 if self._has_one_map_size else None)

    def repeat(
        self, step: Callable[..., Any], rows: Any, state: Any, schedule: np.ndarray, span: range
    ) -> Any:
        """Applies `state = step(logits_fn, batch, state, schedule[i])` to `rows`, for i in `span`.

        The host drives this loop, because on the CPU the gradient of a stock convolution is far
        slower inside a compiled one. The schedule and the counter i stay on the devices, so the
        host sends nothing per step and waits once per batch.
        """
        jitted = _jit_with_counter(step, self._sharded, self._replicated)
        schedule, first = jax.device_put((schedule, np.int32(span.start)), self._replicated)

        def job(batch: _Batch) -> threads.Job[Any]:
            fixed, start = batch.rows
            program = self._program(jitted, batch.model, fixed, start, schedule, first)

            def loop(stop: threading.Event) -> Any:
                state, index = start, first
                for _ in span:
                    if stop.is_set():
                        break
                    state, index = program(batch.model, fixed, state, schedule, index)
                return _fetch(state, batch.num_real)

            return loop

        return self._run(job, (rows, state))

    def _run(
        self, job: Callable[[_Batch], threads.Job[Any]], rows: Any, num_sizes: int | None = None
    ) -> Any:
        while True:
            try:
                jobs = map(job, self._batches(rows, self.sizes[:num_sizes]))
                results = threads.run_all(jobs, self.num_threads)
                break
            except Exception as error:
                if self._per_device == 1 or not is_out_of_memory(error):
                    raise
            self._per_device //= 2
            log.info("Memory ran out, so batches now have %d images.", self.sizes[0])
        return jax.tree.map(lambda *parts: np.concatenate(parts), *results)

    def _batches(self, rows: Any, sizes: list[int]) -> Iterator[_Batch]:
        """Each has the largest of `sizes` that the rows left fill to over three quarters."""
        start, total = 0, len(jax.tree.leaves(rows)[0])
        while start < total:
            size = next((size for size in sizes if total - start > 0.75 * size), sizes[-1])
            padded = take(rows, np.minimum(np.arange(start, start + size), total - 1))
            count = min(size, total - start)
            yield _Batch(self._model(size), jax.device_put(padded, self._sharded), count)
            start += size

    def _program(self, jitted: Any, *arguments: Any) -> Any:
        """Compiles ahead of the call, since other threads lack the caller's JAX settings."""
        shapes = (leaf.shape for leaf in jax.tree.leaves(arguments))
        signature = jitted, jax.tree.structure(arguments[1:]), *shapes
        if signature not in self._programs:
            self._programs[signature] = jitted.lower(*arguments).compile()
        return self._programs[signature]

    def _model(self, size: int) -> LogitsFn:
        if size not in self._models:
            images = jax.ShapeDtypeStruct((size, *self._image_shape), np.float32)
            model = as_pytree(self.logits_fn, images)
            self._models[size] = jax.tree.map(self._on_devices, model)
        return self._models[size]

    def _on_devices(self, weight: Any) -> Array:
        """One copy for all sizes. The original is held too, so that its id stays its own."""
        if id(weight) not in self._weights:
            self._weights[id(weight)] = weight, jax.device_put(weight, self._replicated)
        return self._weights[id(weight)][1]


def take(rows: Any, which: np.ndarray) -> Any:
    return jax.tree.map(lambda array: array[which], rows)


def free_bytes(device: Any) -> int | None:
    """What an accelerator has left. A CPU states nothing."""
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats.get("bytes_in_use", 0) if "bytes_limit" in stats else None


def default_size(
    logits_fn: Any, image_shape: tuple[int, ...], outside: str | None, free: int | None
) -> int:
    """Images per device: enough to fill an accelerator, or few enough for a CPU's caches.

    Args:
        logits_fn: the model.
        image_shape: [H, W, C].
        outside: its `callback_backend`.
        free: the `free_bytes` of JAX's device.
    """
    if outside == "cuda":
        fitting = logits_fn.max_batch_size(image_shape)
    elif free and not outside:
        images = jax.ShapeDtypeStruct((MIN_BATCH_SIZE, *image_shape), np.float32)
        per_image = COPIES_OF_PRODUCTS * product_bytes(logits_fn, images) // MIN_BATCH_SIZE
        fitting = free // (per_image + COPIES_OF_IMAGE * 4 * math.prod(image_shape))
    else:
        pixels = 2**16 if outside else 2**14  # Each call of PyTorch has a cost of its own.
        return int(np.clip(pixels // math.prod(image_shape[:2]), MIN_BATCH_SIZE, 256))
    return min(2 ** int(math.log2(max(fitting, 1))), MAX_BATCH_SIZE)


@functools.cache
def _jit(step: Callable[..., Any], sharded: NamedSharding) -> Any:
    return jax.jit(step, out_shardings=sharded)


@functools.cache
def _jit_with_counter(
    step: Callable[..., Any], sharded: NamedSharding, replicated: NamedSharding
) -> Any:
    def counting(model: LogitsFn, batch: Any, state: Any, schedule: Array, index: Array) -> Any:
        return step(model, batch, state, schedule[index]), index + 1

    return jax.jit(counting, out_shardings=(sharded, replicated), donate_argnums=2)


def _fetch(batch: Any, count: int) -> Any:
    return jax.tree.map(lambda array: np.array(array)[:count], batch)
