"""Records the labels of a run's image files, so that a later run can inherit them.

Each label is stored with a digest of its file, by which the file is found again after a move.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from wscat_jax.data.hashes import SHORT_HASH_BYTES, digest
from wscat_jax.data.manifest import HELD_OUT, Entry, Manifest
from wscat_jax.utils.errors import list_some

HEADER = ("path", "label", "source")  # The columns of the table in which a run lists its labels.

log = logging.getLogger(__name__)


class Label(NamedTuple):
    """The label that a run gave to one image file.

    Attributes:
        name: the name of the class. It is empty if a table withdrew the label of a class folder.
        source: where the label came from, as in `Entry.source`.
        digest: a hash of the file's content.
        split: the split that a table's column gave to the image, or "".
    """

    name: str
    source: str
    digest: str
    split: str = ""


LabelRecord = Mapping[str, Label]  # The label of each image, by its path below the data's folder.
EMPTY: LabelRecord = MappingProxyType({})


def from_manifest(manifest: Manifest) -> LabelRecord:
    """Returns the record of the manifest's labels, including those that a table has withdrawn.

    It reads each of those files to compute its digest.
    """
    record = {}
    for name, entry in manifest.items():
        if entry.source:
            split = entry.split if entry.has_stated_split else ""
            record[name] = Label(entry.label, entry.source, _file_digest(entry.path), split)
    return record


def inherit(earlier: LabelRecord, manifest: Manifest) -> Manifest:
    """Returns only those entries of the manifest that inherit an earlier run's label, with it.

    A file inherits a label if its content is unchanged, even after it was moved or renamed. But a
    file that was moved into a class folder keeps that folder's class. It warns of the labels whose
    files are gone or have changed.
    """
    inherited = {}
    displaced = defaultdict(list)  # The earlier names of the files to search for, by their digest.
    for name, label in earlier.items():
        if name in manifest and _file_digest(manifest[name].path) == label.digest:
            inherited[name] = label
        elif label.name:
            displaced[label.digest].append(name)

    if displaced:
        candidates = manifest.keys() - inherited.keys()
        in_class_folders = sorted(name for name in candidates if manifest[name].label)
        elsewhere = sorted(name for name in candidates if not manifest[name].label)
        for name in [*in_class_folders, *elsewhere]:
            earlier_names = displaced.get(_file_digest(manifest[name].path))
            if earlier_names:
                earlier_name = earlier_names.pop()
                if not manifest[name].label:
                    inherited[name] = earlier[earlier_name]

    not_found = [name for names in displaced.values() for name in names]
    _warn_of_lost_labels(not_found, earlier, manifest)
    return {name: _with_label(manifest[name], label) for name, label in inherited.items()}


def _warn_of_lost_labels(not_found: list[str], earlier: LabelRecord, manifest: Manifest) -> None:
    """Warns of the earlier run's labels that are lost, because their files were `not_found`.

    A file that was edited within the folder of its class has lost nothing, and is not named.
    """
    lost = [
        name
        for name in not_found
        if name not in manifest or manifest[name].label != earlier[name].name
    ]
    if lost:
        log.warning(
            "%d labels of the earlier run are left out, since their images are gone or have "
            "changed: %s.",
            len(lost),
            list_some(sorted(lost)),
        )


def _with_label(entry: Entry, label: Label) -> Entry:
    """Returns the entry with an earlier run's label, and with any split that came with the label.

    An image that lies in val/ or test/ stays in that split.
    """
    entry = entry._replace(label=label.name, source=label.source)
    if label.split and entry.split not in HELD_OUT:
        return entry._replace(split=label.split, has_stated_split=True)
    return entry


def _file_digest(path: str) -> str:
    """Returns a short hash of the file's content, in hexadecimal digits."""
    return digest(path)[:SHORT_HASH_BYTES].hex()
