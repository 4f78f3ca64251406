"""A process of its own for one measurement, so that its memory and its failures are its own."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil


class Worker:
    """Runs functions in a process of its own.

    If the process dies, `run` raises `BrokenProcessPool` and does not wait for it.
    """

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process = psutil.Process(self.run(os.getpid))

    def run(self, function: Callable[..., Any], *args: Any, timeout: float | None = None) -> Any:
        """Calls `function(*args)` in the worker's process, and returns its result."""
        return self._pool.submit(function, *args).result(timeout)

    def close(self) -> None:
        """Stops the process, even in the middle of a call."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()
        self._pool.shutdown()
