"""Runs a model over any number of images, in a few fixed batch sizes, on all local devices."""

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
from wscat_jax.runtime.tracing import (
    FLOAT32_BYTES,
    LogitsFn,
    as_pytree,
    callback_backend,
    product_bytes,
)
from wscat_jax.utils.errors import is_out_of_memory

MIN_BATCH_SIZE = 8
MIN_BATCH_PIXELS = 2**12  # Padding a batch to this size costs less than compiling a smaller one.
MAX_BATCH_SIZE = 512  # For each accelerator. The host holds several batches of the attacks' state.
MAX_THREADS = 4
SCHEDULE_MULTIPLE = 128  # A schedule is padded to a multiple of this, to share compiled programs.
MIN_FILL = 0.75  # A batch size is used only if the real rows fill more than this share of it.

# The memory that an attack needs for one image is estimated from these two factors.
COPIES_OF_PRODUCTS = 2  # A gradient holds this multiple of the results of the model's products.
COPIES_OF_IMAGE = 24  # An attack's state, before and after a step, is as large as this many images.

# On a CPU, a batch has about this many pixels, so that it fits the caches.
CPU_BATCH_PIXELS = 2**14
CPU_CALLBACK_BATCH_PIXELS = 2**16  # More for PyTorch, each call of which has a cost of its own.
MAX_CPU_BATCH_SIZE = 256

log = logging.getLogger(__name__)


class _Batch(NamedTuple):
    """One batch on the devices.

    Attributes:
        model: the model as a pytree, for batches of this size.
        rows: the inputs, padded with copies of the last row.
        num_real: how many of the rows are not padding.
    """

    model: LogitsFn
    rows: Any
    num_real: int


