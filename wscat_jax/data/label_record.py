"""Every label of a run's image files, with where it came from. A later run inherits them."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from wscat_jax.data.hashes import digest
from wscat_jax.utils.errors import list_some

FOLDERS = "class folders"  # The source of a label that no table gave.
HEADER = ("path", "label", "source")

log = logging.getLogger(__name__)


class Label(NamedTuple):
    name: str  # The class. It is empty where a table has withdrawn a folder's label.
    source: str  # `FOLDERS`, or the path of a table.
    digest: str = ""  # Of the file, by which it is found again after a move.


LabelRecord = Mapping[str, Label]  # By the image's path below the data's folder.
EMPTY: LabelRecord = MappingProxyType({})


def file_digest(path: str) -> str:
    return digest(path)[:8].hex()


def with_digests(record: LabelRecord, paths: Mapping[str, str]) -> LabelRecord:
    """`paths` are the files, by their names in the `record`."""
    known = (name for name in record if name in paths)
    return {name: record[name]._replace(digest=file_digest(paths[name])) for name in known}


def inherit(
    earlier: LabelRecord, paths: Mapping[str, str], in_class: Mapping[str, str]
) -> dict[str, Label]:
    """The `earlier` labels, for today's images. A file that was moved into a class takes that one.

    Args:
        earlier: the record of the run that this one starts from.
        paths: today's files, by their paths below the data's folder.
        in_class: the class that each one's folder gives it, or "".
    """
    found = {
        name: label
        for name, label in earlier.items()
        if name in paths and file_digest(paths[name]) == label.digest
    }
    missing = defaultdict(list)
    for name, label in earlier.items():
        if name not in found and label.name:
            missing[label.digest].append(name)
    others = sorted(paths.keys() - found.keys(), key=lambda name: (not in_class[name], name))
    for name in others if missing else ():
        if old_names := missing.get(file_digest(paths[name])):
            label = earlier[old_names.pop()]
            found |= {} if in_class[name] else {name: label}
    # A file that was edited in its class's folder has lost nothing.
    lost = [n for names in missing.values() for n in names if in_class.get(n) != earlier[n].name]
    if lost:
        log.warning(
            "%d labels of the earlier run are left out, since their images are gone or have "
            "changed: %s.",
            len(lost),
            list_some(sorted(lost)),
        )
    return found


def count_sources(record: LabelRecord) -> dict[str, int]:
    return dict(Counter(label.source for label in record.values() if label.name))
