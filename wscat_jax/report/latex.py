"""Writes tables for LaTeX. They need no package, and take booktabs' rules if it is loaded."""

import textwrap
import unicodedata
from collections.abc import Sequence

from tabulate import tabulate

from wscat_jax.report.text import printable

MAX_LINE = 32  # A cell of more characters is wrapped.
# Defines booktabs' three rules as plain lines, unless that package has defined them.
RULES = "".join(rf"\providecommand{{\{name}rule}}{{\hline}}" for name in ("top", "mid", "bottom"))
SYMBOLS = {
    **{sign: rf"\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[*"},  # After \\, LaTeX would read them as its options.
    **{sign: f"${sign}$" for sign in "<>|"},
    "\\": r"\textbackslash{}",
    "^": r"\^{}",
    "~": r"\~{}",
    '"': "''",
    "±": r"$\pm$",
    "×": r"$\times$",
    "ε": r"$\varepsilon$",
    "β": r"$\beta$",
    "λ": r"$\lambda$",
}
# The name of LaTeX's command for each accent.
ACCENTS = {
    "\N{COMBINING GRAVE ACCENT}": "`",
    "\N{COMBINING ACUTE ACCENT}": "'",
    "\N{COMBINING CIRCUMFLEX ACCENT}": "^",
    "\N{COMBINING TILDE}": "~",
    "\N{COMBINING DIAERESIS}": '"',
    "\N{COMBINING RING ABOVE}": "r",
    "\N{COMBINING CARON}": "v",
    "\N{COMBINING CEDILLA}": "c",
}


class Bold(str):
    """The text of a cell that `table` sets in bold."""


def table(headers: Sequence[str], cells: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    """Returns a `tabular` with these headers and rows of cells. The notes follow as comments."""
    rows = [list(map(_format_cell, row)) for row in (headers, *cells)]
    begin, *body, end = tabulate(rows, tablefmt="latex_raw", disable_numparse=True).splitlines()
    heading, *row_lines = [line for line in body if line != r"\hline"]
    comments = [f"% {printable(note)}" for note in notes]
    return "\n".join(
        [
            RULES,
            begin,
            r"\toprule",
            heading,
            r"\midrule",
            *row_lines,
            r"\bottomrule",
            end,
            *comments,
        ]
    )


def _format_cell(text: str) -> str:
    """Returns the LaTeX of one cell. A long text is wrapped, and a short `Bold` one is bold."""
    lines = textwrap.wrap(printable(text), MAX_LINE, break_long_words=False, break_on_hyphens=False)
    escaped_lines = ["".join(map(_escape_character, line)) for line in lines]
    escaped = r"\\".join(escaped_lines)
    if len(lines) > 1:
        return rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{escaped}\end{{tabular}}"
    return rf"\textbf{{{escaped}}}" if isinstance(text, Bold) else escaped


def _escape_character(character: str) -> str:
    """Returns the LaTeX that prints a character, or its code point if the default fonts lack it."""
    if character in SYMBOLS:
        return SYMBOLS[character]
    if character.isascii():
        return character
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in ACCENTS:
        return rf"\{ACCENTS[accents[0]]}{{{letter}}}"
    return f"(U+{ord(character):04X})"
