"""Settles the splits of the images that a table labels: by its column of splits, or by folders."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from wscat_jax.data import class_names, layout
from wscat_jax.data.label_table import TableLabel
from wscat_jax.data.manifest import FOLDERS, HELD_OUT, Manifest
from wscat_jax.data.table_columns import split_of_cell
from wscat_jax.utils.errors import UserError, list_some


def with_split_names_as_classes(manifest: Manifest, assigned_labels: Mapping[str, str]) -> Manifest:
    """Returns the manifest without the split of any folder that is only named like a split.

    For example, train/ is a class if it lies beside bus/ and car/, and its images are labelled
    "train". Its images then get the split "unlabeled", as do all images outside a split's folder.
    They keep a split that a table has stated.

    Args:
        manifest: the images, with the splits of their folders.
        assigned_labels: the label that a table or an earlier run gives to an image, by its name.
    """
    class_folders = _classes_named_like_splits(manifest, assigned_labels)
    amended = dict(manifest)
    for name, entry in manifest.items():
        if layout.top_folder(name) in class_folders and not entry.has_stated_split:
            if entry.source == FOLDERS:  # The subfolders of a class are no classes.
                entry = entry.without_label()
            amended[name] = entry._replace(split="unlabeled")
    return amended


def with_stated_splits(manifest: Manifest, rows: Mapping[str, TableLabel]) -> Manifest:
    """Returns the manifest with the split that each image has in the table's column of splits.

    One error names all the rows whose split is unknown, missing or contradictory, or would train on
    an image that lies in val/ or test/.
    """
    amended = dict(manifest)
    problems = []
    tables_with_column = {row.table for row in rows.values() if row.splits}
    for name, row in rows.items():
        entry = manifest[name]
        where = f"In {row.table}, row {row.row}"
        unknown = [cell for cell in row.splits if not split_of_cell(cell)]
        splits = {split_of_cell(cell) for cell in row.splits}
        if unknown:
            problems.append(f"{where} gives the unknown split {unknown[0]!r}")
        elif len(splits) > 1:
            problems.append(f"{where} and another give {name} different splits")
        elif splits:
            (split,) = splits
            folder = layout.top_folder(name)
            is_held_out = entry.split in HELD_OUT and entry.split == layout.split_of(folder)
            if is_held_out and split not in HELD_OUT:
                problems.append(f"{where} gives the split {split!r} to an image in {folder}/")
            amended[name] = entry._replace(split=split, has_stated_split=True)
        elif row.table in tables_with_column and row.label and entry.split == "unlabeled":
            problems.append(f"{where} gives no split")
    if problems:
        raise UserError(
            f"{list_some(problems, '. ')}. Give each image one of the splits train, val and test, "
            "or remove that column."
        )
    return amended


def refuse_unread_splits(manifest: Manifest, root: Path) -> None:
    """Refuses labelled images in folders that look like splits but are not read as splits.

    An example is a class with images in both training_set/ and test_set/. The two folders would be
    pooled, and an external model would be scored on its training images.
    """
    classes_in_folder: dict[str, set[str]] = defaultdict(set)
    for name, entry in manifest.items():
        if entry.label and not entry.has_stated_split:
            folder, _, _ = name.rpartition("/")
            classes_in_folder[folder].add(entry.label)

    training_folder_of_class = {}
    held_out_folder_of_class = {}
    for folder, labels in classes_in_folder.items():
        split = _first_likely_split(folder)
        is_read_as_split = layout.split_of(layout.top_folder(folder))
        for label in labels:
            if split == "train":
                training_folder_of_class[label] = folder
            elif split and not is_read_as_split:
                held_out_folder_of_class[label] = folder

    pooled_classes = training_folder_of_class.keys() & held_out_folder_of_class.keys()
    if pooled_classes:
        example = min(pooled_classes)
        raise UserError(
            f"In {root}, the folders {training_folder_of_class[example]} and "
            f"{held_out_folder_of_class[example]} look like splits, but only train/, val/ and "
            "test/ at the top are read as splits. Rename or move them, or give the table a column "
            "`split` that says train, val or test."
        )


def _classes_named_like_splits(manifest: Manifest, assigned_labels: Mapping[str, str]) -> set[str]:
    """Returns the top folders called train, val or test that the assigned labels show as classes.

    A folder is a class if most of its assigned labels are the folder's own name. It is also a class
    if it holds a single class that lies nowhere else, and labelled images also lie outside the
    folders of splits.
    """
    label_counts_of_folder: dict[str, Counter[str]] = defaultdict(Counter)
    folders_of_class = defaultdict(set)
    for name, entry in manifest.items():
        folder = layout.top_folder(name)
        assigned_label = assigned_labels.get(name)
        folders_of_class[assigned_label or entry.label].add(folder)
        if assigned_label:
            label_counts_of_folder[folder][assigned_label] += 1
    has_other_folders = any(not layout.split_of(folder) for folder in label_counts_of_folder)

    class_folders = set()
    for folder, counts in label_counts_of_folder.items():
        if layout.split_of(folder) not in ("train", *HELD_OUT):
            continue
        commonest, count = counts.most_common(1)[0]
        is_majority = 2 * count > counts.total()
        is_named_for_class = is_majority and class_names.canonical(commonest) == folder.lower()
        is_only_home_of_class = len(counts) == 1 and folders_of_class[commonest] == {folder}
        if is_named_for_class or (is_only_home_of_class and has_other_folders):
            class_folders.add(folder)
    return class_folders


def _first_likely_split(folder: str) -> str:
    """Returns the first split that any part of a folder's path suggests, or "" if none does."""
    for part in folder.split("/"):
        split = layout.likely_split(part)
        if split:
            return split
    return ""
