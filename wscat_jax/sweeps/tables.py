"""Lays out the table of many runs, whose entries `table_entries` works out."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wscat_jax.report import latex
from wscat_jax.report.tables import layout
from wscat_jax.report.text import TITLES, titles
from wscat_jax.sweeps.grouping import FinishedRun, Group
from wscat_jax.sweeps.table_entries import (
    Entry,
    Figure,
    Sample,
    make_entries,
    make_entries_of_runs,
)
from wscat_jax.utils.files import public_name
from wscat_jax.utils.keys import format_value

FORMATS = ("markdown", "csv", "latex")
# In LaTeX, each of these columns moves to the caption if it is the same in every row.
CAPTION_COLUMNS = ("Data", "Model", "Labelled", "Unlabelled", "Attack epsilon")
NO_FIGURE = Figure("")


class _Row(NamedTuple):
    """A row in Markdown or LaTeX: the cells, by header, that show one sample of one entry."""

    entry: Entry
    sample: Sample
    cells: dict[str, str]


def render(groups: Sequence[Group], table_format: str) -> str:
    """Returns the table of the groups, in one of the `FORMATS`.

    In CSV, each group is one row. In the other formats, it has a row for each sample of test
    images, and its warnings are numbered and follow the table.
    """
    return _render_entries(make_entries(groups), table_format)


def render_runs(runs: Sequence[FinishedRun], table_format: str) -> str:
    """Returns a table like that of `render`, but with each run by itself and without the paper."""
    return _render_entries(make_entries_of_runs(runs), table_format)


def _render_entries(entries: Sequence[Entry], table_format: str) -> str:
    """Returns the table of the entries, in one of the `FORMATS`."""
    columns = _figure_columns(entries)
    if table_format == "csv":
        return layout(_csv_rows(entries, columns), table_format)

    all_warnings: list[str] = []
    for entry in entries:
        all_warnings += entry.warnings
    warning_numbers = {text: number for number, text in enumerate(dict.fromkeys(all_warnings), 1)}
    rows = []
    for entry in entries:
        for sample in entry.samples:
            rows.append(_Row(entry, sample, _cells(entry, sample, columns, warning_numbers)))

    notes = []
    if table_format == "latex":
        _make_best_bold(rows, columns)
        notes += _move_constants_to_caption(rows)
    notes += [f"Warning {number}: {text}" for text, number in warning_numbers.items()]
    return layout([row.cells for row in rows], table_format, notes)


def _figure_columns(entries: Sequence[Entry]) -> dict[str, str]:
    """Returns the header of each column that may hold a figure, by name, in the table's order."""
    names = list(TITLES)
    for entry in entries:
        if entry.results:
            names += entry.results[0].accuracy  # These include the attacks of the user's own.
    return titles(names) | {"epoch_seconds": "Epoch s"}


def _describe(entry: Entry) -> dict[str, str]:
    """Returns the cells, by header, that say what an entry has trained and how it was attacked."""
    settings = [f"{key}={format_value(key, value)}" for key, value in entry.settings.items()]
    cells = {
        "Run": entry.folder,
        "Seed": str(entry.results[0].seed) if entry.folder else "",
        "Data": entry.name.dataset,
        "Model": entry.name.model,
        "Method": entry.name.method,
        "Checkpoint": "",
        "Settings": " ".join(settings),
        "Source": "the paper",
        "Labelled": "",
        "Unlabelled": "",
        "Outside data": "",
        "Attack epsilon": entry.threat.describe(),
    }
    if entry.results:
        info = entry.results[0].info
        cells["Source"] = "1 run" if len(entry.results) == 1 else f"{len(entry.results)} runs"
        cells["Checkpoint"] = "last" if info.last_epoch else ""
        cells["Outside data"] = info.outside_data or ""
        if info.train_seconds is not None:  # The training data of an external model is not known.
            cells["Labelled"] = str(info.num_labeled)
            cells["Unlabelled"] = str(info.num_unlabeled if info.uses_unlabeled else 0)
    return cells


