"""`evaluation.npz`: measurements, saved as they are made, so that none is made twice."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from wscat_jax.utils import files, hosts, progress

OnProgress = Callable[[float], object]
Measure = Callable[[slice, OnProgress], np.ndarray]  # A slow one reports images part-way.


class Ledger:
    """What was saved of another `subject`, or under other `conditions`, is dropped.

    Args:
        path: where it is saved. With none, or if `read_only`, nothing is.
        subject: stands for the weights, and for the test images in their order.
        conditions: all else that decides an outcome.
        unstated: gives the conditions of a file of format 1, which does not hold them.
    """

    def __init__(
        self,
        path: Path | None = None,
        subject: str = "",
        conditions: str = "",
        unstated: Callable[[], str | None] = lambda: None,
        *,
        read_only: bool = False,
    ) -> None:
        self._path = path if hosts.is_leader() and not read_only else None
        self._entries = {"subject": np.array(subject), "conditions": np.array(conditions)}
        saved = files.read_arrays(path) if path and path.exists() else {}
        if saved.get("subject") == subject:
            stated = saved["conditions"] if "conditions" in saved else unstated()
            if stated == conditions:
                self._entries = saved | self._entries

    def length(self, name: str) -> int:
        """How many images the column holds so far."""
        return len(self._entries.get(name, ()))

    def column(self, name: str, size: int, chunk: int, measure: Measure) -> np.ndarray:
        """The values of the first `size` images. Missing ones are measured, `chunk` at a time."""
        with self.bar(name, [name], size) as on_progress:
            return self.extend(name, size, chunk, measure, on_progress)

    def extend(
        self, name: str, size: int, chunk: int, measure: Measure, on_progress: OnProgress
    ) -> np.ndarray:
        """`column`, under a progress bar that the caller has opened.

        Every host must call it. Each measures a chunk of its own, and all get the whole column.
        """
        while (start := self.length(name)) < size:
            first = start + chunk * jax.process_index()
            rows = slice(first, min(first + chunk, size))
            parts = hosts.exchange(measure(rows, on_progress) if first < size else None)
            self._keep(name, np.concatenate([self._entries.get(name, parts[0][:0]), *parts]))
            on_progress(0)
        return self._entries.get(name, np.zeros(0, bool))[:size]

    @contextlib.contextmanager
    def bar(self, title: str, names: Sequence[str], size: int) -> Iterator[OnProgress]:
        """One progress bar for filling the columns `names`. It is told of images not yet saved."""

        def saved() -> int:
            return sum(min(self.length(name), size) for name in names)

        total = size * len(names)
        with progress.bar(title, total, saved(), hidden=not self._path or saved() == total) as bar:
            yield lambda images: bar.update(
                max(saved(), min(bar.n + images * jax.process_count(), total)) - bar.n
            )

    def once(self, name: str, measure: Callable[[], Any]) -> Any:
        """A value that JSON can hold. Its `name` must state all else that decides it."""
        if name not in self._entries:
            self._keep(name, np.array(json.dumps(measure())))
        return json.loads(self._entries[name].item())

    def _keep(self, name: str, value: np.ndarray) -> None:
        self._entries[name] = value
        if self._path:
            files.write_arrays(self._path, self._entries)
