"""Tables for LaTeX, which compile without any package, and take booktabs' rules if it is loaded."""

import textwrap
import unicodedata
from collections.abc import Sequence

from tabulate import tabulate

from wscat_jax.report.text import printable

MAX_LINE = 32  # A cell of more characters is wrapped.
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
ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


class Bold(str):
    """A cell that stands out."""


def table(headers: Sequence[str], cells: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    """The `notes` follow as comments."""
    rows = [list(map(_cell, row)) for row in (headers, *cells)]
    first, *body = tabulate(rows, tablefmt="latex_raw", disable_numparse=True).splitlines()
    heading, *lines = (line for line in body[:-1] if line != r"\hline")
    parts = RULES, first, r"\toprule", heading, r"\midrule", *lines, r"\bottomrule", body[-1]
    return "\n".join([*parts, *(f"% {printable(note)}" for note in notes)])


def _cell(text: str) -> str:
    lines = textwrap.wrap(printable(text), MAX_LINE, break_long_words=False, break_on_hyphens=False)
    escaped = r"\\".join("".join(map(_escape, line)) for line in lines)
    if len(lines) > 1:
        return rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{escaped}\end{{tabular}}"
    return rf"\textbf{{{escaped}}}" if isinstance(text, Bold) else escaped


def _escape(sign: str) -> str:
    """A sign that LaTeX's default fonts lack is given by its number."""
    if sign in SYMBOLS or sign.isascii():
        return SYMBOLS.get(sign, sign)
    letter, *accents = list(unicodedata.normalize("NFD", sign))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in ACCENTS:
        return rf"\{ACCENTS[accents[0]]}{{{letter}}}"
    return f"(U+{ord(sign):04X})"
