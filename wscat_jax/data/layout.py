"""The one walk of a data folder, which gives each image the split and the class of its folders.

The layout is train/CLASS/, and optionally unlabeled/, val/CLASS/ and test/CLASS/. With a table of
labels, images may also lie anywhere else below the data's folder.
"""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from wscat_jax.data import image_io
from wscat_jax.data.class_names import canonical
from wscat_jax.data.manifest import FOLDERS, HELD_OUT, SPLITS, Entry, Manifest
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, list_some

LAYOUT = "train/CLASS/, and optionally unlabeled/, val/CLASS/ and test/CLASS/"
SPELLINGS = {"unlabelled": "unlabeled", "valid": "val", "validation": "val"}
WRAPPERS = ("images", "image", "imgs", "img", "data", *SPLITS)  # Such a lone folder is no class.
# A word for a split within a name, as in training_set, seg_test, TrainData and val2017.
SPLIT_WORD = re.compile(
    r"(?<![a-z])(train|test|val)(?:ing|id|idation)?(?:set|data|dataset|images|imgs)?(?![a-z])"
)

log = logging.getLogger(__name__)


def walk(root: Path, table_suffix: str | None = None, classes: Collection[str] = ()) -> Manifest:
    """The images below `root`, which must follow the layout unless a table labels them.

    Other files with the table's suffix are skipped without a warning. Bare folders that are all
    among the known `classes` are no splits, whatever they look like.
    """
    if table_suffix is None:
        splits = _split_folders(root, classes)
        paths = {_name(path, root): path for path in _layout_images(splits)}
        implied, wrapped = ["test"] if root in splits.values() else [], set()
    else:
        paths = {_name(path, root): path for path in image_io.find(root, table_suffix)}
        implied, wrapped = [], _wrapped_folders(paths)
    manifest = {}
    for name, path in paths.items():
        folders = [*implied, *name.split("/")[:-1]]
        if folders and folders[0] in wrapped:
            del folders[1]
        manifest[name] = _entry(path, *folders[:2])
    return manifest


def split_of(folder_name: str) -> str:
    """The split that a folder is named for, or "" if there is none."""
    split = SPELLINGS.get(folder_name.lower(), folder_name.lower())
    return split if split in SPLITS else ""


def likely_split(folder_name: str) -> str:
    """Returns the split that a word in a folder's name suggests, or "" if there is none."""
    words = SPLIT_WORD.findall(folder_name.lower())
    return "train" if "train" in words else next(iter(words), "")


def skipped_images(root: Path, manifest: Manifest) -> Manifest:
    """Returns the images of the folders that the manifest leaves out, such as training/.

    A model from elsewhere may have been trained on them, unless their folder's name holds them out.
    """
    listed = set(map(top_folder, manifest))
    skipped = {}
    for folder in filter(Path.is_dir, _children(root)):
        if _name(str(folder), root) not in listed and likely_split(folder.name) not in HELD_OUT:
            for path in filter(image_io.is_image_name, image_io.walk(str(folder))):
                name = _name(path, root)
                skipped[name] = Entry(path, "unlabeled", subfolder(name) or "")
    return skipped


def top_folder(name: str) -> str:
    """Returns the first part of a path, where a split would stand."""
    return name.partition("/")[0]


def subfolder(name: str) -> str | None:
    """The second folder of a path, where a class would stand."""
    return next(iter(name.split("/")[1:-1]), None)


def require_train_folder(root: Path) -> None:
    folders = {split_of(child.name): child for child in _children(root) if child.is_dir()}
    if "train" not in folders:
        raise UserError(
            f"{root} has no folder called train. It must hold {LAYOUT}. Or give a table of labels "
            "with --config.data.labels."
        )
    _class_folders(folders["train"])  # Or train/ itself could pass for a bare class.


def warn_of_skipped(folders: list[str], root: Path) -> None:
    if folders:
        names = list_some(folders)
        log.warning("Skipped the folders %s in %s. The layout is %s.", names, root, LAYOUT)


def _entry(path: str, split_folder: str = "", class_folder: str = "") -> Entry:
    split = split_of(split_folder) or "unlabeled"
    if split == "unlabeled" or not class_folder:
        return Entry(path, split)
    return Entry(path, split, class_folder, FOLDERS)


def _split_folders(root: Path, classes: Collection[str]) -> dict[str, Path]:
    """Bare class folders are the test images, even if one is called train."""
    splits: dict[str, Path] = {}
    others = []
    for folder in filter(Path.is_dir, _children(root)):
        if not (split := split_of(folder.name)):
            others.append(folder.name)
        elif splits.setdefault(split, folder) != folder:
            raise UserError(f"{root} has both {splits[split].name} and {folder.name}. Keep one.")
    has_classes = any(child.is_dir() for folder in splits.values() for child in _children(folder))
    if not (has_classes or "unlabeled" in splits) and (others or not splits):
        if not set(map(canonical, others)) <= set(map(canonical, classes)):
            _refuse_splits_as_classes(root)
        return {"test": root}
    warn_of_skipped(others, root)
    return splits


def _refuse_splits_as_classes(root: Path) -> None:
    """Refuses bare folders that may as well be splits, by their names or by their subfolders."""
    folders = list(filter(Path.is_dir, _children(root)))
    doubtful = []
    if folders and all(likely_split(folder.name) for folder in folders):
        doubtful = [folder.name for folder in folders]
    owners = defaultdict(list)
    for folder in folders:
        for child in filter(Path.is_dir, _children(folder)):
            owners[child.name].append(folder.name)
    shared = [names for names in owners.values() if len(names) > 1]
    if len(shared) > 1:
        doubtful = shared[0]
    if doubtful:
        raise UserError(
            f"The folders {list_some(doubtful)} in {root} may be splits or classes. If they are "
            f"splits, rename them, since the layout is {LAYOUT}. If they are classes, move them "
            f"into {root / 'test'}."
        )


def _layout_images(splits: Mapping[str, Path]) -> Iterator[str]:
    for split, folder in splits.items():
        if split == "unlabeled":
            yield from image_io.find(folder)
            continue
        for child in _class_folders(folder):
            if not (paths := image_io.find(child)):
                raise UserError(f"The class {child} has no images. Add some, or remove it.")
            yield from paths


def _class_folders(folder: Path) -> list[Path]:
    children = _children(folder)
    for child in children:
        if not child.is_dir() and image_io.is_image_name(child.name):
            raise UserError(
                f"{child} is in no class. Move it into a folder {folder / 'CLASS'}, or give a "
                "table of labels with --config.data.labels."
            )
    return list(filter(Path.is_dir, children))


def _wrapped_folders(names: Iterable[str]) -> set[str]:
    """Those whose images all lie in one wrapper, as in val/images/."""
    subfolders = defaultdict(set)
    for name in names:
        subfolders[name.partition("/")[0]].add(subfolder(name) or "")
    lone = {top: below.pop().lower() for top, below in subfolders.items() if len(below) == 1}
    return {top for top, name in lone.items() if SPELLINGS.get(name, name) in WRAPPERS}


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
        elif any(map(image_io.is_image_name, names)):
            return False
    return has_runs


def _name(path: str, root: Path) -> str:
    """The path below `root`, as tables spell it. macOS and Linux spell an accent differently."""
    name = image_io.printable_name(os.path.relpath(path, root))
    return unicodedata.normalize("NFC", name).replace(os.sep, "/")