class Batcher:
    """Holds a model's weights on the devices, and passes batches of rows through it.

    Rows are a pytree of host arrays with one row per image, and so are the results. An accelerator
    holds one batch at a time, so its memory does not depend on the number of rows. Whenever memory
    runs out, the batches are halved.

    Attributes:
        logits_fn: the model, as the caller gave it.
        num_threads: how many batches are worked on together. It is 1, except on a lone CPU device,
            where XLA spreads one small batch poorly over the cores.
    """

    def __init__(
        self, logits_fn: LogitsFn, image_shape: tuple[int, ...], batch_size: int | None = None
    ) -> None:
        """Chooses the devices and the batch size. Nothing is compiled yet.

        Args:
            logits_fn: maps images [B, H, W, C] to logits [B, K].
            image_shape: [H, W, C], or the shape of any other input.
            batch_size: the most images in one batch, which is rounded up so that the devices share
                it equally. By default, it follows from the model and the free memory.
        """
        self.logits_fn = logits_fn
        self._image_shape = image_shape

        devices = jax.local_devices()
        images = jax.ShapeDtypeStruct((batch_size or MIN_BATCH_SIZE, *image_shape), np.float32)
        outside_backend = callback_backend(logits_fn, images)
        self._runs_outside_jax = bool(outside_backend)
        if self._runs_outside_jax:
            # Such a model spreads a batch over its own cores, and compiles nothing.
            devices = devices[:1]
        self._num_devices = len(devices)
        mesh = Mesh(devices, ("batch",))
        self._sharded = NamedSharding(mesh, PartitionSpec("batch"))
        self._replicated = NamedSharding(mesh, PartitionSpec())

        if batch_size:
            self._size_per_device = math.ceil(batch_size / len(devices))
        else:
            free = free_bytes(devices[0])
            self._size_per_device = default_size(logits_fn, image_shape, outside_backend, free)

        self._is_compiled_for_cpu = jax.default_backend() == "cpu" and not self._runs_outside_jax
        self.num_threads = 1
        if self._is_compiled_for_cpu and len(devices) == 1:
            self.num_threads = min(os.cpu_count() or 1, MAX_THREADS)

        self._models_by_size: dict[int, LogitsFn] = {}
        self._weights_by_id: dict[int, tuple[Any, Array]] = {}
        self._programs: dict[tuple[Any, ...], Any] = {}

    @property
    def sizes(self) -> list[int]:
        """The sizes that a batch may have, over all devices together, with the largest first.

        Each size costs a compilation, so each is a quarter of the one before, and tiny ones are
        left out. A model that runs outside JAX compiles nothing, and gets every half down to 1.
        """
        largest = self._size_per_device
        halves = [largest // 2**power for power in range(1, largest.bit_length())]
        if self._runs_outside_jax:
            smaller = halves
        else:
            smallest = np.clip(MIN_BATCH_PIXELS // num_pixels(self._image_shape), 2, MIN_BATCH_SIZE)
            quarters = halves[1::2]
            smaller = [size for size in quarters if size >= smallest]
        return [self._num_devices * size for size in (largest, *smaller)]

    @property
    def capacity(self) -> int:
        """The number of rows that are worked on at the same time, by all threads together."""
        return self.sizes[0] * self.num_threads

    @property
    def model(self) -> LogitsFn:
        """The model as a pytree on the devices, for batches of the largest size."""
        return self._model(self.sizes[0])

    @functools.cached_property
    def gradient_error(self) -> Exception | None:
        """The error that the model raises when it is differentiated, or None if it raises none."""
        images = jax.ShapeDtypeStruct((self.sizes[0], *self._image_shape), np.float32)
        model = self.model
        try:
            jax.eval_shape(jax.grad(lambda points: model(points).sum()), images)
        except Exception as error:
            return error
        return None

    def map(self, step: Callable[..., Any], rows: Any) -> Any:
        """Returns the results of `step(logits_fn, batch)` for all `rows`, joined on the host.

        On a CPU, `step` is compiled for the largest batch size only.
        """

        def make_job(batch: _Batch) -> threads.Job[Any]:
            program = self._compiled(_jit(step, self._sharded), batch.model, batch.rows)
            return lambda stop: _fetch(program(batch.model, batch.rows), batch.num_real)

        return self._run(make_job, rows, num_sizes=1 if self._is_compiled_for_cpu else None)

    def repeat(
        self, step: Callable[..., Any], rows: Any, state: Any, schedule: np.ndarray, span: range
    ) -> Any:
        """Runs `state = step(logits_fn, batch, state, schedule[i])` for each i in `span`.

        It returns the final state. Like `rows`, the state has one row for each image.

        The host drives this loop, because on the CPU the gradient of a stock convolution is far
        slower inside a compiled one. The schedule and the counter i stay on the devices, so the
        host sends nothing per step and waits once per batch.
        """
        jitted = _jit_with_counter(step, self._sharded, self._replicated)
        num_rows = SCHEDULE_MULTIPLE * math.ceil(len(schedule) / SCHEDULE_MULTIPLE)
        schedule = np.resize(schedule, (num_rows, *schedule.shape[1:]))
        schedule, first_index = jax.device_put((schedule, np.int32(span.start)), self._replicated)

        def make_job(batch: _Batch) -> threads.Job[Any]:
            inputs, first_state = batch.rows
            program = self._compiled(
                jitted, batch.model, inputs, first_state, schedule, first_index
            )

            def loop(stop: threading.Event) -> Any:
                state = first_state
                index = first_index
                for _ in span:
                    if stop.is_set():
                        break
                    state, index = program(batch.model, inputs, state, schedule, index)
                return _fetch(state, batch.num_real)

            return loop

        return self._run(make_job, (rows, state))

    def _run(
        self,
        make_job: Callable[[_Batch], threads.Job[Any]],
        rows: Any,
        num_sizes: int | None = None,
    ) -> Any:
        """Runs one job for each batch of the rows, and returns the jobs' results joined.

        If memory runs out, it halves the batch size for good and starts again. `num_sizes` limits
        the batches to this many of the largest `sizes`.
        """
        while True:
            try:
                jobs = map(make_job, self._batches(rows, self.sizes[:num_sizes]))
                results = threads.run_all(jobs, self.num_threads)
                break
            except Exception as error:
                if self._size_per_device == 1 or not is_out_of_memory(error):
                    raise
            self._size_per_device //= 2
            log.info("Memory ran out, so batches now have %d images.", self.sizes[0])
        return jax.tree.map(lambda *parts: np.concatenate(parts), *results)

    def _batches(self, rows: Any, sizes: list[int]) -> Iterator[_Batch]:
        """Yields the rows in batches on the devices, each padded to one of the `sizes`."""
        num_rows = len(jax.tree.leaves(rows)[0])
        start = 0
        while start < num_rows:
            num_left = num_rows - start
            size = _largest_filled_size(sizes, num_left)
            padded = take(rows, np.minimum(np.arange(start, start + size), num_rows - 1))
            yield _Batch(
                model=self._model(size),
                rows=jax.device_put(padded, self._sharded),
                num_real=min(size, num_left),
            )
            start += size

    def _compiled(self, jitted: Any, *arguments: Any) -> Any:
        """Returns `jitted` compiled for arguments like these, the first of which is the model.

        The program is compiled here, ahead of its call, because the thread that calls it lacks the
        caller's JAX settings. It is kept for later batches.
        """
        shapes = (leaf.shape for leaf in jax.tree.leaves(arguments))
        signature = jitted, jax.tree.structure(arguments[1:]), *shapes
        if signature not in self._programs:
            self._programs[signature] = jitted.lower(*arguments).compile()
        return self._programs[signature]

    def _model(self, size: int) -> LogitsFn:
        """Returns the model as a pytree on the devices, for batches of this size."""
        if size not in self._models_by_size:
            images = jax.ShapeDtypeStruct((size, *self._image_shape), np.float32)
            model = as_pytree(self.logits_fn, images)
            self._models_by_size[size] = jax.tree.map(self._on_devices, model)
        return self._models_by_size[size]

    def _on_devices(self, weight: Any) -> Array:
        """Returns the copy of a weight on the devices, which all batch sizes share.

        The original is kept too, so that Python cannot give its id to another array.
        """
        if id(weight) not in self._weights_by_id:
            self._weights_by_id[id(weight)] = weight, jax.device_put(weight, self._replicated)
        _, on_devices = self._weights_by_id[id(weight)]
        return on_devices


def take(rows: Any, which: np.ndarray) -> Any:
    """Returns the rows of each array in a pytree that the indices or the mask `which` select."""
    return jax.tree.map(lambda array: array[which], rows)


def num_pixels(image_shape: tuple[int, ...]) -> int:
    """Returns the size of one input without its last axis, which is H × W for an image."""
    return math.prod(image_shape[:-1])


def free_bytes(device: Any) -> int | None:
    """Returns an accelerator's free memory, or None for a device that reports none, as a CPU."""
    stats = device.memory_stats() or {}
    if "bytes_limit" not in stats:
        return None
    return stats["bytes_limit"] - stats.get("bytes_in_use", 0)


def default_size(
    logits_fn: Any, image_shape: tuple[int, ...], outside: str | None, free: int | None
) -> int:
    """Returns a batch size for one device: one that fills an accelerator, or fits a CPU's caches.

    Args:
        logits_fn: the model.
        image_shape: [H, W, C].
        outside: the kind of device that runs the model outside JAX, as `callback_backend` gives it.
        free: the free memory of JAX's device, as `free_bytes` gives it.
    """
    if outside == "cuda":
        num_fitting = logits_fn.max_batch_size(image_shape)
    elif free and not outside:
        num_fitting = free // _attack_bytes_per_image(logits_fn, image_shape)
    else:
        pixels = CPU_CALLBACK_BATCH_PIXELS if outside else CPU_BATCH_PIXELS
        return int(np.clip(pixels // num_pixels(image_shape), MIN_BATCH_SIZE, MAX_CPU_BATCH_SIZE))
    power_of_two = 2 ** int(math.log2(max(num_fitting, 1)))
    return min(power_of_two, MAX_BATCH_SIZE)


def _attack_bytes_per_image(logits_fn: LogitsFn, image_shape: tuple[int, ...]) -> int:
    """Returns an estimate of the device memory that an attack needs for each image of a batch."""
    images = jax.ShapeDtypeStruct((MIN_BATCH_SIZE, *image_shape), np.float32)
    gradient_bytes = COPIES_OF_PRODUCTS * product_bytes(logits_fn, images) // MIN_BATCH_SIZE
    state_bytes = COPIES_OF_IMAGE * FLOAT32_BYTES * math.prod(image_shape)
    return gradient_bytes + state_bytes


def _largest_filled_size(sizes: list[int], num_rows: int) -> int:
    """Returns the first of the falling `sizes` that the rows fill well, or else the smallest."""
    for size in sizes:
        if num_rows > MIN_FILL * size:
            return size
    return sizes[-1]


@functools.cache
def _jit(step: Callable[..., Any], sharded: NamedSharding) -> Any:
    """Returns `step` under `jit`, as the same function each time, with its results sharded."""
    return jax.jit(step, out_shardings=sharded)


@functools.cache
def _jit_with_counter(
    step: Callable[..., Any], sharded: NamedSharding, replicated: NamedSharding
) -> Any:
    """Returns `step` under `jit`, extended to look up its entry of the schedule and to count.

    The new function returns the next state and the next index. It reuses the old state's memory.
    """

    def counting(model: LogitsFn, batch: Any, state: Any, schedule: Array, index: Array) -> Any:
        return step(model, batch, state, schedule[index]), index + 1

    return jax.jit(counting, out_shardings=(sharded, replicated), donate_argnums=2)


def _fetch(batch: Any, count: int) -> Any:
    """Returns the first `count` rows of a batch on the host, which leaves out the padding."""
    return jax.tree.map(lambda array: np.array(array)[:count], batch)
