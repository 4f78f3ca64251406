"""Reads the rows of a table of labels, as a spreadsheet or a labelling tool has saved it."""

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
from wscat_jax.data.table_columns import FLAGS, Columns, Find, header_score, key
from wscat_jax.utils.errors import UserError

SEPARATORS = ",;\t| "
SAMPLE_SIZE = 200  # So many rows decide the separator, and which column names the images.

Record = tuple[int, list[str]]  # A row's number, as a spreadsheet counts, and its cells.


class LabelRow(NamedTuple):
    number: int
    path: str
    labels: list[str]  # One label, unless the row has none or several.
    split: str  # As its cell spells it, or "".


class Table(NamedTuple):
    header: list[str]
    rows: list[LabelRow]


def read(path: Path, find: Find, given: Columns, classes: Collection[str]) -> Table:
    """Every row but the header and the titles. `classes` are those that are known already."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    separator = max(SEPARATORS, key=lambda separator: _fit(text, separator, find, given))
    try:
        return _table(list(_records(text, separator, find)), find, given, classes)
    except UserError as error:
        raise UserError(f"Cannot read {path}. {error}") from error


def _fit(text: str, separator: str, find: Find, given: Columns) -> tuple[int, int]:
    """How well a separator brings out a header, and cells that name images."""
    lines = itertools.islice(io.StringIO(text, newline=""), SAMPLE_SIZE)
    rows = [[cell.strip().strip('"') for cell in line.split(separator)] for line in lines]
    is_table = [len(row) > 1 and any(map(find, row)) for row in rows]
    # A title that has spaces is no header.
    scores = [header_score(row, given) for row in rows] if separator != " " else []
    return max(scores, default=0), sum(is_table)


def _records(text: str, separator: str, find: Find) -> Iterator[Record]:
    lines, number = io.StringIO(text, newline=""), 0
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for number, record in enumerate(reader, 1):
            inner = (line.split(separator) for cell in record for line in cell.splitlines()[1:])
            if any(len(cells) > 1 and any(find(c.strip()) for c in cells) for cells in inner):
                raise UserError(
                    f"A quotation mark in row {number} swallows the rows below it. Remove it."
                )
            if any(cells := list(map(_cell, record))):
                yield number, cells
    except csv.Error as error:
        raise UserError(f"It makes no sense beyond row {number}: {error}.") from error


def _cell(text: str) -> str:
    """Without spaces around it, or the apostrophe that keeps it from running as a formula."""
    return unicodedata.normalize("NFC", re.sub(r"^'(?=[=+\-@\t\r])", "", text.strip()))


def _table(records: list[Record], find: Find, given: Columns, classes: Collection[str]) -> Table:
    header_number, header = _header(records, find, given)
    if any(list(map(key, header)).count(name) > 1 for name in ("path", "label")):
        raise UserError("It has a column twice.")
    rows, names, spelling = {}, header, {key(name): name for name in header}
    for number, cells in records:
        is_repeat = header_score(cells, given) == 2 and not any(map(find, cells))
        if number == header_number or is_repeat:  # Tables that were joined each keep their own.
            names = [spelling.get(key(cell), cell) for cell in cells] if is_repeat else header
        elif number > header_number or _is_data(cells, find):
            if any(cells[len(names) :]):
                raise UserError(f"Its row {number} has more cells than the header.")
            rows[number] = dict(zip(names, cells, strict=False))
    sample = list(rows.values())
    path = table_columns.path_column(header, sample[:SAMPLE_SIZE], find, given.path)
    others = [name for name in header if name != path]
    columns = table_columns.label_columns(others, sample, classes, given.label)

    def labels(row: dict[str, str]) -> list[str]:
        if len(columns) == 1:
            return [row.get(columns[0], "")]
        return [name for name in columns if FLAGS[row.get(name, "").lower()]]

    texts = {text for row in sample for text in labels(row)}
    split = table_columns.split_column([n for n in others if n not in columns], sample, texts)
    label_rows = [
        LabelRow(number, row.get(path, ""), labels(row), row.get(split, "") if split else "")
        for number, row in rows.items()
    ]
    return Table(header, label_rows)


def _header(records: Sequence[Record], find: Find, given: Columns) -> Record:
    """It may stand anywhere, as after sorting. A table with none gets numbers, in row 0."""
    titles = [record for record in records if not _is_data(record[1], find)]
    best = max(titles, key=lambda record: header_score(record[1], given), default=(0, []))
    if header_score(best[1], given):
        return best
    above = list(itertools.takewhile(lambda record: not _is_data(record[1], find), records))
    width = max((len(cells) for _, cells in records), default=0)
    if above and len(above[-1][1]) == width and not any(map(str.isdigit, above[-1][1])):
        return above[-1]
    return 0, [str(number + 1) for number in range(width)]


def _is_data(cells: Sequence[str], find: Find) -> bool:
    return any(is_image_name(cell) or (find(cell) and not _is_column_name(cell)) for cell in cells)


def _is_column_name(cell: str) -> bool:
    """An image may be called image.png, and the header is then still the header."""
    return bool(table_columns.PATH_NAME.fullmatch(key(cell)))
