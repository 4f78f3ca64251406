"""Shows a run's messages, and a progress bar for every long job, on standard error."""

import logging
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

# The least time between two redraws of a bar. In a log file, every redraw stays.
TERMINAL_REDRAW_SECONDS = 0.2
LOG_FILE_REDRAW_SECONDS = 10
SLOW_JOB_SECONDS = 2  # The time after which `chunks` shows its bar.

log = logging.getLogger("wscat_jax")


class _Formatter(logging.Formatter):
    """Formats a log record as its bare message, with "Warning: " before a warning."""

    def format(self, record: logging.LogRecord) -> str:
        """Returns the line that is printed for the record."""
        message = super().format(record)
        return f"Warning: {message}" if record.levelno == logging.WARNING else message


def show_messages() -> None:
    """Sends wscat-jax's log messages, from the level INFO up, to standard error and only there."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)


def bar(title: str, total: int, done: int = 0, *, hidden: bool = False, delay: float = 0) -> Any:
    """Returns a tqdm progress bar that shows the time that has passed and the time that is left.

    Args:
        title: stands before the bar.
        total: the amount of work in all.
        done: the amount that was done before, as when a job resumes.
        hidden: whether the bar shows nothing at all.
        delay: the seconds after which it first shows.
    """
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        disable=hidden,
        delay=delay,
        mininterval=TERMINAL_REDRAW_SECONDS if sys.stderr.isatty() else LOG_FILE_REDRAW_SECONDS,
        bar_format="{desc:<26}{percentage:3.0f}% |{bar:20}| {elapsed}, {remaining} left{postfix}",
    )


def chunks(title: str, items: Any, size: int, *, hidden: bool = False) -> Iterator[Any]:
    """Yields the `items` in slices of `size`, under a progress bar that shows if they are slow."""
    with bar(title, len(items), hidden=hidden, delay=SLOW_JOB_SECONDS) as progress_bar:
        for start in range(0, len(items), size):
            chunk = items[start : start + size]
            yield chunk
            progress_bar.update(len(chunk))
