"""A data set in folders: train/CLASS/, and optionally unlabeled/, val/CLASS/ and test/CLASS/.

With a table of labels, images may also lie anywhere else below the data's folder.
"""

import logging
import os
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wscat_jax.data import cache, image_io, label_table, ordering
from wscat_jax.data.dataset import UNLABELED, Dataset, from_parts
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, list_some

LAYOUT = "train/CLASS/, and optionally unlabeled/, val/CLASS/ and test/CLASS/"
SPELLINGS = {"unlabelled": "unlabeled", "valid": "val", "validation": "val"}
PARTS: tuple[str, ...] = ("train", "unlabeled", "val", "test")

log = logging.getLogger(__name__)


class _Image(NamedTuple):
    path: str
    part: str
    label: str  # The name of its class, or "".


def load(
    root: Path, side: int = 0, table: Path | None = None, shape: image_io.Shape = ()
) -> Dataset:
    """Decodes the images, or maps those that were decoded before if no file has changed."""
    found = _by_table(root, table) if table else _by_folders(root)
    names = sorted({image.label for image in found if image.part == "train"})
    if len(names) < 2:
        need = (
            f"{table} must give labels of"
            if table
            else f"{root / 'train'} needs a folder for each of"
        )
        raise UserError(f"{need} at least two classes.")
    parts = {part: [image for image in found if image.part == part] for part in PARTS}
    for part, images in parts.items():
        if unknown := sorted({image.label for image in images} - {*names, ""}):
            raise UserError(f"{root / part} has classes that train lacks: {list_some(unknown)}.")
        images.sort(key=lambda image: image.label)
    parts["test"] = [parts["test"][row] for row in ordering.shuffled(len(parts["test"]))]
    paths = [image.path for images in parts.values() for image in images]

    def decoded(shape: image_io.Shape) -> np.ndarray:
        def fill(folder: Path) -> None:
            cache.decode(folder / "images.npy", paths, len(parts["test"]), side, shape)

        state = (_file_state(path, root) for path in paths)
        return cache.arrays(f"{root.resolve()} at {shape or side}", state, ["images"], fill)[0]

    pixels = decoded(())
    if shape and pixels.shape[1:] != shape:
        pixels = decoded(shape)
    numbers = {"": UNLABELED} | {name: number for number, name in enumerate(names)}
    labels = [[numbers[image.label] for image in images] for images in parts.values()]
    dataset = from_parts(pixels, labels, tuple(names))
    file_names = [_name(path, root) for path in paths]
    return dataset._replace(file_names=file_names, originals=paths, is_test_shuffled=True)


def _by_folders(root: Path) -> list[_Image]:
    found = []
    for part, folder in _parts(root).items():
        if part == "unlabeled":
            found += [_Image(path, part, "") for path in image_io.find(folder)]
            continue
        for child in _children(folder):
            if child.is_dir():
                if not (paths := image_io.find(child)):
                    raise UserError(f"The class {child} has no images. Add some, or remove it.")
                found += [_Image(path, part, _text(child.name)) for path in paths]
            elif child.suffix.lower() in image_io.SUFFIXES:
                raise UserError(
                    f"{child} is in no class. Move it into a folder {folder / 'CLASS'}, or give "
                    "a table of labels with --config.data.labels."
                )
    return found


def _by_table(root: Path, table: Path) -> list[_Image]:
    """The layout's folders keep their meaning, so a table need only hold what it adds."""
    images = {}
    for path in image_io.find(root, ignored_suffix=table.suffix):
        top, *rest = (name := _name(path, root)).split("/")
        part = _part(top) if rest and _part(top) in PARTS else "unlabeled"
        images[name] = _Image(path, part, rest[0] if part != "unlabeled" and rest[1:] else "")
    rows = label_table.read(table, root, {name: image.label for name, image in images.items()})
    found, skipped = [], []
    for name, (path, part, label) in images.items():
        is_held_out = part in ("val", "test")
        if name in rows:
            label = rows[name].label or (label if is_held_out else "")
        if label or not is_held_out:
            found.append(
                _Image(path, part if is_held_out else "train" if label else "unlabeled", label)
            )
        else:
            skipped.append(name)
    if skipped:
        log.warning("Skipped, as held out but without a label: %s.", list_some(skipped))
    return found


def _parts(root: Path) -> dict[str, Path]:
    parts: dict[str, Path] = {}
    others = []
    for folder in filter(Path.is_dir, _children(root)):
        if (part := _part(folder.name)) not in PARTS:
            others.append(folder.name)
        elif parts.setdefault(part, folder) != folder:
            raise UserError(f"{root} has both {parts[part].name} and {folder.name}. Keep one.")
    if "train" not in parts:
        raise UserError(
            f"{root} has no folder called train. It must hold {LAYOUT}. Or give a table of labels "
            "with --config.data.labels."
        )
    if others:
        log.warning(
            "Skipped the folders %s in %s. The layout is %s.", list_some(others), root, LAYOUT
        )
    return parts


def _part(folder_name: str) -> str:
    return SPELLINGS.get(folder_name.lower(), folder_name.lower())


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


def _file_state(path: str, root: Path) -> str:
    """Unpacked archives repeat names, sizes and times. An inode and its last change do not."""
    status = os.stat(path)  # noqa: PTH116  A Path for each of a million files is slow.
    marks = status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns
    return f"{path.removeprefix(str(root))} {marks}"
