"""Defines the manifest: the list of a folder's image files, each with its split and its label.

`layout.walk` makes it, `labeling.amend` adds the labels of tables and of an earlier run, and
`folders.decode` turns it into a data set.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

SPLITS: tuple[str, ...] = ("train", "unlabeled", "val", "test")
HELD_OUT = ("val", "test")
FOLDERS = "class folders"  # The source of a label that an image has from the folder it lies in.


class Entry(NamedTuple):
    """One image file of a manifest.

    Attributes:
        path: where the file can be opened.
        split: one of `SPLITS`. It is usually the name of the image's top folder. An image outside
            such folders is "unlabeled", even if a table gives it a label.
        label: the name of the image's class, or "" if it has none.
        source: `FOLDERS`, or the path of the table that gave the label or withdrew it, or "".
        has_stated_split: whether a table's column gave the split, and not the folder.
    """

    path: str
    split: str
    label: str = ""
    source: str = ""
    has_stated_split: bool = False

    def without_label(self) -> "Entry":
        """Returns a copy of the entry that has no label, and no source of a label."""
        return self._replace(label="", source="")


# The entry of each image by its name, which is its path below the data's folder as tables spell it.
Manifest = Mapping[str, Entry]


def classes(manifest: Manifest) -> set[str]:
    """Returns the names of the classes that the manifest's images are labelled with."""
    return {entry.label for entry in manifest.values() if entry.label}


def count_sources(manifest: Manifest) -> dict[str, int]:
    """Returns how many labels came from the class folders, and then how many from each table."""
    sources = [entry.source for entry in manifest.values() if entry.label]
    folders_first = sorted(sources, key=lambda source: source != FOLDERS)
    return dict(Counter(folders_first))


def by_split(manifest: Manifest) -> dict[str, Manifest]:
    """Returns the manifest's images grouped under "train", "unlabeled", "val" and "test".

    An image that is not held out goes to "train" if it has a label, and to "unlabeled" otherwise.
    A held-out image without a label is in no group.
    """
    groups: dict[str, dict[str, Entry]] = {split: {} for split in SPLITS}
    for name, entry in manifest.items():
        if entry.split not in HELD_OUT:
            groups["train" if entry.label else "unlabeled"][name] = entry
        elif entry.label:
            groups[entry.split][name] = entry
    return dict(groups)


def with_validation_as_test(manifest: Manifest) -> Manifest:
    """Returns the manifest with its validation images as the test images, if it has no others.

    This is for a model that may have been trained on train/, from which no test can be held out.
    """
    if by_split(manifest)["test"]:
        return manifest
    return {
        name: entry._replace(split="test") if entry.split == "val" else entry
        for name, entry in manifest.items()
    }


def for_testing(manifest: Manifest) -> Manifest:
    """Returns the part of the manifest that must be decoded in order to test a model.

    That part is the test images, if there are any. If there is a train/ instead, it is all the
    labelled images, so that a test can be held out of them. If there is neither, the labelled
    images outside val/ all become test images.
    """
    groups = by_split(manifest)
    if groups["test"]:
        return groups["test"]
    if any(entry.split == "train" for entry in manifest.values()):
        return {**groups["train"], **groups["val"]}
    return {name: entry._replace(split="test") for name, entry in groups["train"].items()}
