"""Lays out a table as Markdown, CSV or LaTeX."""

import re
from collections.abc import Mapping, Sequence

from tabulate import tabulate

from wscat_jax.report import latex
from wscat_jax.report.text import as_csv, paragraphs


def layout(rows: Sequence[Mapping[str, str]], form: str, notes: Sequence[str] = ()) -> str:
    """Rows with the same keys, less the empty columns. `notes` follow where a format has room."""
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    cells = [[row[header] for header in headers] for row in rows]
    if form == "csv":
        return as_csv([headers, *cells])
    if form == "latex":
        return latex.table(headers, cells, notes)

    def escaped(text: str) -> str:
        return re.sub(r"([\\|<*`\[])", r"\\\1", text)

    table = tabulate(
        [list(map(escaped, row)) for row in cells], headers, "github", disable_numparse=True
    )
    return "\n\n".join([table, *paragraphs(map(escaped, notes))])
