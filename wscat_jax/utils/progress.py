"""What a run shows on standard error: its messages, and the bar of every long job."""

import logging
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

log = logging.getLogger("wscat_jax")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno == logging.WARNING else "") + super().format(record)


def show_messages() -> None:
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.handlers[0].setFormatter(_Formatter())
    log.setLevel(logging.INFO)


def bar(title: str, total: int, done: int = 0, *, hidden: bool = False, delay: float = 0) -> Any:
    """A bar with the time left, shown after `delay` seconds. In a log file it redraws seldom."""
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        disable=hidden,
        delay=delay,
        mininterval=0.2 if sys.stderr.isatty() else 10,
        bar_format="{desc:<26}{percentage:3.0f}% |{bar:20}| {elapsed}, {remaining} left{postfix}",
    )


def chunks(title: str, items: Any, size: int, *, hidden: bool = False) -> Iterator[Any]:
    """Slices of the `items`, under a bar that shows once they prove slow."""
    with bar(title, len(items), hidden=hidden, delay=2) as shown:
        for start in range(0, len(items), size):
            yield (chunk := items[start : start + size])
            shown.update(len(chunk))
