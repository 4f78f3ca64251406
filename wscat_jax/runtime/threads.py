"""Runs a few jobs at once, in a way that Ctrl-C can end."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

Result = TypeVar("Result")
# A job is called with an event. A long job should return early once that event is set.
Job = Callable[[threading.Event], Result]


def run_all(jobs: Iterable[Job[Result]], num_threads: int) -> list[Result]:
    """Runs the jobs on several threads, and returns their results in order.

    The next job is taken from `jobs`, on the calling thread, only once a thread is free. If a job
    fails, the others are told to stop and its error is raised.
    """
    stop = threading.Event()
    futures: list[Future[Result]] = []
    running: set[Future[Result]] = set()

    def wait_for_room(max_running: int) -> None:
        """Waits until at most this many jobs are running."""
        while len(running) > max_running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                running.remove(future)
                future.result()  # A failure ends the others at once.

    with ThreadPoolExecutor(num_threads) as pool:
        try:
            for job in jobs:
                futures.append(pool.submit(job, stop))
                running.add(futures[-1])
                wait_for_room(num_threads - 1)
            wait_for_room(0)
        finally:
            stop.set()  # Leaving the pool waits for its threads.
    return [future.result() for future in futures]
