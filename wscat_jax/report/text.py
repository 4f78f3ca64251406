"""Names the columns of results, and makes users' text safe for terminals, charts and sheets."""

import csv
import io
import re
import textwrap
from collections.abc import Collection, Iterable, Sequence

from wscat_jax.attacks.registry import ATTACKS, bounded_names

# The title of each built-in column of accuracies, in the order in which tables show them.
TITLES = {
    "robust": "Robust",
    "natural": "Natural",
    **{name: ATTACKS[name].title for name in bounded_names(ATTACKS)},
    "mean": "Mean",
    "nrf": ATTACKS["nrf"].title,
}
LINE_WIDTH = 100

# Control characters, lone surrogates, and the two code points that XML forbids.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NUMBER = re.compile(r"[+\-]\d+(\.\d+)?(e-?\d+)?$")


def titles(columns: Collection[str]) -> dict[str, str]:
    """Returns the title of each of the `columns`, by name, in the order of `TITLES`.

    A column that `TITLES` lacks, such as a user's attack, comes last and is titled by its name.
    """
    return {name: TITLES.get(name, name) for name in (*TITLES, *columns) if name in columns}


def join_names(names: Sequence[str]) -> str:
    """Returns one or more names as a list in prose, such as "FGSM, PGD and CW"."""
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def printable(text: str) -> str:
    """Returns the text with each control character written as its escape sequence.

    Such characters break a chart, and can give commands to a terminal.
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match.group()).strip("'"), text)


def paragraphs(texts: Iterable[str]) -> list[str]:
    """Returns each text as a printable paragraph that is wrapped for the terminal."""
    wrapper = textwrap.TextWrapper(LINE_WIDTH, break_on_hyphens=False, break_long_words=False)
    return [wrapper.fill(printable(text)) for text in texts]


def as_csv(rows: Iterable[Sequence[str]]) -> str:
    """Returns the rows as CSV, without a final line break, and with no cell that is a formula."""
    lines = []
    for row in rows:
        line = io.StringIO()
        # The writer quotes a line break only if its own terminator has that character.
        writer = csv.writer(line, lineterminator="\r\n")
        writer.writerow([_without_formula(cell) for cell in row])
        lines.append(line.getvalue().removesuffix("\r\n"))
    return "\n".join(lines)


def _without_formula(cell: str) -> str:
    """Returns the cell, with an apostrophe in front if a spreadsheet would run it as a formula."""
    if cell.startswith(_FORMULA_STARTS) and not _SIGNED_NUMBER.match(cell):
        return f"'{cell}"
    return cell
