"""Runs a model over any number of host rows, in a few fixed shapes, on all local devices."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial

from wscat_jax.attacks.threat import LogitsFn

SMALLEST_BATCH = 8
MOST_AT_ONCE = 4


class Batcher:
    """Holds a model's weights on the devices, and passes batches of rows through it.

    An accelerator holds one batch at a time, so its memory does not depend on the number of rows.
    The CPU works on a few at once, because XLA spreads one small batch poorly over its cores.
    """

    def __init__(
        self, logits_fn: LogitsFn, image_shape: tuple[int, ...], batch_size: int | None = None
    ) -> None:
        devices = jax.local_device_count()
        share = -(-batch_size // devices) if batch_size else _default_share(image_shape)
        smaller = [part for part in (share // 4, share // 16) if part >= SMALLEST_BATCH]
        self.sizes = [devices * part for part in (share, *smaller)]
        one_cpu = jax.default_backend() == "cpu" and devices == 1
        self.at_once = min(os.cpu_count() or 1, MOST_AT_ONCE) if one_cpu else 1
        self._logits_fn, self._image_shape = logits_fn, image_shape
        self._models: dict[int, LogitsFn] = {}
        self._placed: dict[int, tuple[Any, Array]] = {}

    def map(self, step: Callable[..., Any], rows: Any, *shared: Any) -> Any:
        """`step(logits_fn, batch, *shared)` over all `rows`, compiled for one shape only.

        `rows` and the result are pytrees of host arrays that have one row per image.
        """
        batches = self._batches(rows, self.sizes[:1])
        jobs = (((model, batch, *shared), count) for model, batch, count in batches)
        return self._run(_compile(step), jobs, lambda program, arguments, _: program(*arguments))

    def repeat(
        self, step: Callable[..., Any], rows: Any, state: Any, cues: np.ndarray, span: range
    ) -> Any:
        """Applies `state = step(logits_fn, batch, state, cues[i])` to all `rows`, for i in `span`.

        The host drives the loop, because on the CPU the gradient of a stock convolution is far
        slower inside a compiled one. It sends nothing per step, and waits once per batch.
        """

        def drive(program: Any, arguments: Any, stop: threading.Event) -> Any:
            model, batch, carry, schedule, index = arguments
            for _ in itertools.takewhile(lambda _: not stop.is_set(), span):
                carry, index = program(model, batch, carry, schedule, index)
            return carry

        clock = jax.device_put((cues, np.int32(span.start)), _sharding())
        batches = self._batches((rows, state), self.sizes)
        jobs = (((model, *batch, *clock), count) for model, batch, count in batches)
        return self._run(_compile_counting(step), jobs, drive)

    def _run(self, jitted: Any, jobs: Iterator[tuple[Any, int]], drive: Callable[..., Any]) -> Any:
        """Each job's first `count` rows of `drive(program, arguments, stop)`, joined."""
        programs: dict[int, Any] = {}
        results: list[Any] = []
        stop = threading.Event()

        def work(job: tuple[Any, int]) -> Any:
            arguments, count = job
            return _fetch(drive(programs[id(arguments[0])], arguments, stop), count)

        with ThreadPoolExecutor(self.at_once) as pool, contextlib.ExitStack() as stack:
            stack.callback(stop.set)  # So that Ctrl-C does not wait for the other threads.
            while wave := list(itertools.islice(jobs, self.at_once)):
                # Each size has its own model. It is traced here, under the caller's JAX settings.
                for arguments, _ in wave:
                    if id(arguments[0]) not in programs:
                        programs[id(arguments[0])] = jitted.lower(*arguments).compile()
                results += pool.map(work, wave)
        return jax.tree.map(lambda *parts: np.concatenate(parts), *results)

    def _batches(self, rows: Any, sizes: list[int]) -> Iterator[tuple[LogitsFn, Any, int]]:
        start, total = 0, len(jax.tree.leaves(rows)[0])
        while start < total:
            size = next((size for size in sizes if total - start > 0.75 * size), sizes[-1])
            padded = np.minimum(np.arange(start, start + size), total - 1)
            batch = jax.device_put(take(rows, padded), _sharding("batch"))
            yield self._model(size), batch, min(size, total - start)
            start += size

    def _model(self, size: int) -> LogitsFn:
        if size not in self._models:
            model = as_pytree(self._logits_fn, (size, *self._image_shape))
            # All shapes have the same weights, so they share one copy on the devices.
            self._models[size] = jax.tree.map(self._place, model)
        return self._models[size]

    def _place(self, array: Any) -> Array:
        if id(array) not in self._placed:
            self._placed[id(array)] = array, jax.device_put(array, _sharding())
        return self._placed[id(array)][1]


def take(rows: Any, which: np.ndarray) -> Any:
    return jax.tree.map(lambda array: array[which], rows)


def as_pytree(logits_fn: LogitsFn, shape: tuple[int, ...]) -> LogitsFn:
    """The model with its weights as pytree leaves, which compile as arguments, not constants.

    A plain function is traced on images of `shape`, to find the arrays that it closes over.
    """
    if all(isinstance(leaf, Array | np.ndarray) for leaf in jax.tree.leaves(logits_fn)):
        return logits_fn
    is_jitted = isinstance(logits_fn, jax.stages.Wrapped)
    jitted: Any = logits_fn if is_jitted else jax.jit(lambda images: logits_fn(images))
    traced = jitted.trace(jax.ShapeDtypeStruct(shape, np.float32)).jaxpr

    def apply(weights: list[Array], images: Array) -> Array:
        return jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, weights))(images)[0]

    return Partial(apply, list(traced.consts))


def _default_share(image_shape: tuple[int, ...]) -> int:
    """Images per device: few enough for a CPU's caches, or enough to fill an accelerator."""
    pixels = 2**14 if jax.default_backend() == "cpu" else 2**18
    return int(np.clip(pixels // (image_shape[0] * image_shape[1]), SMALLEST_BATCH, 256))


def _sharding(*axes: str) -> NamedSharding:
    return NamedSharding(Mesh(jax.local_devices(), ("batch",)), PartitionSpec(*axes))


@functools.cache
def _compile(step: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(step, out_shardings=_sharding("batch"))


@functools.cache
def _compile_counting(step: Callable[..., Any]) -> Callable[..., Any]:
    def counting(model: LogitsFn, batch: Any, state: Any, cues: Array, index: Array) -> Any:
        return step(model, batch, state, cues[index]), index + 1

    return jax.jit(counting, out_shardings=(_sharding("batch"), _sharding()), donate_argnums=2)


def _fetch(batch: Any, count: int) -> Any:
    return jax.tree.map(lambda array: np.array(array)[:count], batch)
