"""Finds the image that a table's cell names, by a path, a file name, an id or a URL."""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote

# Label Studio puts eight hexadecimal digits and a hyphen before the name of an uploaded file.
UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")


class ImageIndex:
    """Looks up the images of a data folder by any ending of their paths, with or without suffix."""

    def __init__(self, names: Collection[str], root: Path) -> None:
        """Keeps the `names` of the images, which are their paths below the folder `root`."""
        self._names = set(names)
        self._root_names = {root.name, root.resolve().name}

    def find(self, cell: str, folder: str = "") -> list[str]:
        """Returns the names of the images that fit a table's cell best: none, one or several.

        Args:
            cell: a path, a file name with or without its suffix, or a URL.
            folder: the folder below the root that the table is about. If several images fit, those
                in this folder are preferred.
        """
        path = cell.replace("\\", "/")
        for name in (posixpath.normpath(posixpath.join(folder, path)), cell):
            if name in self._names:
                return [name]
        for spelling in _spellings(path):
            matches = self._find_by_ending(spelling)
            if matches:
                in_folder = [name for name in matches if name.startswith(f"{folder}/")]
                return in_folder or matches
        return []

    def _find_by_ending(self, path: str) -> list[str]:
        """Returns the names of the images that share the longest ending with the path.

        The start of the path may lead anywhere, as on another computer. But nothing matches if it
        leads through a different folder of the data.
        """
        parts = [part for part in path.split("/") if part not in ("", ".")]
        for start in range(max(0, len(parts) - self._max_depth), len(parts)):
            ending = "/".join(parts[start:])
            matches = self._names_by_ending.get(ending)
            if not matches:
                continue
            parent = parts[start - 1] if start else ""
            if not parent or parent in self._root_names:
                whole = [name for name in matches if ending in (name, _without_suffix(name))]
                return whole or matches
            if parent == ".." or parent in self._folder_names:
                return []
            return matches
        return []

    @functools.cached_property
    def _names_by_ending(self) -> dict[str, list[str]]:
        """The names of the images under each ending of their paths, with and without the suffix."""
        names_by_ending = defaultdict(list)
        for name in sorted(self._names):
            for parts in (name.split("/"), _without_suffix(name).split("/")):
                for start in range(len(parts)):
                    names_by_ending["/".join(parts[start:])].append(name)
        return names_by_ending

    @functools.cached_property
    def _folder_names(self) -> set[str]:
        """The name of every folder, at any depth, that lies on the path of an image."""
        folder_names: set[str] = set()
        for name in self._names:
            folder_names.update(name.split("/")[:-1])
        return folder_names

    @functools.cached_property
    def _max_depth(self) -> int:
        """The largest number of parts in the path of an image, counting the file's name."""
        return max((name.count("/") + 1 for name in self._names), default=0)


def _spellings(path: str) -> list[str]:
    """Returns the distinct readings of a path: as it is, as a URL, and as a Label Studio upload."""
    without_query = re.sub(r"\?.*", "", path.replace("/?d=", "/"))  # `d` holds a local file's path.
    url_path = unquote(without_query)
    without_prefix = UPLOAD_PREFIX.sub("", url_path)
    return list(dict.fromkeys([path, url_path, without_prefix]))


def _without_suffix(name: str) -> str:
    """Returns an image's path without its last dot and the suffix after it."""
    return name.rpartition(".")[0]
