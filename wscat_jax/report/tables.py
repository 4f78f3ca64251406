"""The table of many runs: mean ± deviation over seeds, with the paper's figures beneath."""

import csv
import io
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

from wscat_jax.report import paper
from wscat_jax.report.summary import TITLES, titles

FORMATS = ("markdown", "csv", "latex")
_TIME = {"epoch_seconds": "Epoch s"}


class Run(NamedTuple):
    results: Mapping[str, Any]
    settings: Mapping[str, Any]  # Runs that agree in these, and in their results' facts, are seeds.


def render(runs: Sequence[Run], form: str) -> str:
    rows = list(_rows(runs))
    columns = titles([*TITLES, *(name for run in runs for name in run.results["accuracy"])]) | _TIME
    order = ["Data", "Model", "Method", "Settings", "Source", "Images", *columns.values()]
    headers = [header for header in order if any(row.get(header) for row in rows)]
    cells = [[row.get(header, "") for header in headers] for row in rows]
    if form == "csv":
        return as_csv([headers, *cells])
    if form == "latex":
        return tabulate(cells, headers, "latex_booktabs", disable_numparse=True).replace(
            "±", r"$\pm$"
        )
    safe = [[re.sub(r"([\\|<*`\[])", r"\\\1", cell) for cell in row] for row in cells]
    return tabulate(safe, headers, "github", disable_numparse=True)


def as_csv(rows: Iterable[Sequence[str]]) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    text = io.StringIO()
    safe = ([re.sub(r"^(?![+\-]\d+$)(?=[=+\-@\t\r])", "'", cell) for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(safe)
    return text.getvalue().rstrip()


def _rows(runs: Sequence[Run]) -> Iterator[dict[str, str]]:
    groups: dict[tuple[paper.Row, str, str], list[Mapping[str, Any]]] = {}
    for run in runs:
        results = run.results
        supervised = not results["num_unlabeled"]
        row = paper.Row(results["dataset"], results["model"], results["method"], supervised)
        peers = [other for other in runs if other.results["dataset"] == row.dataset]
        settings = " ".join(
            f"{key}={value}"
            for key, value in run.settings.items()
            if any(peer.settings.get(key) != value for peer in peers)
        )
        groups.setdefault((row, settings, _image_counts(results)), []).append(results)
    for (row, settings, counts), seeds in groups.items():
        names = {"Data": row.dataset, "Model": row.model, "Method": row.method}
        source = f"{len(seeds)} run{'s' * (len(seeds) > 1)}"
        yield {**names, "Settings": settings, "Source": source, "Images": counts, **_figures(seeds)}
        if _is_comparable(row, seeds[0]) and (printed := paper.figures(row)):
            figures = {(TITLES | _TIME)[name]: value for name, value in printed.items()}
            yield {**names, "Source": "the paper", **figures}


def _image_counts(results: Mapping[str, Any]) -> str:
    counts = results["num_images"]
    fewer = {name: count for name, count in counts.items() if count != counts["natural"]}
    return f"{counts['natural']}" + (f" (slow attacks: {min(fewer.values())})" if fewer else "")


def _figures(seeds: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    cells = {}
    for name, title in (titles(seeds[0]["accuracy"]) | _TIME).items():
        values = [results["accuracy"].get(name, results.get(name)) for results in seeds]
        if None not in values:
            spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
            cells[title] = f"{statistics.mean(values):.2f}{spread}"
    return cells


def _is_comparable(row: paper.Row, results: Mapping[str, Any]) -> bool:
    same_labels = row.supervised or results["num_labeled"] == paper.NUM_LABELED.get(row.dataset)
    return same_labels and math.isclose(results["epsilon"], paper.EPSILON, rel_tol=0.01)
