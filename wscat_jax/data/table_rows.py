"""Parses a table of labels into rows, as a spreadsheet or a labelling tool has saved it.

The separator, the header and the columns are all detected. The functions here are given
`find_images`, which returns the images that a cell may name, and `stated`, which holds the columns
that the user has named.
"""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from wscat_jax.data import table_columns
from wscat_jax.data.image_io import is_image_name
from wscat_jax.data.table_columns import (
    FULL_HEADER_SCORE,
    ONE_HOT_CELLS,
    Columns,
    FindImages,
    Row,
    header_score,
    simplified,
)
from wscat_jax.utils.errors import UserError

SEPARATORS = ",;\t| "
SAMPLE_SIZE = 200  # This many rows decide the separator, and which column names the images.
# A leading apostrophe keeps a spreadsheet from running a cell as a formula.
FORMULA_GUARD = re.compile(r"^'(?=[=+\-@\t\r])")


class LabelRow(NamedTuple):
    """What one row of a table says about an image.

    Attributes:
        number: the row's number, as a spreadsheet counts from 1.
        path: the cell that names the image.
        labels: the cell of the label, which may be empty. In a one-hot table, it is instead the
            names of all the columns that the row marks.
        split: the cell of the split as it is spelt, or "" if there is none.
    """

    number: int
    path: str
    labels: list[str]
    split: str


class Table(NamedTuple):
    """A parsed table of labels: the names of its columns, and its rows of data."""

    header: list[str]
    rows: list[LabelRow]


class _Record(NamedTuple):
    """One row of a file, be it data, a header or a title: its number from 1, and its cells."""

    number: int
    cells: list[str]


def read(path: Path, find_images: FindImages, stated: Columns, classes: Collection[str]) -> Table:
    """Returns the header and the rows of data of a table's file, or refuses a malformed table.

    Args:
        path: a file of UTF-8 text, such as a CSV file.
        find_images: returns the images that a cell may name.
        stated: the columns that the user has named, if any.
        classes: the classes that are known already, which help to find the column of labels.
    """
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    separator = max(
        SEPARATORS, key=lambda candidate: _separator_score(text, candidate, find_images, stated)
    )
    try:
        records = list(_parse_records(text, separator, find_images))
        return _to_table(records, find_images, stated, classes)
    except UserError as error:
        raise UserError(f"Cannot read {path}. {error}") from error


def _separator_score(
    text: str, separator: str, find_images: FindImages, stated: Columns
) -> tuple[int, int]:
    """Returns how well a separator splits the first lines of a table. A higher score is better.

    The score is the best `header_score` of any line, and then the number of lines that split into
    several cells of which one names an image.
    """
    best_header_score = 0
    num_data_rows = 0
    for line in itertools.islice(io.StringIO(text, newline=""), SAMPLE_SIZE):
        cells = [cell.strip().strip('"') for cell in line.split(separator)]
        if separator != " ":  # Split at its spaces, a title could pass for a header.
            best_header_score = max(best_header_score, header_score(cells, stated))
        if len(cells) > 1 and any(find_images(cell) for cell in cells):
            num_data_rows += 1
    return best_header_score, num_data_rows


def _parse_records(text: str, separator: str, find_images: FindImages) -> Iterator[_Record]:
    """Yields each row of CSV text that is not empty, with each cell passed through `_clean_cell`.

    It refuses text that is not valid CSV, or in which a stray quotation mark hides rows. A cell
    hides rows if its lines name images, which `find_images` looks up.
    """
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = 0
    try:
        for number, raw_cells in enumerate(reader, start=1):
            if any(_has_swallowed_rows(cell, separator, find_images) for cell in raw_cells):
                raise UserError(
                    f"A quotation mark in row {number} swallows the rows below it. Remove it."
                )
            cells = [_clean_cell(cell) for cell in raw_cells]
            if any(cells):
                yield _Record(number, cells)
    except csv.Error as error:
        raise UserError(
            f"It is not valid CSV beyond row {number}: {error}. Check the quotation marks there."
        ) from error


def _has_swallowed_rows(cell: str, separator: str, find_images: FindImages) -> bool:
    """Returns whether a quoted cell spans further lines that look like rows of the table."""
    for line in cell.splitlines()[1:]:
        parts = line.split(separator)
        if len(parts) > 1 and any(find_images(part.strip()) for part in parts):
            return True
    return False


