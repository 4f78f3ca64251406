"""Recognises the header of a table of labels, and its columns of images, labels and splits."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from wscat_jax.data.image_io import is_image_name
from wscat_jax.utils.errors import UserError, check_choice, list_some

# The usual names of columns, as `simplified` spells them.
PATH_NAME = re.compile(r"(image|img|file|photo|picture)?(path|name|id|url|file|filename)?")
LABEL_NAME = re.compile(r"(label|class|category|choice|target)(s|es|name|id)?")
SPLIT_NAME = re.compile(r"(data|dataset)?split(name)?|is(train|test|val)\w*")
LIKELY_SPLIT_NAME = re.compile(r"(data|image)?(sub)?set|partition|usage|phase|stage|fold")
# Columns that tools add of their own accord, and those of our own tables. None holds a label.
BOOKKEEPING_NAME = re.compile(
    r"|unnamed\d+|index|id|annotationid|annotator|createdat|updatedat|leadtime|split|notes?"
    r"|comments?|guess|confidence|source"
)

ONE_HOT_CELLS = {
    "": False,
    "0": False,
    "0.0": False,
    "false": False,
    "1": True,
    "1.0": True,
    "true": True,
}
SPLIT_CELLS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
    "unlabeled": "unlabeled",
    "unlabelled": "unlabeled",
}
# A column with more different values than this may be free text. If none of them repeats, they are
# not classes.
MAX_FEW_VALUES = 10
FULL_HEADER_SCORE = 2  # The `header_score` of a row that names both columns.

Row = Mapping[str, str]  # A row's cells, by the names of their columns.
FindImages = Callable[[str], Sequence[str]]  # It returns the images that a cell may name.


class Columns(NamedTuple):
    """The columns that the user has stated, by name or, if there is no header, by number from 1.

    Attributes:
        path: the column that names the images. If it is "", the column is detected.
        label: the column that holds the labels. If it is "", the column is detected.
    """

    path: str = ""
    label: str = ""


def simplified(name: str) -> str:
    """Returns only a name's letters and digits, in lower case, so "Image ID" equals "image_id"."""
    return re.sub(r"[\W_]", "", name.casefold())


def header_score(cells: Sequence[str], stated: Columns) -> int:
    """Returns how much a row looks like the header: 0, 1 or 2.

    The row gets a point if it names a column of images, and a point if it names a column of labels,
    by a usual name or by the `stated` one. A row with an image's file name, or with fewer than two
    names, scores 0.
    """
    names = [simplified(cell) for cell in cells if simplified(cell)]
    if len(names) < 2 or any(is_image_name(cell) for cell in cells):
        return 0
    score = 0
    for stated_name, usual_name in ((stated.path, PATH_NAME), (stated.label, LABEL_NAME)):
        if simplified(stated_name) in names or any(usual_name.fullmatch(name) for name in names):
            score += 1
    return score


def path_column(
    header: Sequence[str], rows: Sequence[Row], find_images: FindImages, stated: str
) -> str:
    """Returns the name of the column that names the images, or refuses a table where it is unclear.

    It is the `stated` column, if the user has stated one, and otherwise the one that scores best.
    """
    if stated:
        return _stated_column(stated, header)
    scores = {column: _path_score(column, rows, find_images) for column in header}
    best_score = max(scores.values(), default=())
    best_columns = [column for column, score in scores.items() if score == best_score]
    if len(best_columns) != 1 or not any(best_score):
        raise _unclear_column_error("names the images", "path_column", best_columns)
    return best_columns[0]


def label_columns(
    header: Sequence[str], rows: Sequence[Row], classes: Collection[str], stated: str
) -> list[str]:
    """Returns the one column that holds the labels or, for a one-hot table, a column per class.

    A table where that is unclear is refused.

    Args:
        header: the names of the columns, without the column of images.
        rows: the table's rows.
        classes: the classes that are known from elsewhere.
        stated: the column that the user has stated, or "".
    """
    if stated:
        return [_stated_column(stated, header)]
    candidates = [column for column in header if not BOOKKEEPING_NAME.fullmatch(simplified(column))]
    for column in candidates:
        if simplified(column) == "label":
            return [column]
    if _is_one_hot(candidates, rows):
        return candidates

    with_known_classes = []
    with_usual_name = []
    with_repeating_words = []
    with_repeating_values = []
    for column in candidates:
        values = [row[column] for row in rows if row.get(column)]
        if values and set(values).issubset(classes):
            with_known_classes.append(column)
        if LABEL_NAME.fullmatch(simplified(column)):
            with_usual_name.append(column)
        if _may_be_classes(values):
            with_repeating_values.append(column)
            # A table with no header has numbered columns, so there are no names to go by. Numbers
            # beside a column of words are seldom the label.
            if column.isdigit() and not all(_is_number(value) for value in values):
                with_repeating_words.append(column)

    for columns in (with_known_classes, with_usual_name, with_repeating_words):
        if len(columns) == 1:
            return columns
    if len(candidates) == 1 and with_repeating_values:
        return candidates
    raise _unclear_column_error("holds the labels", "label_column", with_usual_name or header)


