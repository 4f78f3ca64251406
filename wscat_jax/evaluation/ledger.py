"""`evaluation.npz`: measurements, saved as they are made, so that none is made twice."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from wscat_jax.utils import files, progress

OnProgress = Callable[[float], object]
Measure = Callable[[slice, OnProgress], np.ndarray]  # A slow one reports images part-way.


class Ledger:
    """What was saved of another `subject` is dropped. With no `path`, nothing is saved."""

    def __init__(self, path: Path | None = None, subject: str = "") -> None:
        self._path, self._entries = path, {"subject": np.array(subject)}
        if path and path.exists() and (saved := files.read_arrays(path))["subject"] == subject:
            self._entries = saved

    def column(self, name: str, size: int, chunk: int, measure: Measure) -> np.ndarray:
        """The values of the first `size` images. Missing ones are measured, `chunk` at a time."""
        done = len(self._entries.get(name, ()))
        if done < size:
            with progress.bar(name, size, done, hidden=not self._path) as bar:
                for start in range(done, size, chunk):
                    rows = slice(start, min(start + chunk, size))
                    values = measure(rows, lambda images: bar.update(min(images, size - bar.n)))
                    self._keep(name, np.concatenate([self._entries.get(name, values[:0]), values]))
                    bar.update(rows.stop - bar.n)
        return self._entries[name][:size]

    def once(self, name: str, measure: Callable[[], Any]) -> Any:
        """A value that JSON can hold. Its `name` must state all else that decides it."""
        if name not in self._entries:
            self._keep(name, np.array(json.dumps(measure())))
        return json.loads(self._entries[name].item())

    def _keep(self, name: str, value: np.ndarray) -> None:
        self._entries[name] = value
        if self._path:
            files.write_arrays(self._path, self._entries)