def _clean_cell(text: str) -> str:
    """Returns a cell in NFC, without outer spaces or an apostrophe that guards a formula."""
    return unicodedata.normalize("NFC", FORMULA_GUARD.sub("", text.strip()))


def _to_table(
    records: list[_Record], find_images: FindImages, stated: Columns, classes: Collection[str]
) -> Table:
    """Finds the header and the columns of a file's records, and returns the table of labels.

    `classes` are the classes that are known already.
    """
    header = _find_header(records, find_images, stated)
    simplified_names = [simplified(name) for name in header.cells]
    for name in ("path", "label"):
        if simplified_names.count(name) > 1:
            raise UserError(f"It has a column twice: {name!r}. Remove or rename one of them.")
    row_by_number = _data_rows(records, header, find_images, stated)
    rows = list(row_by_number.values())

    path_column = table_columns.path_column(
        header.cells, rows[:SAMPLE_SIZE], find_images, stated.path
    )
    other_columns = [name for name in header.cells if name != path_column]
    label_columns = table_columns.label_columns(other_columns, rows, classes, stated.label)
    other_columns = [name for name in other_columns if name not in label_columns]
    all_labels = {label for row in rows for label in _labels_of_row(row, label_columns)}
    split_column = table_columns.split_column(other_columns, rows, all_labels)

    label_rows = [
        LabelRow(
            number=number,
            path=row.get(path_column, ""),
            labels=_labels_of_row(row, label_columns),
            split=row.get(split_column, "") if split_column else "",
        )
        for number, row in row_by_number.items()
    ]
    return Table(header.cells, label_rows)


def _data_rows(
    records: Sequence[_Record], header: _Record, find_images: FindImages, stated: Columns
) -> dict[int, Row]:
    """Returns the rows of data by their numbers, each as a map from a column's name to its cell.

    Headers, and titles above the header, are left out. Where several tables were joined into one
    file, each repeated header gives the order of the columns for the rows below it.
    """
    header_spelling = {simplified(name): name for name in header.cells}
    column_names = header.cells
    rows: dict[int, Row] = {}
    for number, cells in records:
        names_both_columns = header_score(cells, stated) == FULL_HEADER_SCORE
        if names_both_columns and not any(find_images(cell) for cell in cells):
            column_names = [header_spelling.get(simplified(cell), cell) for cell in cells]
        elif number == header.number:
            column_names = header.cells
        elif number > header.number or _is_data(cells, find_images):
            if any(cells[len(column_names) :]):
                raise UserError(f"Its row {number} has more cells than the header.")
            rows[number] = dict(zip(column_names, cells, strict=False))
    return rows


def _labels_of_row(row: Row, label_columns: Sequence[str]) -> list[str]:
    """Returns the row's cell in the one label column, or the one-hot columns that the row marks."""
    if len(label_columns) == 1:
        return [row.get(label_columns[0], "")]
    return [name for name in label_columns if ONE_HOT_CELLS[row.get(name, "").lower()]]


def _find_header(records: Sequence[_Record], find_images: FindImages, stated: Columns) -> _Record:
    """Returns the record that is the table's header, or makes one up if there is none.

    A header with usual names may stand anywhere, as after sorting. Any other header must stand just
    above the first row of data. A made-up header is row 0, and names the columns "1", "2", ...
    """
    non_data = [record for record in records if not _is_data(record.cells, find_images)]
    if non_data:
        best = max(non_data, key=lambda record: header_score(record.cells, stated))
        if header_score(best.cells, stated):
            return best

    above_data = None
    for record in records:
        if _is_data(record.cells, find_images):
            break
        above_data = record
    width = max((len(record.cells) for record in records), default=0)
    if above_data is not None:
        has_numbers = any(cell.isdigit() for cell in above_data.cells)
        if len(above_data.cells) == width and not has_numbers:
            return above_data
    return _Record(0, [str(number) for number in range(1, width + 1)])


def _is_data(cells: Sequence[str], find_images: FindImages) -> bool:
    """Returns whether a row is data, and no header or title, because a cell names an image."""
    return any(
        is_image_name(cell) or (find_images(cell) and not _is_path_column_name(cell))
        for cell in cells
    )


def _is_path_column_name(cell: str) -> bool:
    """Returns whether a cell is a usual name for the column of images, such as "image" or "id".

    Such a cell belongs to the header, even if there is an image called image.png.
    """
    return bool(table_columns.PATH_NAME.fullmatch(simplified(cell)))
