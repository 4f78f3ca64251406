"""Saves per-image measurements as they are made, so that a stopped evaluation resumes."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from wscat_jax.results import Identity
from wscat_jax.runtime import hosts
from wscat_jax.utils import files, own_files, progress

OnProgress = Callable[[float], object]  # It is called with the work just done, in images.
Measure = Callable[[slice, OnProgress], np.ndarray]  # It returns a value for each image in a slice.

MARKER_ENTRIES = ("identity", "subject")  # Every cache file has an entry of one of these names.

SMALL_BYTES = 2**18  # A cache up to this size is written after every change.
BYTES_PER_SECOND = 2**19  # A larger one waits so long between writes that it keeps to this rate.


class EvalCache:
    """The measurements of one evaluation, as named entries that may be kept in an `.npz` file.

    Most entries are columns. A column has one value for each of the first n images, and
    grows as more are measured.

    Each write replaces the whole file. So a large cache is written less often, and the total that
    is written grows only with the time that the work takes. `close` writes what is still unsaved.
    """

    def __init__(
        self, path: Path | None = None, identity: Identity | None = None, seed: int = 0
    ) -> None:
        """Reads the file, and takes its entries if they are for this identity and this seed.

        Args:
            path: the file, which only the leader writes. With None, the cache stays in memory.
            identity: the model, the images and the threat that are measured. With None, the cache
                is a temporary one, and shows no progress bars.
            seed: the seed of the attacks.
        """
        self._path = path if hosts.is_leader() else None
        self._shows_progress = identity is not None and hosts.is_leader()
        self._header = _header(identity, seed) if identity else {}
        self._entries = dict(self._header)
        self._written_at = time.monotonic()
        self._has_unsaved = False
        if path and path.exists():
            stored = files.read_arrays(path)
            if _is_for(stored, identity, seed):
                self._entries = stored

    def synchronize(self) -> None:
        """Gives every host the leader's entries. Every host must call it.

        Only the leader writes the file, so another host may have found an older one, or none.
        """
        self._entries = hosts.leaders_arrays(self._entries)

    def clear(self) -> None:
        """Forgets every measurement. The file keeps them until something new is saved."""
        self._entries = dict(self._header)

    def close(self) -> None:
        """Writes any unsaved entries to the file. The cache can still be used afterwards."""
        if self._path and self._has_unsaved:
            files.write_arrays(self._path, self._entries)
            self._written_at = time.monotonic()
            self._has_unsaved = False

    def length(self, name: str) -> int:
        """Returns how many images the column holds so far."""
        return len(self.saved(name))

    def saved(self, name: str) -> np.ndarray:
        """Returns the column as far as it has been measured, which may be an empty array."""
        return self._entries.get(name, np.zeros(0, bool))

    def names(self, prefix: str) -> list[str]:
        """Returns the names of the entries that begin with `prefix`, the oldest first."""
        return [name for name in self._entries if name.startswith(prefix)]

    def rename(self, name: str, new_name: str) -> None:
        """Gives an entry another name. It does nothing if there is no such entry."""
        if name in self._entries:
            self._save(new_name, self._entries.pop(name))

    def record_maximum(self, name: str, number: int, *, initial: int = 0) -> int:
        """Raises the entry `name` to `number` if it is smaller, and returns the entry's value.

        An entry that does not exist yet starts at `initial`.
        """
        recorded = self._entries.get(name)
        maximum = max(initial if recorded is None else int(recorded), number)
        if maximum != recorded:
            self._save(name, np.array(maximum))
        return maximum

    def column(self, name: str, size: int, chunk: int, measure: Measure) -> np.ndarray:
        """Returns the values for the first `size` images, and measures any that are missing.

        Args:
            name: the column's name, which is also the title of its progress bar.
            size: how many images are wanted.
            chunk: how many images a host measures before the column is saved.
            measure: returns the values for a slice of the images.
        """
        with self.bar(name, [name], size) as on_progress:
            return self.extend(name, size, chunk, measure, on_progress)

    def extend(
        self, name: str, size: int, chunk: int, measure: Measure, on_progress: OnProgress
    ) -> np.ndarray:
        """Does the same as `column`, but reports to a progress bar that the caller has opened.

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
            local_values = measure(rows, on_progress) if first < size else None
            values = np.concatenate(hosts.exchange(local_values))
            if column is None:
                column = np.empty((size, *values.shape[1:]), values.dtype)
                if start:
                    column[:start] = self.saved(name)
            column[start : start + len(values)] = values
            start += len(values)
            self._save(name, column[:start])
            on_progress(0)  # The bar catches up with the saved images.
        return self.saved(name)

    @contextlib.contextmanager
    def bar(self, title: str, names: Sequence[str], size: int) -> Iterator[OnProgress]:
        """Shows one progress bar for filling each of the columns `names` to `size` images.

        It yields a function to call with this host's work on images that are not saved yet.
        """

        def num_saved() -> int:
            return sum(min(self.length(name), size) for name in names)

        total = size * len(names)
        hidden = not self._shows_progress
        with progress.bar(title, total, num_saved(), hidden=hidden, delay=1) as bar:

            def on_progress(num_images: float) -> None:
                # The other hosts are taken to have done as much as this one.
                estimate = min(bar.n + num_images * jax.process_count(), total)
                bar.update(max(num_saved(), estimate) - bar.n)

            yield on_progress

    def value(self, name: str, measure: Callable[[], Any]) -> Any:
        """Returns the value that is saved under `name`, or else measures and saves it.

        JSON must be able to hold the value. The name must state everything that the value depends
        on, besides the cache's identity and seed.
        """
        if name not in self._entries:
            self._save(name, np.array(json.dumps(measure())))
            self.close()
        return _parse_json(self._entries[name])

    def _save(self, name: str, value: np.ndarray) -> None:
        """Sets an entry, and writes the file unless its size makes it too soon for that."""
        self._entries[name] = value
        self._has_unsaved = True
        allowed_bytes = SMALL_BYTES + BYTES_PER_SECOND * (time.monotonic() - self._written_at)
        if sum(entry.nbytes for entry in self._entries.values()) <= allowed_bytes:
            self.close()


def is_cache(path: Path) -> bool:
    """Returns whether the file is the cache of an evaluation.

    Raises:
        UserError: if it is damaged, or was not written by wscat-jax.
    """
    files.check_arrays(path)
    return any(own_files.holds_arrays(path, [name]) for name in MARKER_ENTRIES)


def _header(identity: Identity, seed: int) -> dict[str, np.ndarray]:
    """Returns the entries that record which evaluation a cache file belongs to."""
    return {"identity": np.array(json.dumps(dataclasses.asdict(identity))), "seed": np.array(seed)}


def _is_for(entries: Mapping[str, np.ndarray], identity: Identity | None, seed: int) -> bool:
    """Returns whether a cache file's header has this identity and this seed."""
    if entries.get("seed") != seed:
        return False
    return Identity.from_dict(_parse_json(entries["identity"])) == identity


def _parse_json(entry: np.ndarray) -> Any:
    """Returns the value of an entry that holds JSON text."""
    return json.loads(entry.item())
