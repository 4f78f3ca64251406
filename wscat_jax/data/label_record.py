"""The labels that a run stores, with the digests of their files. A later run inherits them."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from wscat_jax.data.hashes import digest
from wscat_jax.data.manifest import HELD_OUT, Entry, Manifest
from wscat_jax.utils.errors import list_some

HEADER = ("path", "label", "source")

log = logging.getLogger(__name__)


class Label(NamedTuple):
    name: str  # The class. It is empty where a table has withdrawn a folder's label.
    source: str
    digest: str  # Of the file, by which it is found again after a move.
    split: str = ""  # If a table's column gave one.


LabelRecord = Mapping[str, Label]  # By the image's path below the data's folder.
EMPTY: LabelRecord = MappingProxyType({})


def from_manifest(manifest: Manifest) -> LabelRecord:
    record = {}
    for name, entry in manifest.items():
        if entry.source:
            split = entry.split if entry.has_stated_split else ""
            record[name] = Label(entry.label, entry.source, _file_digest(entry.path), split)
    return record


def inherit(earlier: LabelRecord, manifest: Manifest) -> Manifest:
    """The entries that take an `earlier` label. A file that was moved into a class keeps that."""
    found = {
        name: label
        for name, label in earlier.items()
        if name in manifest and _file_digest(manifest[name].path) == label.digest
    }
    missing = defaultdict(list)
    for name, label in earlier.items():
        if name not in found and label.name:
            missing[label.digest].append(name)
    in_class = {name: entry.label for name, entry in manifest.items() if entry.label}
    others = sorted(manifest.keys() - found.keys(), key=lambda name: (name not in in_class, name))
    for name in others if missing else ():
        if old_names := missing.get(_file_digest(manifest[name].path)):
            label = earlier[old_names.pop()]
            found |= {} if name in in_class else {name: label}
    # A file that was edited in its class's folder has lost nothing.
    lost = [n for names in missing.values() for n in names if in_class.get(n) != earlier[n].name]
    if lost:
        log.warning(
            "%d labels of the earlier run are left out, since their images are gone or have "
            "changed: %s.",
            len(lost),
            list_some(sorted(lost)),
        )
    return {name: _with_label(manifest[name], label) for name, label in found.items()}


def _with_label(entry: Entry, label: Label) -> Entry:
    """Returns the entry with an earlier label, and with its split unless a folder holds it out."""
    entry = entry._replace(label=label.name, source=label.source)
    if label.split and entry.split not in HELD_OUT:
        return entry._replace(split=label.split, has_stated_split=True)
    return entry


def _file_digest(path: str) -> str:
    return digest(path)[:8].hex()
