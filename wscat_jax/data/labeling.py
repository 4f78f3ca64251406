"""Gives each image file its label: from a table, else from an earlier run, else by its folder."""

import logging
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from wscat_jax.data import class_names, label_record, layout
from wscat_jax.data.label_record import EMPTY, FOLDERS, Label, LabelRecord
from wscat_jax.data.label_table import TableLabel, TableReader
from wscat_jax.data.layout import Listing
from wscat_jax.data.table_columns import Columns
from wscat_jax.utils.errors import UserError, list_some

log = logging.getLogger(__name__)


class LabelOptions(NamedTuple):
    columns: Columns = Columns()
    inherited: LabelRecord = EMPTY  # The labels of the run that this one starts from.
    verbatim: bool = False  # Whether any text is a class, and copies of an image count apart.
    needs_labels: bool = True  # Whether train/ must have every class. Else a model knows them.
    only_test: bool = False  # Whether the other images may be left unread.


def label_files(
    root: Path, table: Path | None, options: LabelOptions
) -> tuple[Listing, dict[str, Label]]:
    """The image files below `root`, and the labels of those that have one."""
    if table or any(label.source != FOLDERS for label in options.inherited.values()):
        listing = layout.list_all(root, table.suffix if table else ".csv")
    else:
        listing = layout.list_strictly(root, needs_train=options.needs_labels)
    if not options.verbatim:
        listing = _with_clean_classes(listing)
    in_class = {name: image.folder_class for name, image in listing.items()}
    paths = {name: image.path for name, image in listing.items()}
    earlier = label_record.inherit(options.inherited, paths, in_class)
    classes = {*in_class.values(), *(label.name for label in earlier.values())} - {""}
    rows: dict[str, TableLabel] = {}
    reader = TableReader(root, listing, classes, options.verbatim)
    for path, folder in _tables(root, table, options.verbatim) if table else ():
        rows = reader.read(path, folder, options.columns) | rows
    if not options.verbatim:
        given = {name: label.name for name, label in earlier.items()}
        given |= {name: row.label for name, row in rows.items() if row.label}
        listing = layout.without_batches(listing, given)
        classes |= set(given.values())
        listing = layout.without_misnamed_parts(listing, {*given, *rows}, classes, root)
    labels = _merge(listing, earlier, rows)
    _warn_of_typos(labels)
    return listing, labels


def _with_clean_classes(listing: Listing) -> Listing:
    cleaned = {name: class_names.clean(name) for name in {i.folder_class for i in listing.values()}}
    if unlabeled := sorted(filter(class_names.is_no_label, cleaned.values())):
        log.warning(
            "The images in folders called %s are taken as unlabelled. If that is a class, give it "
            "another name.",
            list_some(list(map(repr, unlabeled))),
        )
    kept = {name: "" if text in unlabeled else text for name, text in cleaned.items()}
    return {name: i._replace(folder_class=kept[i.folder_class]) for name, i in listing.items()}


def _tables(root: Path, table: Path, verbatim: bool) -> list[tuple[Path, str]]:
    """The tables to read, each with the folder that its paths are first sought in.

    One in train/ brings those of the same name in val/ and test/. train.csv is about train/.
    """
    top, location = root.resolve(), table.parent.resolve()
    if verbatim:
        return [(table, "")]
    parts = [child for child in sorted(top.iterdir()) if layout.part_of(child.name) in layout.PARTS]
    if location in parts:
        others = [part / table.name for part in parts if part != location]
        return [(table, location.name), *((t, t.parent.name) for t in others if t.is_file())]
    if location != top and location.is_relative_to(top):
        return [(table, location.relative_to(top).as_posix())]
    word = re.split("[^a-z]", table.stem)[0]
    return [(table, next((part.name for part in parts if part.name.lower() == word), ""))]


def _merge(listing: Listing, earlier: LabelRecord, rows: dict[str, TableLabel]) -> dict[str, Label]:
    """A row may correct the label of an earlier run. An empty one never takes that label away."""
    labels = {name: Label(i.folder_class, FOLDERS) for name, i in listing.items() if i.folder_class}
    labels |= earlier
    problems, corrected = [], []
    for name, row in rows.items():
        before = labels[name].name if name in labels else ""
        is_kept = name in earlier or listing[name].part in ("val", "test")
        if row.label == before or (is_kept and not row.label):
            continue
        if before and row.label and (name in earlier or row.is_final):
            corrected.append(f"{name} from {before!r} to {row.label!r}")
        elif before and row.label:
            where = f"In {row.table}, row {row.row}"
            problems.append(f"{where} labels {name} {row.label!r}, but its folder {before!r}")
        labels[name] = Label(row.label, str(row.table.resolve()))
    if problems:
        raise UserError(f"{list_some(problems, '. ')}.")
    if corrected:
        log.info("The table corrects %d labels: %s.", len(corrected), list_some(corrected))
    return labels


def _warn_of_typos(labels: LabelRecord) -> None:
    counts = Counter(label.name for label in labels.values())
    for name, near in class_names.likely_typos(counts).items():
        log.warning(
            "The class %r has only %d of the labels, and %r has %d. Is it a typing mistake?",
            *(name, counts[name], near, counts[near]),
        )
