"""Saves per-image measurements as they are made, so that a stopped evaluation resumes."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from wscat_jax.results import Identity
from wscat_jax.runtime import hosts
from wscat_jax.utils import files, own_files, progress

OnProgress = Callable[[float], object]  # It is told of work done, in images.
Measure = Callable[[slice, OnProgress], np.ndarray]  # Gives one value for each of those images.

SMALL_BYTES = 2**18  # A cache up to this size is written after every change.
BYTES_PER_SECOND = 2**19  # A larger one waits so long between writes that it keeps to this rate.


class EvalCache:
    """Named columns, each with a value for the first so many images.

    With a `path`, they are kept there. What that file holds of another `identity` or `seed` is
    dropped. Without an `identity`, the cache is a private one and shows no progress bars.

    Each write replaces the whole file, so a large cache is written less often, and what is written
    in all grows only with the time that the work takes. `close` writes what is still unsaved.
    """

    def __init__(
        self, path: Path | None = None, identity: Identity | None = None, seed: int = 0
    ) -> None:
        self._path = path if hosts.is_leader() else None
        self._is_quiet = not (identity and hosts.is_leader())
        self._header = header(identity, seed) if identity else {}
        self._entries = dict(self._header)
        self._written_at = time.monotonic()
        self._has_unsaved = False
        saved = files.read_arrays(path) if path and path.exists() else {}
        if saved.get("seed") == seed and Identity.from_dict(_json(saved["identity"])) == identity:
            self._entries = saved

    def synchronize(self) -> None:
        """Gives every host the leader's entries. Every host must call it.

        Only the leader writes the file, so another host may have found an older one, or none.
        """
        self._entries = hosts.leaders_arrays(self._entries)

    def clear(self) -> None:
        """Forgets every measurement. The file keeps them until something new is saved."""
        self._entries = dict(self._header)

    def close(self) -> None:
        """Writes the file now, if it lacks anything. The cache can still be used afterwards."""
        if self._path and self._has_unsaved:
            files.write_arrays(self._path, self._entries)
            self._written_at = time.monotonic()
            self._has_unsaved = False

    def length(self, name: str) -> int:
        """How many images the column holds so far."""
        return len(self.saved(name))

    def saved(self, name: str) -> np.ndarray:
        return self._entries.get(name, np.zeros(0, bool))

    def names(self, prefix: str) -> list[str]:
        return [name for name in self._entries if name.startswith(prefix)]

    def restart(self, name: str) -> None:
        """Empties a column. What it held is kept, under a name that begins with its own."""
        if name in self._entries:
            self._save(f"{name}: earlier {len(self.names(name))}", self._entries.pop(name))

    def largest(self, name: str, number: int, *, first: int = 0) -> int:
        """The largest `number` that has been given under this `name`, which begins at `first`."""
        if (largest := max(int(self._entries.get(name, first)), number)) != self._entries.get(name):
            self._save(name, np.array(largest))
        return largest

    def column(self, name: str, size: int, chunk: int, measure: Measure) -> np.ndarray:
        """The values of the first `size` images. Missing ones are measured, `chunk` at a time."""
        with self.bar(name, [name], size) as on_progress:
            return self.extend(name, size, chunk, measure, on_progress)

    def extend(
        self, name: str, size: int, chunk: int, measure: Measure, on_progress: OnProgress
    ) -> np.ndarray:
        """`column`, under a progress bar that the caller has opened.

        Every host must call it with the same `size`. Each measures a chunk of its own, and all get
        the whole column. If the hosts ask for different chunks, all take the smallest.
        """
        start = self.length(name)
        if start >= size:
            return self.saved(name)[:size]
        chunk = hosts.smallest(chunk)
        column = None  # It gets its full size at once, so that no chunk copies the earlier ones.
        while start < size:
            first = start + chunk * jax.process_index()
            rows = slice(first, min(first + chunk, size))
            parts = hosts.exchange(measure(rows, on_progress) if first < size else None)
            values = np.concatenate(parts)
            if column is None:
                column = np.empty((size, *values.shape[1:]), values.dtype)
                if start:
                    column[:start] = self.saved(name)
            column[start : start + len(values)] = values
            start += len(values)
            self._save(name, column[:start])
            on_progress(0)
        return self.saved(name)

    @contextlib.contextmanager
    def bar(self, title: str, names: Sequence[str], size: int) -> Iterator[OnProgress]:
        """One progress bar for filling the columns `names`. It is told of images not yet saved."""

        def saved() -> int:
            return sum(min(self.length(name), size) for name in names)

        total = size * len(names)
        with progress.bar(title, total, saved(), hidden=self._is_quiet, delay=1) as bar:
            yield lambda images: bar.update(
                max(saved(), min(bar.n + images * jax.process_count(), total)) - bar.n
            )

    def value(self, name: str, measure: Callable[[], Any]) -> Any:
        """A value that JSON can hold. Its `name` must state all else that decides it."""
        if name not in self._entries:
            self._save(name, np.array(json.dumps(measure())))
            self.close()
        return _json(self._entries[name])

    def _save(self, name: str, value: np.ndarray) -> None:
        self._entries[name] = value
        self._has_unsaved = True
        allowed = SMALL_BYTES + BYTES_PER_SECOND * (time.monotonic() - self._written_at)
        if sum(entry.nbytes for entry in self._entries.values()) <= allowed:
            self.close()


def is_cache(path: Path) -> bool:
    """Says whether the file is the cache of an evaluation, by this release or an earlier one.

    Raises:
        UserError: if it is damaged, or was not written by wscat-jax.
    """
    files.check_arrays(path)
    return any(own_files.holds_arrays(path, [name]) for name in ("identity", "subject"))


def header(identity: Identity, seed: int) -> dict[str, np.ndarray]:
    """The entries that say what a cache file is for."""
    return {"identity": np.array(json.dumps(dataclasses.asdict(identity))), "seed": np.array(seed)}


def _json(entry: np.ndarray) -> Any:
    return json.loads(entry.item())
