"""Walks a data folder, and gives each image the split and the class of the folders it lies in.

The layout is train/CLASS/, and optionally unlabeled/, val/CLASS/ and test/CLASS/. A folder that
holds class folders directly, with no splits, is a test set. With a table of labels, images may also
lie anywhere else below the data's folder.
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
SPLIT_SPELLINGS = {"unlabelled": "unlabeled", "valid": "val", "validation": "val"}
# A folder's only subfolder is a mere wrapper, and no class, if it has one of these names.
WRAPPER_NAMES = ("images", "image", "imgs", "img", "data", *SPLITS)
# Matches the word for a split within a name, as in training_set, seg_test, TrainData and val2017.
SPLIT_WORD = re.compile(
    r"(?<![a-z])(train|test|val)(?:ing|id|idation)?(?:set|data|dataset|images|imgs)?(?![a-z])"
)

log = logging.getLogger(__name__)


def walk(root: Path, table_suffix: str | None = None, classes: Collection[str] = ()) -> Manifest:
    """Returns the manifest of the images below `root`, with the splits and classes of its folders.

    Args:
        root: the data's folder.
        table_suffix: the suffix of the table of labels, such as ".csv". With a table, images may
            lie anywhere, and files of this suffix get no warning. None means that there is no
            table, so the folder must follow the layout.
        classes: the classes that are known beforehand. If every folder in `root` is named after
            one, the folders are taken for classes even if they look like splits.
    """
    if table_suffix is None:
        return _walk_layout(root, classes)
    return _walk_any_folders(root, table_suffix)


def split_of(folder_name: str) -> str:
    """Returns the split that a folder's whole name stands for, or "" if it stands for none.

    For example, "Validation" gives "val".
    """
    name = folder_name.lower()
    split = SPLIT_SPELLINGS.get(name, name)
    return split if split in SPLITS else ""


def likely_split(folder_name: str) -> str:
    """Returns the split that a word within a folder's name suggests, or "" if there is none.

    For example, "seg_test" gives "test". If the name suggests several splits, "train" wins.
    """
    words = SPLIT_WORD.findall(folder_name.lower())
    if "train" in words:
        return "train"
    return words[0] if words else ""


def skipped_images(root: Path, manifest: Manifest) -> Manifest:
    """Returns the images in the folders of `root` that the manifest leaves out, such as training/.

    An external model may have been trained on these images. So folders whose names suggest a
    validation or a test set are not included.
    """
    listed_folders = {top_folder(name) for name in manifest}
    skipped = {}
    for folder in _subfolders(root):
        is_listed = _relative_name(str(folder), root) in listed_folders
        if is_listed or likely_split(folder.name) in HELD_OUT:
            continue
        for path in image_io.walk(str(folder)):
            if image_io.is_image_name(path):
                name = _relative_name(path, root)
                skipped[name] = Entry(path, "unlabeled", label=subfolder(name) or "")
    return skipped


def top_folder(name: str) -> str:
    """Returns the first part of an image's relative path, such as "train" of train/cat/1.png."""
    return name.partition("/")[0]


def subfolder(name: str) -> str | None:
    """Returns the second folder of an image's relative path, such as "cat" of train/cat/1.png.

    It returns None if the path has fewer than two folders.
    """
    folders = name.split("/")[:-1]
    return folders[1] if len(folders) > 1 else None


def require_train_folder(root: Path) -> None:
    """Refuses a data folder that has no train/, or that has images lying directly in train/."""
    folder_of_split = {split_of(folder.name): folder for folder in _subfolders(root)}
    if "train" not in folder_of_split:
        raise UserError(
            f"{root} has no folder called train. It must hold {LAYOUT}. Or give a table of labels "
            "with --config.data.labels."
        )
    # Without this check, train/ itself could pass for a class folder of a test set.
    _class_folders(folder_of_split["train"])


def warn_of_skipped(folders: list[str], root: Path) -> None:
    """Warns that these folders of `root` are skipped, if there are any, and explains the layout."""
    if folders:
        names = list_some(folders)
        log.warning("Skipped the folders %s in %s. The layout is %s.", names, root, LAYOUT)


def _walk_layout(root: Path, classes: Collection[str]) -> Manifest:
    """Returns the manifest of a folder that must follow the layout, or hold only class folders.

    `classes` are the classes that are known beforehand.
    """
    folder_of_split = _split_folders(root, classes)
    is_root_the_test = root in folder_of_split.values()
    manifest = {}
    for path in _images_in_splits(folder_of_split):
        name = _relative_name(path, root)
        folders = name.split("/")[:-1]
        if is_root_the_test:
            folders.insert(0, "test")
        manifest[name] = _entry(path, folders)
    return manifest


def _walk_any_folders(root: Path, table_suffix: str) -> Manifest:
    """Returns the manifest of every image below `root`, wherever it lies, for a table to label.

    Images that do follow the layout get the split and the class of their folders. Files with the
    `table_suffix` are skipped without a warning.
    """
    paths = {_relative_name(path, root): path for path in image_io.find(root, table_suffix)}
    wrapped_folders = _wrapped_folders(paths)
    manifest = {}
    for name, path in paths.items():
        folders = name.split("/")[:-1]
        if top_folder(name) in wrapped_folders:
            del folders[1]
        manifest[name] = _entry(path, folders)
    return manifest


