"""Finds the label that the table of `data.labels` gives to each image file.

`table_rows` parses the table. This module matches its rows to images, and its cells to classes.
"""

import functools
import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from wscat_jax.data import class_names, layout, table_rows
from wscat_jax.data.class_names import DOUBTFUL_CELL, DoubtfulNames
from wscat_jax.data.image_index import ImageIndex
from wscat_jax.data.label_record import HEADER
from wscat_jax.data.table_columns import Columns, FindImages, split_of_cell
from wscat_jax.data.table_rows import LabelRow
from wscat_jax.utils.errors import UserError, list_some

PLACEHOLDER = re.compile(r'[-–—_."〃]+')  # In a cell, a dash or a ditto mark is no class.

log = logging.getLogger(__name__)


class TableLabel(NamedTuple):
    """The label that a table gives to one image.

    Attributes:
        label: the name of the class, or "" if the table leaves the image unlabelled.
        table: the table's file.
        row: the number of the row, as a spreadsheet counts.
        is_final: whether the table is a run's own list of labels, which overrides class folders.
        splits: the cells of the table's column of splits, from all the rows that name the image.
    """

    label: str
    table: Path
    row: int
    is_final: bool
    splits: tuple[str, ...] = ()


def read(
    table: Path,
    root: Path,
    names: Collection[str],
    classes: Collection[str],
    columns: Columns,
    doubtful: DoubtfulNames,
) -> dict[str, TableLabel]:
    """Returns the label of each image that has a row in the table, by the image's name.

    If the table lies in a split's folder, such as train/, the tables of the same file name in the
    other splits' folders are read too. Where they disagree, `table` wins.

    Args:
        table: the table's file.
        root: the data's folder.
        names: the paths of all the images below `root`.
        classes: the classes that are known from folders and from earlier runs.
        columns: the columns that the user has named, if any.
        doubtful: decides whether a label such as `none` is a class.
    """
    reader = TableReader(root, names, classes, doubtful)
    folder_of_table = _tables_to_read(table, root)
    # The test's table is read first, since its labels decide which doubtful names are classes.
    test_first = sorted(
        folder_of_table, key=lambda path: layout.split_of(folder_of_table[path]) != "test"
    )
    labels_of_table = {
        path: reader.read(path, folder_of_table[path], columns) for path in test_first
    }
    labels: dict[str, TableLabel] = {}
    for path in reversed(folder_of_table):
        labels.update(labels_of_table[path])
    return labels


