"""The names of the columns, and users' text made safe for a terminal, a chart or a spreadsheet."""

import csv
import io
import re
import textwrap
from collections.abc import Collection, Iterable, Sequence

from wscat_jax.attacks.registry import ATTACKS, bounded

TITLES = {
    "robust": "Robust",
    "natural": "Natural",
    **{name: ATTACKS[name].title for name in bounded(ATTACKS)},
    "mean": "Mean",
    "nrf": ATTACKS["nrf"].title,
}


def titles(columns: Collection[str]) -> dict[str, str]:
    """The columns in the order of `TITLES`. One that is not there goes by its name, at the end."""
    return {name: TITLES.get(name, name) for name in (*TITLES, *columns) if name in columns}


def join_names(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def printable(text: str) -> str:
    """Escapes the control characters, which break a chart and can command a terminal."""
    unfit = r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]"
    return re.sub(unfit, lambda found: ascii(found[0])[1:-1], text)


def paragraphs(texts: Iterable[str]) -> list[str]:
    """Wraps each text for the terminal."""
    wrap = textwrap.TextWrapper(100, break_on_hyphens=False, break_long_words=False)
    return [wrap.fill(printable(text)) for text in texts]


def as_csv(rows: Iterable[Sequence[str]]) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    formula, lines = r"^(?![+\-]\d+(\.\d+)?(e-?\d+)?$)(?=[=+\-@\t\r])", []
    for row in rows:
        line = io.StringIO()  # The writer quotes only the line breaks that it would write itself.
        csv.writer(line, lineterminator="\r\n").writerow(re.sub(formula, "'", cell) for cell in row)
        lines.append(line.getvalue().removesuffix("\r\n"))
    return "\n".join(lines)
