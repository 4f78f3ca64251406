"""Settles the label of each image in a manifest.

A label comes from a table, or else from an earlier run, or else from the image's folder.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from wscat_jax.data import class_names, label_record, label_table, layout, table_splits
from wscat_jax.data.class_names import DOUBTFUL_FOLDER, DoubtfulNames
from wscat_jax.data.label_record import LabelRecord
from wscat_jax.data.label_table import TableLabel
from wscat_jax.data.layout import top_folder
from wscat_jax.data.manifest import HELD_OUT, Manifest, classes
from wscat_jax.data.table_columns import Columns
from wscat_jax.utils.errors import UserError, list_some

log = logging.getLogger(__name__)


def amend(
    manifest: Manifest,
    root: Path,
    table: Path | None,
    columns: Columns,
    inherited: LabelRecord,
    doubtful: DoubtfulNames,
    *,
    tables_give_splits: bool = True,
) -> Manifest:
    """Returns the manifest with the labels of a table and of an earlier run added to its folders'.

    Args:
        manifest: the images, with the splits and the classes of their folders.
        root: the data's folder.
        table: the table of labels, if there is one.
        columns: the table's columns that the user has named, if any.
        inherited: the labels of the run that this one starts from.
        doubtful: decides whether a name such as `none` is a class.
        tables_give_splits: whether a table may also change an image's split. If not, the names of
            the folders alone decide the splits.
    """
    manifest = _with_clean_classes(manifest, doubtful)
    inherited_entries = label_record.inherit(inherited, manifest)
    known_classes = classes(manifest) | classes(inherited_entries)
    rows = {}
    if table:
        rows = label_table.read(table, root, manifest, known_classes, columns, doubtful)

    # The labels that do not rest on the present folders. They show what those folders mean.
    assigned_labels = {name: entry.label for name, entry in inherited_entries.items()}
    for name, row in rows.items():
        if row.label:
            assigned_labels[name] = row.label
    manifest = _without_labels_of_mixed_folders(manifest, assigned_labels)
    skipped_folders = _misnamed_split_folders(
        manifest,
        listed_images={*assigned_labels, *rows},
        known_classes={*known_classes, *assigned_labels.values()},
    )
    layout.warn_of_skipped(sorted(skipped_folders), root)
    manifest = {
        name: entry for name, entry in manifest.items() if top_folder(name) not in skipped_folders
    }
    manifest.update(inherited_entries)

    if tables_give_splits:
        manifest = table_splits.with_split_names_as_classes(manifest, assigned_labels)
        manifest = table_splits.with_stated_splits(manifest, rows)
    manifest = with_table(manifest, rows, inherited=inherited_entries)
    if tables_give_splits:
        table_splits.refuse_unread_splits(manifest, root)
    _warn_of_typos(manifest)
    return manifest


def with_table(
    manifest: Manifest, rows: Mapping[str, TableLabel], inherited: Collection[str] = ()
) -> Manifest:
    """Returns the manifest with the labels that a table's rows give to its images.

    A row that contradicts a class folder is refused, unless the table is a run's own list of
    labels. An empty label withdraws a class folder's label, unless the image is held out.

    Args:
        manifest: the images, with the labels that they have so far.
        rows: the table's label for each image that it names.
        inherited: the names of the images whose labels come from an earlier run. A row may correct
            such a label, but an empty row never takes it away.
    """
    amended = dict(manifest)
    problems = []
    corrections = []
    for name, row in rows.items():
        entry = manifest[name]
        if row.label == entry.label:
            continue
        if not row.label and (name in inherited or entry.split in HELD_OUT):
            continue
        if entry.label and row.label:
            if name in inherited or row.is_final:
                corrections.append(f"{name} from {entry.label!r} to {row.label!r}")
            else:
                problems.append(
                    f"In {row.table}, row {row.row} labels {name} {row.label!r}, but its folder "
                    f"labels it {entry.label!r}"
                )
        amended[name] = entry._replace(label=row.label, source=str(row.table.resolve()))
    if problems:
        raise UserError(f"{list_some(problems, '. ')}. Correct the row, or move the image.")
    if corrections:
        log.info("The table corrects %d labels: %s.", len(corrections), list_some(corrections))
    return amended


def _with_clean_classes(manifest: Manifest, doubtful: DoubtfulNames) -> Manifest:
    """Returns the manifest with the names of its class folders cleaned of invisible characters.

    The images in a folder whose name means "no label", such as -1/, become unlabelled. If test/ has
    a folder of a doubtful name, `doubtful` first accepts that name as a class.
    """
    clean_name = {folder: class_names.clean(folder) for folder in classes(manifest)}
    test_classes = {
        clean_name[entry.label]
        for entry in manifest.values()
        if entry.label and entry.split == "test"
    }
    doubtful.add_test_labels(
        name for name in test_classes if name == "-1" or DOUBTFUL_FOLDER.fullmatch(name)
    )
    non_classes = sorted(name for name in set(clean_name.values()) if not doubtful.is_class(name))
    if not doubtful.is_final:
        _refuse_doubtful_folders(non_classes)
    if non_classes:
        log.warning(
            "The images in folders called %s are taken as unlabelled. If that is a class, give it "
            "another name.",
            list_some([repr(name) for name in non_classes]),
        )
    cleaned = {}
    for name, entry in manifest.items():
        label = clean_name.get(entry.label, "")
        if label and label not in non_classes:
            cleaned[name] = entry._replace(label=label)
        else:
            cleaned[name] = entry.without_label()
    return cleaned


def _refuse_doubtful_folders(folder_names: list[str]) -> None:
    """Refuses a folder whose name, such as `none`, could be a class or could mean no label."""
    for name in folder_names:
        if DOUBTFUL_FOLDER.fullmatch(name):
            raise UserError(
                f"The folder {name!r} may be a class, or may hold images that have no label. If it "
                "is a class, rename it, or give test/ a folder of that name. If not, move its "
                "images to unlabeled/."
            )


def _without_labels_of_mixed_folders(
    manifest: Manifest, assigned_labels: Mapping[str, str]
) -> Manifest:
    """Returns the manifest without the labels from folders that turn out not to be classes.

    A folder such as train/batch1/ is no class if most of its images have an assigned label, those
    labels are not all the same, and no image is assigned the folder's name as its label.

    Args:
        manifest: the images, labelled by their folders.
        assigned_labels: the label that a table or an earlier run gives to an image, by its name.
    """
    labels_in_folder = defaultdict(list)
    for name, entry in manifest.items():
        labels_in_folder[entry.split, entry.label].append(assigned_labels.get(name, ""))
    assigned_classes = set(assigned_labels.values())
    mixed_folders = set()
    for (split, folder), labels in labels_in_folder.items():
        has_several_classes = len(set(labels) - {""}) > 1
        is_mostly_assigned = labels.count("") < len(labels) / 2
        if folder not in assigned_classes and has_several_classes and is_mostly_assigned:
            mixed_folders.add((split, folder))
    return {
        name: entry.without_label() if (entry.split, entry.label) in mixed_folders else entry
        for name, entry in manifest.items()
    }


def _misnamed_split_folders(
    manifest: Manifest, listed_images: set[str], known_classes: set[str]
) -> set[str]:
    """Returns the top folders, such as testing/, that look like splits but have no split's name.

    Such a folder has a subfolder named after one of the `known_classes`, and holds none of the
    `listed_images`, which are those that a table or an earlier run names.
    """
    with_class_folders = {
        top_folder(name) for name in manifest if layout.subfolder(name) in known_classes
    }
    with_listed_images = {top_folder(name) for name in listed_images}
    candidates = with_class_folders - with_listed_images
    return {folder for folder in candidates if not layout.split_of(folder)}


def _warn_of_typos(manifest: Manifest) -> None:
    """Warns of each rare class whose name looks like a typing mistake for a common class."""
    counts = Counter(entry.label for entry in manifest.values())
    for rare, common in class_names.likely_typos(counts).items():
        log.warning(
            "The class %r has only %d of the labels, and %r has %d. Is it a typing mistake?",
            rare,
            counts[rare],
            common,
            counts[common],
        )
