"""What the folders say of each image file: its part of the data set, and its class.

The layout is train/CLASS/, and optionally unlabeled/, val/CLASS/ and test/CLASS/. With a table of
labels, images may also lie anywhere else below the data's folder.
"""

import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from wscat_jax.data import image_io
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, list_some

LAYOUT = "train/CLASS/, and optionally unlabeled/, val/CLASS/ and test/CLASS/"
SPELLINGS = {"unlabelled": "unlabeled", "valid": "val", "validation": "val"}
PARTS: tuple[str, ...] = ("train", "unlabeled", "val", "test")
WRAPPERS = ("images", "image", "imgs", "img", "data", *PARTS)  # A lone folder so named is no class.

log = logging.getLogger(__name__)


class ImageFile(NamedTuple):
    path: str
    part: str
    folder_class: str = ""


Listing = dict[str, ImageFile]  # By the path below the data's folder, as tables spell it.


def list_strictly(root: Path, *, needs_train: bool = True) -> Listing:
    """For data with no table, whose folders must follow the layout."""
    found = []
    for part, folder in _part_folders(root, needs_train).items():
        if part == "unlabeled":
            found += [ImageFile(path, part) for path in image_io.find(folder)]
            continue
        for child in _children(folder):
            if child.is_dir():
                if not (paths := image_io.find(child)):
                    raise UserError(f"The class {child} has no images. Add some, or remove it.")
                found += [ImageFile(path, part, _text(child.name)) for path in paths]
            elif child.suffix.lower() in image_io.SUFFIXES:
                raise UserError(
                    f"{child} is in no class. Move it into a folder {folder / 'CLASS'}, or give "
                    "a table of labels with --config.data.labels."
                )
    return {_name(image.path, root): image for image in found}


def list_all(root: Path, ignored_suffix: str) -> Listing:
    """For data with a table. The layout's folders keep their meaning, and others have none."""
    paths = {_name(path, root): path for path in image_io.find(root, ignored_suffix)}
    subfolders = defaultdict(set)
    for name in paths:
        subfolders[name.partition("/")[0]].add(_subfolder(name))
    listing = {}
    for name, path in paths.items():
        top, *rest = name.split("/")
        if not rest or part_of(top) not in PARTS or part_of(top) == "unlabeled":
            listing[name] = ImageFile(path, "unlabeled")
            continue
        if len(subfolders[top]) == 1 and part_of(rest[0]) in WRAPPERS:  # As in val/images/.
            rest = rest[1:]
        listing[name] = ImageFile(path, part_of(top), rest[0] if rest[1:] else "")
    return listing


def without_batches(listing: Listing, labels: Mapping[str, str]) -> Listing:
    """A folder such as train/batch1/ is no class, if most of its images have various `labels`."""
    given, classes = defaultdict(list), set(labels.values())
    for name, image in listing.items():
        given[image.part, image.folder_class].append(labels.get(name, ""))
    batches = {
        (part, folder)
        for (part, folder), found in given.items()
        if folder not in classes and len({*found} - {""}) > 1 and found.count("") < len(found) / 2
    }
    return {
        name: image._replace(folder_class="") if image[1:] in batches else image
        for name, image in listing.items()
    }


def without_misnamed_parts(
    listing: Listing, named: Collection[str], classes: Collection[str], root: Path
) -> Listing:
    """Skips a folder such as testing/, which holds class folders and no image that is `named`."""
    tops = {name: name.partition("/")[0] for name in listing}
    by_class = {tops[name] for name in listing if _subfolder(name) in classes}
    skipped = {top for top in by_class if part_of(top) not in PARTS} - {tops[n] for n in named}
    _warn_of_skipped(sorted(skipped), root)
    return {name: image for name, image in listing.items() if tops[name] not in skipped}


def _part_folders(root: Path, needs_train: bool) -> dict[str, Path]:
    """Where no train/ is needed, bare class folders are the test images, even one called train."""
    parts: dict[str, Path] = {}
    others = []
    for folder in filter(Path.is_dir, _children(root)):
        if (part := part_of(folder.name)) not in PARTS:
            others.append(folder.name)
        elif parts.setdefault(part, folder) != folder:
            raise UserError(f"{root} has both {parts[part].name} and {folder.name}. Keep one.")
    has_classes = any(child.is_dir() for folder in parts.values() for child in _children(folder))
    if not (needs_train or has_classes or "unlabeled" in parts) and (others or not parts):
        return {"test": root}
    if needs_train and "train" not in parts:
        raise UserError(
            f"{root} has no folder called train. It must hold {LAYOUT}. Or give a table of labels "
            "with --config.data.labels."
        )
    _warn_of_skipped(others, root)
    return parts


def part_of(folder_name: str) -> str:
    return SPELLINGS.get(folder_name.lower(), folder_name.lower())


def _warn_of_skipped(folders: list[str], root: Path) -> None:
    if folders:
        names = list_some(folders)
        log.warning("Skipped the folders %s in %s. The layout is %s.", names, root, LAYOUT)


def _subfolder(name: str) -> str | None:
    """The second folder of a path, where a class would stand."""
    return next(iter(name.split("/")[1:-1]), None)


def _children(folder: Path) -> list[Path]:
    """Without a folder that holds nothing but runs."""
    children = (Path(entry.path) for entry in image_io.entries(str(folder)))
    return [child for child in children if not _holds_only_runs(child)]


def _holds_only_runs(folder: Path) -> bool:
    """Files that are no images, such as a sweep's table, may lie beside them."""
    has_runs = False
    for parent, below, names in os.walk(folder):
        if files.is_workdir(parent) or [*below, *names] == [".lock"]:  # One that has only begun.
            has_runs, below[:] = True, []
        elif any(name.lower().endswith(image_io.SUFFIXES) for name in names):
            return False
    return has_runs


def _text(name: str) -> str:
    """macOS and Linux spell an accent in different ways."""
    return unicodedata.normalize("NFC", image_io.printable_name(name))


def _name(path: str, root: Path) -> str:
    """The path below `root`, as tables and the report spell it."""
    return _text(os.path.relpath(path, root)).replace(os.sep, "/")
