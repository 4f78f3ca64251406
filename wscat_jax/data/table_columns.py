"""Finds the header of a table, and its columns of images, of labels and of splits."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from wscat_jax.data.image_io import is_image_name
from wscat_jax.utils.errors import UserError, check_choice, list_some

PATH_NAME = re.compile(r"(image|img|file|photo|picture)?(path|name|id|url|file|filename)?")
LABEL_NAME = re.compile(r"(label|class|category|choice|target)(s|es|name|id)?")
# Columns that tools add of their own accord, and those of our own tables. None holds a label.
BOOKKEEPING = re.compile(
    r"|unnamed\d+|index|id|annotationid|annotator|createdat|updatedat|leadtime|split|notes?"
    r"|comments?|guess|confidence|source"
)
FLAGS = {"0": False, "0.0": False, "false": False, "": False, "1": True, "1.0": True, "true": True}
SPLIT_NAME = re.compile(r"(data|dataset)?split(name)?|is(train|test|val)\w*")
LIKELY_SPLIT_NAME = re.compile(r"(data|image)?(sub)?set|partition|usage|phase|stage|fold")
SPLIT_CELLS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["unlabeled", "unlabelled"], "unlabeled"),
}
MAX_ALL_DIFFERENT = 10  # More values than this that never repeat are no classes.

Row = Mapping[str, str]  # A cell for each column's name.
Find = Callable[[str], Sequence[str]]  # The images that a cell may name.


class Columns(NamedTuple):
    """Columns by their names or, in a table with no header, their numbers from 1."""

    path: str = ""
    label: str = ""


def key(name: str) -> str:
    """Equal for `Image ID` and `image_id`."""
    return re.sub(r"[\W_]", "", name.casefold())


def header_score(cells: Sequence[str], given: Columns) -> int:
    """How many of the two columns a row seems to name."""
    names = [key(cell) for cell in cells if key(cell)]
    if len(names) < 2 or any(map(is_image_name, cells)):
        return 0
    patterns = zip(map(key, given), (PATH_NAME, LABEL_NAME), strict=True)
    return sum(name in names or any(map(usual.fullmatch, names)) for name, usual in patterns)


def path_column(header: Sequence[str], rows: Sequence[Row], find: Find, given: str) -> str:
    """The column that names the most images. File names win over numbers that happen to fit."""
    if given:
        return _named(given, header)

    def score(column: str) -> tuple[int, ...]:
        cells = {row.get(column, "") for row in rows}
        is_usual = bool(key(column) and PATH_NAME.fullmatch(key(column)))
        count = sum(bool(find(cell)) for cell in cells)
        return bool(count), any(map(is_image_name, cells)), key(column) == "path", is_usual, count

    scores = {column: score(column) for column in header}
    best = [column for column in scores if scores[column] == max(scores.values())]
    if len(best) != 1 or not any(scores[best[0]]):
        raise UserError(_unclear("names the images", "path", best))
    return best[0]


def label_columns(
    header: Sequence[str], rows: Sequence[Row], classes: Collection[str], given: str
) -> list[str]:
    """The one column of labels or, if the table is one-hot, a column for each class.

    `header` lacks the column of images. `classes` are those that are known from elsewhere.
    """
    if given:
        return [_named(given, header)]
    values = {column: [row[column] for row in rows if row.get(column)] for column in header}
    others = [column for column in header if not BOOKKEEPING.fullmatch(key(column))]
    named = [column for column in others if LABEL_NAME.fullmatch(key(column))]
    if exact := [column for column in named if key(column) == "label"]:
        return exact[:1]
    if _is_one_hot(others, rows):
        return others
    repeating = [
        column
        for column in others
        if len(set(values[column])) < max(len(values[column]), MAX_ALL_DIFFERENT + 1)
    ]
    known = [column for column in others if values[column] and {*values[column]} <= {*classes}]
    # With no header there are no names to go by, and numbers beside a word are seldom the label.
    words = [c for c in repeating if c.isdigit() and not all(map(_is_number, values[c]))]
    for candidates in (known, named, words, repeating if len(others) == 1 else ()):
        if len(candidates) == 1:
            return list(candidates)
    raise UserError(_unclear("holds the labels", "label", named or header))


def split_column(header: Sequence[str], rows: Sequence[Row], labels: Collection[str]) -> str:
    """Returns the column that gives each image's split, or "" if there is none.

    Its name or its cells show that. The cells need only hint at a split, as PublicTest does, so
    that a word which is not known is refused and not passed over. Words that are the table's
    `labels` do not count. `header` lacks the columns of images and of labels.
    """
    for column in header:
        if SPLIT_NAME.fullmatch(key(column)):
            return column
    for column in header:
        cells = {row.get(column, "") for row in rows}.difference(labels)
        if len(cells) <= MAX_ALL_DIFFERENT:
            words = set(map(key, cells))
        else:  # It may be free text, so only whole cells count.
            words = set(map(split_of_cell, cells))
        training = {word for word in words if "train" in word}
        held_out = {word for word in words - training if re.search("test|val|dev", word)}
        has_likely_name = LIKELY_SPLIT_NAME.fullmatch(key(column))
        if (training and held_out) or (has_likely_name and (training or held_out)):
            return column
    return ""


def split_of_cell(text: str) -> str:
    """Returns the split that a cell names, or "" if it is none that is known."""
    return SPLIT_CELLS.get(key(text).removesuffix("set"), "")


def _is_one_hot(columns: Sequence[str], rows: Sequence[Row]) -> bool:
    flags = [[FLAGS.get(row.get(column, "").lower()) for column in columns] for row in rows]
    if len(columns) < 2 or any(None in row for row in flags):
        return False
    return 2 * sum(row.count(True) == 1 for row in flags) > sum(map(any, flags))


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?[\d.,]+", text))


def _named(given: str, header: Sequence[str]) -> str:
    alike = (name for name in header if key(name) == key(given))
    name = given if given in header else next(alike, given)
    check_choice("column", name, header)
    return name


def _unclear(role: str, kind: str, candidates: Sequence[str]) -> str:
    return (
        f"It is unclear which column {role}: {list_some(list(map(repr, candidates))) or 'none'}. "
        f"Name it with --config.data.{kind}_column=NAME or, if there is no header, by its number."
    )
