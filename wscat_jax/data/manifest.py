"""The list of a folder's image files, each with its split and its label.

`layout.walk` makes it, `labeling.amend` adds the labels of tables and of an earlier run, and
`folders.decode` turns it into a data set.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

SPLITS: tuple[str, ...] = ("train", "unlabeled", "val", "test")
HELD_OUT = ("val", "test")
FOLDERS = "class folders"  # The source of a label that no table gave.


class Entry(NamedTuple):
    path: str
    split: str  # That of its folder. An image outside the folders of `SPLITS` is "unlabeled".
    label: str = ""  # The name of its class, if it has one.
    source: str = ""  # `FOLDERS`, or the path of the table that gave the label or withdrew it.
    has_stated_split: bool = False  # Whether a table's column gave the split instead.

    def without_label(self) -> "Entry":
        return self._replace(label="", source="")


Manifest = Mapping[str, Entry]  # By the path below the data's folder, as tables spell it.


def classes(manifest: Manifest) -> set[str]:
    return {entry.label for entry in manifest.values()} - {""}


def count_sources(manifest: Manifest) -> dict[str, int]:
    """How many labels came from the class folders, and then how many from each table."""
    sources = [entry.source for entry in manifest.values() if entry.label]
    return dict(Counter(sorted(sources, key=lambda source: source != FOLDERS)))


def by_split(manifest: Manifest) -> dict[str, Manifest]:
    """The images of each split. One that has a label is trained on, unless it is held out."""
    groups: dict[str, dict[str, Entry]] = {split: {} for split in SPLITS}
    for name, entry in manifest.items():
        if entry.label:
            groups[entry.split if entry.split in HELD_OUT else "train"][name] = entry
        elif entry.split not in HELD_OUT:
            groups["unlabeled"][name] = entry
    return dict(groups)


def with_test(manifest: Manifest) -> Manifest:
    """For a model that may have been trained on train/, val/ stands in for a missing test/."""
    if by_split(manifest)["test"]:
        return manifest
    return {n: e._replace(split="test") if e.split == "val" else e for n, e in manifest.items()}


def for_testing(manifest: Manifest) -> Manifest:
    """Without a test/, or a train/ to hold some out of, every labelled image is tested on."""
    train, _, validation, test = by_split(manifest).values()
    if any(entry.split == "train" for entry in manifest.values()):
        return test or {**train, **validation}
    return test or {name: entry._replace(split="test") for name, entry in train.items()}
