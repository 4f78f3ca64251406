"""Runs a few jobs at once, in a way that Ctrl-C can end."""

import itertools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")
Job = Callable[[threading.Event], Result]  # A long one should return early once the event is set.


def in_waves(jobs: Iterable[Job[Result]], at_once: int) -> list[Result]:
    """The jobs' results in order. They are drawn on this thread, and never more than `at_once`."""
    waiting, stop, results = iter(jobs), threading.Event(), []
    with ThreadPoolExecutor(at_once) as pool:
        try:
            while wave := list(itertools.islice(waiting, at_once)):
                results += list(pool.map(lambda job: job(stop), wave))
        finally:
            stop.set()  # Leaving the pool waits for its threads.
    return results
