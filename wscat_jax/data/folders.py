"""A data set in folders: train/CLASS/, and optionally unlabeled/, val/CLASS/ and test/CLASS/."""

import logging
import os
import unicodedata
from pathlib import Path

import numpy as np

from wscat_jax.data import cache, pictures
from wscat_jax.data.dataset import UNLABELED, Dataset, from_parts
from wscat_jax.utils.errors import UserError, some_of

LAYOUT = "train/CLASS/, and optionally unlabeled/, val/CLASS/ and test/CLASS/"
SPELLINGS = {"unlabelled": "unlabeled", "valid": "val", "validation": "val"}
PARTS: tuple[str, ...] = ("train", "unlabeled", "val", "test")

log = logging.getLogger(__name__)


def load(root: Path, side: int = 0) -> Dataset:
    """Decodes the images, or maps those that were decoded before if no file has changed."""
    parts = _parts(root)
    classes = {part: _classes(folder) for part, folder in parts.items() if part != "unlabeled"}
    names = sorted(classes["train"])
    if len(names) < 2:
        raise UserError(f"{parts['train']} needs a folder for each of at least two classes.")
    for part, found in classes.items():
        if strangers := sorted(set(found) - set(names)):
            raise UserError(f"{parts[part]} has classes that train lacks: {some_of(strangers)}.")

    paths: list[str] = []
    labels: dict[str, list[int]] = {part: [] for part in PARTS}
    for part in PARTS:
        rows = [
            (path, label)
            for label, name in enumerate(names)
            for path in classes.get(part, {}).get(name, ())
        ]
        if part == "unlabeled" and part in parts:
            rows = [(path, UNLABELED) for path in pictures.find(parts[part])]
        if part == "test":  # Shuffled, so that the first so many are a fair sample.
            np.random.default_rng(0).shuffle(rows)
        paths += [path for path, _ in rows]
        labels[part] = [label for _, label in rows]

    def fill(folder: Path) -> None:
        cache.decode(folder / "images.npy", paths, len(labels["test"]), side)

    state = (_describe(path, root) for path in paths)
    images = cache.arrays(f"{root.resolve()} at {side}", state, fill)["images"]
    return from_parts(images, [labels[part] for part in PARTS], tuple(names))


def _parts(root: Path) -> dict[str, Path]:
    parts: dict[str, Path] = {}
    others = []
    for folder in filter(Path.is_dir, _children(root)):
        part = SPELLINGS.get(folder.name.lower(), folder.name.lower())
        if part not in PARTS:
            others.append(folder.name)
        elif parts.setdefault(part, folder) != folder:
            raise UserError(f"{root} has both {parts[part].name} and {folder.name}. Keep one.")
    if "train" not in parts:
        raise UserError(f"{root} has no folder called train. It must hold {LAYOUT}.")
    if others:
        log.warning(
            "Skipped the folders %s in %s. The layout is %s.", some_of(others), root, LAYOUT
        )
    return parts


def _classes(part: Path) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for child in _children(part):
        if child.is_dir():
            images = pictures.find(child)
            if not images:
                raise UserError(f"The class {child} has no images. Add some, or remove it.")
            # macOS and Linux spell an accent in different ways.
            name = unicodedata.normalize("NFC", pictures.legible(child.name))
            classes.setdefault(name, []).extend(images)
        elif child.suffix.lower() in pictures.SUFFIXES:
            raise UserError(f"{child} is in no class. Move it into a folder {part / 'CLASS'}.")
    return classes


def _children(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if pictures.is_visible(child.name))


def _describe(path: str, root: Path) -> str:
    status = os.stat(path)  # noqa: PTH116  A Path for each of a million files is slow.
    return f"{path.removeprefix(str(root))} {status.st_size} {status.st_mtime_ns}"