def split_column(header: Sequence[str], rows: Sequence[Row], labels: Collection[str]) -> str:
    """Returns the name of the column that gives each image's split, or "" if there is none.

    The column is recognised by its name, or else by its cells. These need only hint at a split, as
    PublicTest does, so that an unknown word is later refused and not passed over.

    Args:
        header: the names of the columns, without those of the images and the labels.
        rows: the table's rows.
        labels: the table's labels. A cell that repeats one of them is no hint of a split.
    """
    for column in header:
        if SPLIT_NAME.fullmatch(simplified(column)):
            return column
    for column in header:
        cells = {row.get(column, "") for row in rows}.difference(labels)
        if len(cells) <= MAX_FEW_VALUES:
            words = {simplified(cell) for cell in cells}
        else:  # The column may be free text, so only a cell that is just a split's name counts.
            words = {split_of_cell(cell) for cell in cells}
        training = {word for word in words if "train" in word}
        held_out = {word for word in words - training if re.search("test|val|dev", word)}
        has_likely_name = LIKELY_SPLIT_NAME.fullmatch(simplified(column))
        if (training and held_out) or (has_likely_name and (training or held_out)):
            return column
    return ""


def split_of_cell(text: str) -> str:
    """Returns the split that a cell names, such as "val" for "Validation set", or "" if unknown."""
    return SPLIT_CELLS.get(simplified(text).removesuffix("set"), "")


class _PathScore(NamedTuple):
    """The evidence that a column names the images. Scores compare field by field, in this order.

    So file names win over numbers that happen to fit the images' ids.
    """

    names_any_image: bool
    has_file_names: bool
    is_called_path: bool
    has_usual_name: bool
    num_matching_cells: int


def _path_score(column: str, rows: Sequence[Row], find_images: FindImages) -> _PathScore:
    """Returns the evidence, from its name and its cells, that a column names the images."""
    name = simplified(column)
    cells = {row.get(column, "") for row in rows}
    num_matching_cells = sum(1 for cell in cells if find_images(cell))
    return _PathScore(
        names_any_image=num_matching_cells > 0,
        has_file_names=any(is_image_name(cell) for cell in cells),
        is_called_path=name == "path",
        has_usual_name=bool(name and PATH_NAME.fullmatch(name)),
        num_matching_cells=num_matching_cells,
    )


def _is_one_hot(columns: Sequence[str], rows: Sequence[Row]) -> bool:
    """Returns whether these columns encode each row's class as one flag among several.

    There must be at least two columns, with nothing but flags such as 0 and 1. Of the rows that set
    any flag, most must set exactly one.
    """
    if len(columns) < 2:
        return False
    num_with_one_flag = 0
    num_with_any_flag = 0
    for row in rows:
        flags = [ONE_HOT_CELLS.get(row.get(column, "").lower()) for column in columns]
        if None in flags:
            return False
        if flags.count(True) == 1:
            num_with_one_flag += 1
        if any(flags):
            num_with_any_flag += 1
    return 2 * num_with_one_flag > num_with_any_flag


def _may_be_classes(values: Sequence[str]) -> bool:
    """Returns whether a column's values could be classes, since they repeat or are only a few."""
    num_different = len(set(values))
    return num_different < len(values) or num_different <= MAX_FEW_VALUES


def _is_number(text: str) -> bool:
    """Returns whether a cell has only digits, points and commas, after an optional minus sign."""
    return bool(re.fullmatch(r"-?[\d.,]+", text))


def _stated_column(stated: str, header: Sequence[str]) -> str:
    """Returns the header's name for the column that the user has stated, or refuses an unknown one.

    The user's spelling may differ in case, spaces and punctuation.
    """
    if stated not in header:
        for name in header:
            if simplified(name) == simplified(stated):
                return name
    check_choice("column", stated, header)
    return stated


def _unclear_column_error(role: str, config_key: str, candidates: Sequence[str]) -> UserError:
    """Returns the error that asks the user to state which column has a `role`.

    Args:
        role: what the column does, such as "holds the labels".
        config_key: the key of `data` that states this column.
        candidates: the columns that might have the role.
    """
    listed = list_some([repr(column) for column in candidates]) or "none"
    return UserError(
        f"It is unclear which column {role}: {listed}. Name it with "
        f"--config.data.{config_key}=NAME or, if there is no header, by its number."
    )
