"""The progress bar that every long job shows."""

import sys
from typing import Any

from tqdm import tqdm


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