def _entry(path: str, folders: list[str]) -> Entry:
    """Returns an image's entry, with the split of the first of `folders` and the second as class.

    An image outside train/, val/ and test/ is in the split "unlabeled", and gets no class.
    """
    split = split_of(folders[0]) if folders else ""
    if split in ("", "unlabeled"):
        return Entry(path, "unlabeled")
    if len(folders) < 2:
        return Entry(path, split)
    return Entry(path, split, label=folders[1], source=FOLDERS)


def _split_folders(root: Path, classes: Collection[str]) -> dict[str, Path]:
    """Returns the folder of each split in `root`, and warns of the other folders.

    If `root` holds class folders directly, then `root` itself is returned as the test split, even
    if one class is called train. `classes` are the classes that are known beforehand.
    """
    folder_of_split: dict[str, Path] = {}
    other_names = []
    for folder in _subfolders(root):
        split = split_of(folder.name)
        if not split:
            other_names.append(folder.name)
        elif split in folder_of_split:
            raise UserError(
                f"{root} has both {folder_of_split[split].name} and {folder.name}. Keep one."
            )
        else:
            folder_of_split[split] = folder

    has_class_folders = any(_subfolders(folder) for folder in folder_of_split.values())
    has_only_splits = bool(folder_of_split) and not other_names
    if has_class_folders or has_only_splits or "unlabeled" in folder_of_split:
        warn_of_skipped(other_names, root)
        return folder_of_split
    known_classes = {canonical(name) for name in classes}
    if not all(canonical(name) in known_classes for name in other_names):
        _refuse_splits_as_classes(root)
    return {"test": root}


def _refuse_splits_as_classes(root: Path) -> None:
    """Refuses to take the folders in `root` for classes if they may as well be splits.

    They may be splits if all their names suggest that, or if they have at least two names of
    subfolders in common, as a/cats, a/dogs, b/cats and b/dogs do.
    """
    folders = _subfolders(root)
    parents_of_subfolder = defaultdict(list)
    for folder in folders:
        for child in _subfolders(folder):
            parents_of_subfolder[child.name].append(folder.name)
    shared = [parents for parents in parents_of_subfolder.values() if len(parents) > 1]
    if len(shared) > 1:
        suspects = shared[0]
    elif folders and all(likely_split(folder.name) for folder in folders):
        suspects = [folder.name for folder in folders]
    else:
        return
    raise UserError(
        f"The folders {list_some(suspects)} in {root} may be splits or classes. If they are "
        f"splits, rename them, since the layout is {LAYOUT}. If they are classes, move them "
        f"into {root / 'test'}."
    )


def _images_in_splits(folder_of_split: Mapping[str, Path]) -> Iterator[str]:
    """Yields the path of every image in the splits' folders, and refuses an empty class folder."""
    for split, folder in folder_of_split.items():
        if split == "unlabeled":
            yield from image_io.find(folder)
            continue
        for class_folder in _class_folders(folder):
            paths = image_io.find(class_folder)
            if not paths:
                raise UserError(f"The class {class_folder} has no images. Add some, or remove it.")
            yield from paths


def _class_folders(folder: Path) -> list[Path]:
    """Returns the subfolders of a split's folder, and refuses an image that lies beside them."""
    class_folders = []
    for child in _children(folder):
        if child.is_dir():
            class_folders.append(child)
        elif image_io.is_image_name(child.name):
            raise UserError(
                f"{child} is in no class. Move it into a folder {folder / 'CLASS'}, or give a "
                "table of labels with --config.data.labels."
            )
    return class_folders


def _wrapped_folders(names: Iterable[str]) -> set[str]:
    """Returns the top folders whose images all lie in one wrapper, as val/ with only val/images/.

    `names` are the paths of all the images below the data's folder.
    """
    subfolders_of_top = defaultdict(set)
    for name in names:
        subfolders_of_top[top_folder(name)].add(subfolder(name) or "")
    wrapped = set()
    for top, subfolders in subfolders_of_top.items():
        if len(subfolders) == 1:
            only_name = subfolders.pop().lower()
            if SPLIT_SPELLINGS.get(only_name, only_name) in WRAPPER_NAMES:
                wrapped.add(top)
    return wrapped


def _subfolders(folder: Path) -> list[Path]:
    """Returns the visible folders in a folder, sorted, except for those that hold only runs."""
    return [child for child in _children(folder) if child.is_dir()]


def _children(folder: Path) -> list[Path]:
    """Returns a folder's visible files and folders, sorted, without folders of nothing but runs."""
    children = [Path(entry.path) for entry in image_io.visible_entries(str(folder))]
    return [child for child in children if not _holds_only_runs(child)]


def _holds_only_runs(folder: Path) -> bool:
    """Returns whether the folder holds the work directory of a run, and no image outside of runs.

    Files that are not images, such as the table of a sweep, may lie beside the runs.
    """
    has_runs = False
    for parent, folder_names, file_names in os.walk(folder):
        is_starting_run = [*folder_names, *file_names] == [".lock"]
        if is_starting_run or files.is_workdir(parent):
            has_runs = True
            folder_names.clear()  # This keeps `os.walk` from descending into the run.
        elif any(image_io.is_image_name(name) for name in file_names):
            return False
    return has_runs


def _relative_name(path: str, root: Path) -> str:
    """Returns a file's path below `root` as tables spell it, with forward slashes and in NFC.

    The normal form matters because macOS and Linux spell an accent differently.
    """
    name = image_io.printable_name(os.path.relpath(path, root))
    return unicodedata.normalize("NFC", name).replace(os.sep, "/")
