"""Finds the image that a table's cell names, by a path, a file name, an id or a URL."""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote

UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")  # Label Studio adds it to a name.


class ImageIndex:
    """The images go by their paths below `root`. A cell may give any end of such a path."""

    def __init__(self, names: Collection[str], root: Path) -> None:
        self._names, self._root_names = set(names), {root.name, root.resolve().name}

    def find(self, cell: str, folder: str = "") -> list[str]:
        """The images that fit best. Of several, those in the table's own `folder` are meant."""
        path = cell.replace("\\", "/")
        for name in (posixpath.normpath(posixpath.join(folder, path)), cell):
            if name in self._names:
                return [name]
        link = unquote(re.sub(r"\?.*", "", path.replace("/?d=", "/")))
        spellings = dict.fromkeys([path, link, UPLOAD_PREFIX.sub("", link)])
        found = next(filter(None, map(self._by_ending, spellings)), [])
        return [name for name in found if name.startswith(f"{folder}/")] or found

    def _by_ending(self, path: str) -> list[str]:
        """The rest of the path may lead anywhere, but not through another folder of the data."""
        parts = [part for part in path.split("/") if part not in ("", ".")]
        for start in range(max(0, len(parts) - self._depth), len(parts)):
            if found := self._endings.get(ending := "/".join(parts[start:])):
                parent = parts[start - 1] if start else ""
                if parent in self._root_names or not parent:
                    return [name for name in found if ending in (name, _stem(name))] or found
                return [] if parent == ".." or parent in self._folders else found
        return []

    @functools.cached_property
    def _endings(self) -> dict[str, list[str]]:
        endings = defaultdict(list)
        for name in sorted(self._names):
            for parts in (name.split("/"), _stem(name).split("/")):
                for start in range(len(parts)):
                    endings["/".join(parts[start:])].append(name)
        return endings

    @functools.cached_property
    def _folders(self) -> set[str]:
        return {folder for name in self._names for folder in name.split("/")[:-1]}

    @functools.cached_property
    def _depth(self) -> int:
        return max((name.count("/") + 1 for name in self._names), default=0)


def _stem(name: str) -> str:
    return name.rpartition(".")[0]
