"""The table of `data.labels`: a path and a label in each row, as a spreadsheet saves it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from wscat_jax.utils.errors import UserError, list_some

COLUMNS = ("path", "label")
PLACEHOLDERS = ("n/a", "#n/a", "na", "nan", "null")  # What programs write for a missing value.


class LabelRow(NamedTuple):
    number: int  # As a spreadsheet counts.
    path: str
    label: str  # It is empty for an unlabelled image.


def read(table: Path, root: Path, images: Mapping[str, str]) -> dict[str, LabelRow]:
    """The row of each image that has one. All mistakes are named at once.

    Args:
        table: a CSV file.
        root: the data's folder.
        images: each image's path below `root`, and the class that its folder gives it, or "".
    """
    found: dict[str, LabelRow] = {}
    problems, folders = [], {root.name, root.resolve().name}
    spellings = {_canonical(label): label for label in images.values()}
    accepted = set(images.values()) | {""}
    for row in _rows(table):
        where, image = f"row {row.number}", _find(row.path, images, folders)
        if image is None:
            problems.append(f"{where} names {row.path!r}, which is no image below {root}")
            continue
        first = found.get(image, LabelRow(0, image, ""))
        if row.label and first.label not in ("", row.label):
            problems.append(
                f"{where} labels {image} {row.label!r}, but row {first.number} {first.label!r}"
            )
        elif row.label and images[image] not in ("", row.label):
            problems.append(
                f"{where} labels {image} {row.label!r}, but its folder {images[image]!r}"
            )
        elif row.label not in accepted:
            if row.label.lower() in PLACEHOLDERS:
                problems.append(f"{where} has the label {row.label!r}: for none, leave it empty")
            elif (other := spellings.setdefault(_canonical(row.label), row.label)) != row.label:
                problems.append(f"{where} spells the class {other!r} as {row.label!r}")
        found[image] = first if first.label else row
    if problems:
        raise UserError(f"In {table}, {list_some(problems, '; ')}.")
    return found


def _rows(table: Path) -> Iterator[LabelRow]:
    """Those below the header, which may itself stand below a title."""
    try:
        text = table.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{table} is not UTF-8 text. Save it as CSV UTF-8.") from error
    separator, number, header = _separator(text, table), 0, None
    records = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for number, record in enumerate(records, 1):
            cells = list(map(_cell, record))
            if set(COLUMNS) <= set(names := [cell.lower() for cell in cells]):
                header = names
                if any(header.count(name) > 1 for name in COLUMNS):
                    raise csv.Error("it has a column twice")
            elif header and any(cells):
                if any(cells[len(header) :]):
                    raise csv.Error(f"row {number} has more cells than the header")
                named = dict(zip(header, cells, strict=False))
                yield LabelRow(number, named.get("path", ""), named.get("label", ""))
    except csv.Error as error:
        raise UserError(f"Cannot read {table} beyond row {number}: {error}.") from error


def _separator(text: str, table: Path) -> str:
    for line in io.StringIO(text):
        for separator in ",;\t|":
            if set(COLUMNS) <= {
                cell.strip().strip('"').strip().lower() for cell in line.split(separator)
            }:
                return separator
    raise UserError(f"{table} needs a header row that has the columns path and label.")


def _cell(text: str) -> str:
    """Without spaces around it, or the apostrophe that keeps it from running as a formula."""
    return unicodedata.normalize("NFC", re.sub(r"^'(?=[=+\-@])", "", text.strip()))


def _find(path: str, images: Mapping[str, str], folders: set[str]) -> str | None:
    """A path may also begin with the way to the data's folder, as those of `predict` do."""
    parts = PurePosixPath(path.replace("\\", "/")).parts
    starts = [0, *(n for n, part in enumerate(parts, 1) if part in folders)]
    return next(filter(images.__contains__, [path, *("/".join(parts[n:]) for n in starts)]), None)


def _canonical(label: str) -> str:
    """Equal for labels that probably mean one class, such as Hat and hat, or 1 and 1.0."""
    plain = " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".\0").split())
    return re.sub(r"^(\d+)[.,]0+$", r"\1", plain)