class TableReader:
    """Reads tables of labels for the images of one data folder.

    It remembers how each class is spelt, so that all its tables must spell the class alike.
    """

    def __init__(
        self, root: Path, names: Collection[str], classes: Collection[str], doubtful: DoubtfulNames
    ) -> None:
        """Prepares to read tables for the images below `root`.

        Args:
            root: the data's folder.
            names: the paths of all the images below `root`.
            classes: the classes that are known from folders and from earlier runs.
            doubtful: decides whether a label such as `none` is a class.
        """
        self._root = root
        self._index = ImageIndex(names, root)
        self._classes = set(classes)
        self._doubtful = doubtful
        self._spellings = {class_names.canonical(name): name for name in sorted(classes)}

    def read(self, table: Path, folder: str, columns: Columns) -> dict[str, TableLabel]:
        """Returns the label of each image that has a row in one table, by the image's name.

        One error names all the rows that fit no single image, contradict another row, or spell a
        class differently.

        Args:
            table: the table's file.
            folder: the folder below the root in which the table's paths are sought first, or "".
            columns: the columns that the user has named, if any.
        """
        find_images = functools.cache(functools.partial(self._index.find, folder=folder))
        header, rows = table_rows.read(table, find_images, columns, self._classes)
        is_final = tuple(header) == HEADER
        known_labels = self._classes | {cell for row in rows for cell in row.labels}
        self._accept_doubtful_test_labels(rows, find_images)

        labels: dict[str, TableLabel] = {}
        problems = []
        ignored_cells = []
        for row in rows:
            images = find_images(row.path)
            if len(images) != 1:
                problems.append(self._describe_bad_path(row, images))
                continue
            (image,) = images
            label = self.single_label(row.labels, known_labels)
            if any(row.labels) and not label:
                self._refuse_if_doubtful(row, table)
                ignored_cells.append(f"{' and '.join(map(repr, row.labels))} in row {row.number}")
            new = TableLabel(label, table, row.number, is_final)
            earlier = labels.get(image, new)
            labels[image] = _merged(earlier, new, row.split)
            problem = self._describe_conflict(image, earlier, new)
            if problem:
                problems.append(problem)

        if problems:
            raise UserError(f"In {table}, {list_some(problems, '; ')}.")
        if ignored_cells:
            log.warning(
                "In %s, these cells do not give exactly one class, so they are ignored: %s. If one "
                "of them is a class, give it another name.",
                table,
                list_some(ignored_cells),
            )
        return labels

    def single_label(self, labels: list[str], known_labels: Collection[str]) -> str:
        """Returns the one class that a row's label cells give, or "" if they give none or several.

        Args:
            labels: the texts of the row's labels.
            known_labels: every known class and every label text of the table. A cell that joins
                some of these, as "cat; dog" does, gives several classes.
        """
        candidates = set()
        for text in labels:
            candidates.update(class_names.labels_in_cell(class_names.clean(text), known_labels))
        if len(candidates) != 1:
            return ""
        (label,) = candidates
        is_placeholder = PLACEHOLDER.fullmatch(label) and label not in self._classes
        if is_placeholder or not self._doubtful.is_class(label):
            return ""
        return label

    def _accept_doubtful_test_labels(
        self, rows: Sequence[LabelRow], find_images: FindImages
    ) -> None:
        """Accepts a doubtful label, such as `none`, as a class if a test image's row has it."""
        test_labels: set[str] = set()
        for row in rows:
            is_in_test_folder = any(_is_in_test_folder(name) for name in find_images(row.path))
            if is_in_test_folder or split_of_cell(row.split) == "test":
                test_labels.update(class_names.clean(text) for text in row.labels)
        self._doubtful.add_test_labels(
            text for text in test_labels if DOUBTFUL_CELL.fullmatch(text.lower())
        )

    def _refuse_if_doubtful(self, row: LabelRow, table: Path) -> None:
        """Refuses a row whose label, such as `none`, could be a class or could mean no label.

        It lets the row pass if the known classes are final.
        """
        text = class_names.clean("".join(row.labels))
        if DOUBTFUL_CELL.fullmatch(text) and not self._doubtful.is_final:
            raise UserError(
                f"In {table}, row {row.number} has the label {text!r}, which may be a class or may "
                "mean no label. If it is a class, rename it, or give it to an image in test/. If "
                "not, empty such cells."
            )

    def _describe_bad_path(self, row: LabelRow, images: Sequence[str]) -> str:
        """Returns the complaint about a row whose path fits no image, or several `images`."""
        target = f"either of {' and '.join(images[:2])}" if images else "no image"
        return f"row {row.number} names {row.path!r}, which is {target} below {self._root}"

    def _describe_conflict(self, image: str, earlier: TableLabel, new: TableLabel) -> str | None:
        """Returns a complaint if a `new` label contradicts an `earlier` one or misspells a class.

        Both labels are of the same `image`. None means that there is nothing to complain of.
        """
        if not new.label:
            return None
        if earlier.label and earlier.label != new.label:
            return (
                f"row {new.row} labels {image} {new.label!r}, but row {earlier.row} labels it "
                f"{earlier.label!r}"
            )
        usual = self._usual_spelling(new.label)
        if usual != new.label:
            return f"row {new.row} spells the class {usual!r} as {new.label!r}"
        return None

    def _usual_spelling(self, label: str) -> str:
        """Returns the first spelling that was met for the label's class. It remembers a new one."""
        if label in self._classes:
            return label
        return self._spellings.setdefault(class_names.canonical(label), label)


def _merged(earlier: TableLabel, new: TableLabel, split_cell: str) -> TableLabel:
    """Returns one label for an image that two rows name, with the cells of splits of both rows.

    The earlier row's label is kept, unless it is empty. `split_cell` belongs to the new row.
    """
    kept = earlier if earlier.label else new
    splits = (*earlier.splits, split_cell) if split_cell else earlier.splits
    return kept._replace(splits=splits)


def _is_in_test_folder(name: str) -> bool:
    """Returns whether an image's path below the data's folder begins with test/."""
    return layout.split_of(layout.top_folder(name)) == "test"


def _tables_to_read(table: Path, root: Path) -> dict[Path, str]:
    """Returns `table` and its siblings in other splits, each with the folder that it is about.

    That folder lies below `root`, or is "". A table's paths are sought in it first.

    - A table in train/ brings along the tables of the same name in val/ and test/, and vice versa.
    - A table in any other folder below `root` is about that folder.
    - Elsewhere, a name such as train.csv or trainLabels.csv says that the table is about train/.
    """
    root = root.resolve()
    table_folder = table.parent.resolve()
    split_folders = [child for child in sorted(root.iterdir()) if layout.split_of(child.name)]
    if table_folder in split_folders:
        tables = {table: table_folder.name}
        for folder in split_folders:
            sibling = folder / table.name
            if folder != table_folder and sibling.is_file():
                tables[sibling] = folder.name
        return tables
    if table_folder != root and table_folder.is_relative_to(root):
        return {table: table_folder.relative_to(root).as_posix()}
    first_word = re.split("[^a-z]", table.stem)[0]
    for folder in split_folders:
        if folder.name.lower() == first_word:
            return {table: folder.name}
    return {table: ""}