def _cells(
    entry: Entry, sample: Sample, columns: Mapping[str, str], warning_numbers: Mapping[str, int]
) -> dict[str, str]:
    """Returns the cells, by header, of the row for one sample of an entry, in Markdown or LaTeX."""
    cells = _describe(entry)
    cells["Images"] = sample.num_images
    for column, header in columns.items():
        cells[header] = str(sample.figures.get(column, NO_FIGURE))
    cells["Robust is"] = entry.robust_kind if "robust" in sample.figures else ""
    cells["Warnings"] = ", ".join(f"warning {warning_numbers[text]}" for text in entry.warnings)
    return cells


def _make_best_bold(rows: Sequence[_Row], columns: Mapping[str, str]) -> None:
    """Marks, in place, the best cell of each column as bold: the top accuracy or the least time.

    Rows compete only on the same data and number of images, under the same threat. A row without a
    rival is not marked.
    """
    for column, header in columns.items():
        rivals_by_conditions: dict[tuple[str, str, str], list[_Row]] = {}
        for row in rows:
            if column in row.sample.figures:
                threat = row.entry.threat.describe()
                conditions = (row.entry.name.dataset, threat, row.sample.num_images)
                rivals_by_conditions.setdefault(conditions, []).append(row)
        for rivals in rivals_by_conditions.values():
            means = [float(row.sample.figures[column].mean) for row in rivals]
            best = min(means) if column == "epoch_seconds" else max(means)
            for row, mean in zip(rivals, means, strict=True):
                if mean == best and len(rivals) > 1:
                    row.cells[header] = latex.Bold(row.cells[header])


def _move_constants_to_caption(rows: Sequence[_Row]) -> list[str]:
    """Empties, in place, the `CAPTION_COLUMNS` that have one value, and returns a note for each.

    A printed page is narrow, so a fact that holds for all the rows is left to their caption. The
    paper's rows may lack the value. A table of a single row stays whole.
    """
    if len(rows) <= 1:
        return []
    notes = []
    for header in CAPTION_COLUMNS:
        values = {row.cells[header] for row in rows} - {""}
        every_run_has_one = all(row.cells[header] for row in rows if row.entry.results)
        if len(values) == 1 and every_run_has_one:
            notes.append(f"{header}: {values.pop()}")
            for row in rows:
                row.cells[header] = ""
    return notes


def _csv_rows(entries: Sequence[Entry], columns: Mapping[str, str]) -> list[dict[str, str]]:
    """Returns the cells of one row for each entry, by header, with one number in each cell.

    Each config key that varies has a column of its own, and so has the norm unless all are L∞.
    """
    keys: list[str] = []
    for entry in entries:
        keys += [key for key in entry.settings if key not in keys]
    shows_norm = any(entry.threat.norm != "linf" for entry in entries)

    rows = []
    for entry in entries:
        cells = _describe(entry)
        for key in keys:
            cells[key] = public_name(str(entry.settings.get(key, "")))
        cells["Attack epsilon"] = str(entry.threat.epsilon)
        if shows_norm:
            cells["Attack norm"] = entry.threat.norm
        cells["Runs"] = str(len(entry.results)) if entry.results else ""
        cells |= _csv_figures(entry, columns)
        cells["Robust is"] = entry.robust_kind if cells["Robust"] else ""
        cells["Warnings"] = " ".join(entry.warnings)
        rows.append(cells)
    return rows


def _csv_figures(entry: Entry, columns: Mapping[str, str]) -> dict[str, str]:
    """Returns the CSV cells, by header, of an entry's sample sizes, means and standard deviations.

    The slow attacks take the smallest sample. A column has its figure on the largest sample, or
    else on the smallest. If it has both, the second is under "... on slow images".
    """
    largest = entry.samples[0]
    smallest = entry.samples[-1] if len(entry.samples) > 1 else Sample("", {})
    cells = {"Images": largest.num_images, "Slow images": smallest.num_images}
    for column, header in columns.items():
        sample = largest if column in largest.figures else smallest
        figure = sample.figures.get(column, NO_FIGURE)
        cells[header] = figure.mean
        cells[f"{header} sd"] = figure.std
    for column, header in columns.items():
        figure = smallest.figures.get(column, NO_FIGURE) if column in largest.figures else NO_FIGURE
        cells[f"{header} on slow images"] = figure.mean
        cells[f"{header} on slow images sd"] = figure.std
    return cells
