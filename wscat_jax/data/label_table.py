"""The labels that the table of `data.labels` gives to image files."""

import functools
import logging
import re
from collections import ChainMap
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from wscat_jax.data import class_names, layout, table_rows
from wscat_jax.data.class_names import DOUBTFUL_CELL, DoubtfulNames
from wscat_jax.data.image_index import ImageIndex
from wscat_jax.data.label_record import HEADER
from wscat_jax.data.table_columns import Columns, split_of_cell
from wscat_jax.utils.errors import UserError, list_some

MARKS = re.compile(r'[-–—_."〃]+')  # In a cell, a dash or a ditto mark is no class.

log = logging.getLogger(__name__)


class TableLabel(NamedTuple):
    label: str  # It is empty for an image that the row leaves unlabelled.
    table: Path
    row: int
    is_final: bool  # Whether the table is a run's own list, which has the last word on a label.
    splits: tuple[str, ...] = ()  # What the image's rows have in a column of splits.


def read(
    table: Path,
    root: Path,
    names: Collection[str],
    classes: Collection[str],
    columns: Columns,
    doubtful: DoubtfulNames,
) -> dict[str, TableLabel]:
    """The label of each image that has a row in `table`, or in a table that it brings."""
    reader, tables = TableReader(root, names, classes, doubtful), _tables(table, root)
    test_first = sorted(tables, key=lambda each: layout.split_of(each[1]) != "test")
    found = {path: reader.read(path, folder, columns) for path, folder in test_first}
    return dict(ChainMap(*(found[path] for path, _ in tables)))


class TableReader:
    """Reads tables for the images below `root`, which go by their paths there.

    `classes` are those of the folders and of earlier runs.
    """

    def __init__(
        self, root: Path, names: Collection[str], classes: Collection[str], doubtful: DoubtfulNames
    ) -> None:
        self._doubtful = doubtful
        self._root, self._index, self._classes = root, ImageIndex(names, root), set(classes)
        self._spellings = {class_names.canonical(name): name for name in sorted(classes)}

    def read(self, table: Path, folder: str, columns: Columns) -> dict[str, TableLabel]:
        """The label of each image that has a row. All mistakes are named at once.

        The table's paths are first sought in the `folder`.
        """
        find = functools.cache(functools.partial(self._index.find, folder=folder))
        header, rows = table_rows.read(table, find, columns, self._classes)
        texts = self._classes | {text for row in rows for text in row.labels}
        of_test = (
            row
            for row in rows
            if split_of_cell(row.split) == "test" or any(map(_is_in_test, find(row.path)))
        )
        cells = {class_names.clean(text) for row in of_test for text in row.labels}
        self._doubtful.add_of_test(text for text in cells if DOUBTFUL_CELL.fullmatch(text.lower()))
        found: dict[str, TableLabel] = {}
        problems, doubtful = [], []
        for row in rows:
            where, images = f"row {row.number}", find(row.path)
            if len(images) != 1:
                kind = f"either of {' and '.join(images[:2])}" if images else "no image"
                problems.append(f"{where} names {row.path!r}, which is {kind} below {self._root}")
                continue
            label = self.single_label(row.labels, texts)
            if any(row.labels) and not label:
                doubtful.append(f"{' and '.join(map(repr, row.labels))} in {where}")
                self._refuse_if_unclear(row.labels, f"In {table}, {where}")
            new = TableLabel(label, table, row.number, tuple(header) == HEADER)
            first = found.get(images[0], new)
            splits = (*first.splits, row.split) if row.split else first.splits
            found[images[0]] = (first if first.label else new)._replace(splits=splits)
            if label and first.label not in ("", label):
                problems.append(
                    f"{where} labels {images[0]} {label!r}, but row {first.row} {first.label!r}"
                )
            elif label and (other := self._usual_spelling(label)) != label:
                problems.append(f"{where} spells the class {other!r} as {label!r}")
        if problems:
            raise UserError(f"In {table}, {list_some(problems, '; ')}.")
        if doubtful:
            log.warning(
                "In %s, these are no single label, so they label nothing: %s. If one is a class, "
                "give it another name.",
                table,
                list_some(doubtful),
            )
        return found

    def single_label(self, labels: list[str], texts: Collection[str]) -> str:
        """The class that a row's cells give, or "". `texts` are all that its table holds."""
        cleaned = map(class_names.clean, labels)
        choices = {choice for text in cleaned for choice in class_names.choices(text, texts)}
        label = choices.pop() if len(choices) == 1 else ""
        is_mark = MARKS.fullmatch(label) and label not in self._classes
        return "" if is_mark or not self._doubtful.is_class(label) else label

    def _refuse_if_unclear(self, labels: list[str], where: str) -> None:
        text = class_names.clean("".join(labels))
        if DOUBTFUL_CELL.fullmatch(text) and not self._doubtful.is_final:
            raise UserError(
                f"{where} has the label {text!r}, which may be a class or may mean no label. If it "
                "is a class, rename it, or give it to an image in test/. If not, empty such cells."
            )

    def _usual_spelling(self, label: str) -> str:
        if label in self._classes:
            return label
        return self._spellings.setdefault(class_names.canonical(label), label)


def _is_in_test(name: str) -> bool:
    return layout.split_of(layout.top_folder(name)) == "test"


def _tables(table: Path, root: Path) -> list[tuple[Path, str]]:
    """The tables to read, each with the folder that its paths are first sought in.

    One in train/ brings those of the same name in val/ and test/. train.csv is about train/.
    """
    top, location = root.resolve(), table.parent.resolve()
    splits = [child for child in sorted(top.iterdir()) if layout.split_of(child.name)]
    if location in splits:
        others = [split / table.name for split in splits if split != location]
        return [(table, location.name), *((t, t.parent.name) for t in others if t.is_file())]
    if location != top and location.is_relative_to(top):
        return [(table, location.relative_to(top).as_posix())]
    word = re.split("[^a-z]", table.stem)[0]
    return [(table, next((split.name for split in splits if split.name.lower() == word), ""))]
