"""The splits of images that a table labels: by its column of splits, or else by their folders."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from wscat_jax.data import class_names, layout
from wscat_jax.data.label_table import TableLabel
from wscat_jax.data.manifest import FOLDERS, HELD_OUT, Manifest
from wscat_jax.data.table_columns import split_of_cell
from wscat_jax.utils.errors import UserError, list_some


def with_class_folders(manifest: Manifest, given: Mapping[str, str]) -> Manifest:
    """Takes a folder for a class, though it is named like a split, if the `given` labels show that.

    They do if most of its images have the folder's name for their label, as in bus/, car/ and
    train/. They also do if it holds one class that lies nowhere else, beside other such folders.
    """
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    folders_of = defaultdict(set)
    for name, entry in manifest.items():
        folders_of[given.get(name) or entry.label].add(layout.top_folder(name))
        if given.get(name):
            counts[layout.top_folder(name)][given[name]] += 1
    has_other_folders = any(not layout.split_of(folder) for folder in counts)
    classes = set()
    for folder, labels in counts.items():
        if layout.split_of(folder) in ("train", *HELD_OUT):
            label, count = labels.most_common(1)[0]
            is_named = class_names.canonical(label) == folder.lower() and 2 * count > labels.total()
            is_alone = len(labels) == 1 and folders_of[label] == {folder}
            if is_named or (is_alone and has_other_folders):
                classes.add(folder)
    amended = dict(manifest)
    for name, entry in manifest.items():
        if layout.top_folder(name) in classes and not entry.has_stated_split:
            unsplit = entry.without_label() if entry.source == FOLDERS else entry
            amended[name] = unsplit._replace(split="unlabeled")
    return amended


def with_column(manifest: Manifest, rows: Mapping[str, TableLabel]) -> Manifest:
    """Gives each image the split that its row states. All mistakes are named at once."""
    amended, problems = dict(manifest), []
    tables_with_column = {row.table for row in rows.values() if row.splits}
    for name, row in rows.items():
        entry, where = manifest[name], f"In {row.table}, row {row.row}"
        splits = set(map(split_of_cell, row.splits))
        folder = layout.top_folder(name)
        if "" in splits:
            unknown = next(text for text in row.splits if not split_of_cell(text))
            problems.append(f"{where} gives the unknown split {unknown!r}")
        elif len(splits) > 1:
            problems.append(f"{where} and another give {name} different splits")
        elif splits:
            split = splits.pop()
            if layout.split_of(folder) == entry.split in HELD_OUT and split not in HELD_OUT:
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
    """Refuses labelled images in a pair of folders such as training_set/ and test_set/.

    They would be pooled, and a model from elsewhere would be scored on its training images.
    """
    by_folder: dict[str, set[str]] = defaultdict(set)
    for name, entry in manifest.items():
        if entry.label and not entry.has_stated_split:
            by_folder[name.rpartition("/")[0]].add(entry.label)
    training, held_out = {}, {}
    for folder, labels in by_folder.items():
        parts = folder.split("/")
        splits = [split for split in map(layout.likely_split, parts) if split]
        if splits[:1] == ["train"]:
            training.update(dict.fromkeys(labels, folder))
        elif splits and not layout.split_of(parts[0]):
            held_out.update(dict.fromkeys(labels, folder))
    shared = sorted(training.keys() & held_out.keys())
    if shared:
        raise UserError(
            f"In {root}, the folders {training[shared[0]]} and {held_out[shared[0]]} look like "
            "splits, but only train/, val/ and test/ at the top are read as splits. Rename or move "
            "them, or give the table a column `split` that says train, val or test."
        )
