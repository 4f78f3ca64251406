"""Lays out a table as Markdown, CSV or LaTeX."""

import re
from collections.abc import Mapping, Sequence

from tabulate import tabulate

from wscat_jax.report import latex
from wscat_jax.report.text import as_csv, paragraphs


def layout(rows: Sequence[Mapping[str, str]], table_format: str, notes: Sequence[str] = ()) -> str:
    """Returns the rows as the text of a table, without the columns that are empty in every row.

    Args:
        rows: the cells of each row, by header. Every row has the same headers.
        table_format: "markdown", "csv" or "latex".
        notes: follow the table, as paragraphs in Markdown and as comments in LaTeX. CSV has none.
    """
    headers = []
    for header in rows[0]:
        if any(row[header] for row in rows):
            headers.append(header)
    cells = []
    for row in rows:
        cells.append([row[header] for header in headers])

    if table_format == "csv":
        return as_csv([headers, *cells])
    if table_format == "latex":
        return latex.table(headers, cells, notes)
    return _markdown_table(headers, cells, notes)


def _markdown_table(
    headers: Sequence[str], cells: Sequence[Sequence[str]], notes: Sequence[str]
) -> str:
    """Returns a table in GitHub's Markdown, followed by a paragraph for each note."""
    escaped_cells = [list(map(_escape_markdown, row)) for row in cells]
    table = tabulate(escaped_cells, headers, "github", disable_numparse=True)
    return "\n\n".join([table, *paragraphs(map(_escape_markdown, notes))])


def _escape_markdown(text: str) -> str:
    """Returns the text with a backslash before each sign that would start markup or end a cell."""
    return re.sub(r"([\\|<*`\[])", r"\\\1", text)
