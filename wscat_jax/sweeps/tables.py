"""The table of many runs: mean and standard deviation over seeds, above the paper's figures."""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from wscat_jax.attacks.threat import Threat
from wscat_jax.report import latex
from wscat_jax.report.tables import layout
from wscat_jax.report.text import TITLES, titles
from wscat_jax.results import Results
from wscat_jax.sweeps import paper
from wscat_jax.sweeps.groups import Group, varying_keys
from wscat_jax.utils.files import public_name
from wscat_jax.utils.keys import format_value

FORMATS = ("markdown", "csv", "latex")
EPOCH_SECONDS, PAPER = "Epoch s", "the paper"
CAPTION_COLUMNS = "Data", "Model", "Labelled", "Unlabelled", "Attack epsilon"

Figures = Mapping[str, tuple[str, ...]]  # By column: the mean and, of several seeds, the std.


class _Entry(NamedTuple):
    """The seeds of one config, or the paper's figures for it."""

    name: paper.PaperRow
    samples: Sequence[tuple[str, Figures]]  # With their numbers of images, the most first.
    results: Sequence[Results] = ()  # The paper has none.
    settings: Mapping[str, Any] = {}  # The keys in which the table's runs differ.
    warnings: Sequence[str] = ()


def render(groups: Sequence[Group], form: str) -> str:
    entries = list(_entries(groups))
    attacks = [name for group in groups for name in group.results[0].accuracy]
    columns = titles([*TITLES, *attacks]) | {"epoch_seconds": EPOCH_SECONDS}
    if form == "csv":
        return layout([_csv_row(entry, columns, entries) for entry in entries], form)
    warnings = list(dict.fromkeys(warning for entry in entries for warning in entry.warnings))
    rows = [
        {
            **_description(entry),
            "Images": images,
            **{title: " ± ".join(figures.get(name, ())) for name, title in columns.items()},
            "Robust is": _robust_kind(entry) * ("robust" in figures),
            "Warnings": ", ".join(f"warning {1 + warnings.index(text)}" for text in entry.warnings),
        }
        for entry in entries
        for images, figures in entry.samples
    ]
    notes = [f"Warning {n}: {text}" for n, text in enumerate(warnings, 1)]
    if form == "latex":
        _mark_best(rows, columns.values())
        notes = [*_take_constants(rows), *notes]
    return layout(rows, form, notes)


def _mark_best(rows: Sequence[dict[str, str]], columns: Iterable[str]) -> None:
    """Rows compete only on the same data and number of images, under the same threat."""
    rivals: dict[tuple[str, ...], list[dict[str, str]]] = {}
    for column, row in itertools.product(columns, rows):
        if row[column]:
            key = column, row["Data"], row["Attack epsilon"], row["Images"]
            rivals.setdefault(key, []).append(row)
    for (column, *_), group in rivals.items():
        means = [float(row[column].split()[0]) for row in group]
        best = min(means) if column == EPOCH_SECONDS else max(means)
        for row, mean in zip(group, means, strict=True):
            if mean == best and len(group) > 1:
                row[column] = latex.Bold(row[column])


def _take_constants(rows: Sequence[dict[str, str]]) -> list[str]:
    """A page is narrow, so what describes several rows alike is left to their caption."""
    notes = []
    for column in CAPTION_COLUMNS if len(rows) > 1 else ():
        first, *others = {row[column] for row in rows} - {""} or {""}
        if first and not others and all(row[column] for row in rows if row["Source"] != PAPER):
            notes.append(f"{column}: {first}")
            for row in rows:
                row[column] = ""
    return notes


def _description(entry: _Entry) -> dict[str, str]:
    count, run = len(entry.results), entry.results[0].info if entry.results else None
    is_trained = run and run.train_seconds is not None
    return {
        "Data": entry.name.dataset,
        "Model": entry.name.model,
        "Method": entry.name.method,
        "Settings": " ".join(f"{k}={format_value(k, v)}" for k, v in entry.settings.items()),
        "Source": f"{count} run{'s' * (count > 1)}" if count else PAPER,
        "Labelled": str(run.num_labeled) if run and is_trained else "",
        "Unlabelled": str(run.num_unlabeled * run.uses_unlabeled) if run and is_trained else "",
        "Outside data": (run and run.outside_data) or "",
        "Attack epsilon": _threat(entry).describe(),
    }


def _robust_kind(entry: _Entry) -> str:
    """That of the seed which says the least."""
    kinds = {results.robust_kind for results in entry.results}
    return next((kind for kind in ("upper bound", "estimate", "measured") if kind in kinds), "")


def _threat(entry: _Entry) -> Threat:
    return entry.results[0].identity.threat if entry.results else Threat(paper.EPSILON)


def _csv_row(
    entry: _Entry, columns: Mapping[str, str], entries: Sequence[_Entry]
) -> dict[str, str]:
    """One row, with one number in each cell. A column has the figure of its largest sample."""
    (images, main), *smaller = entry.samples
    slow_images, slow = smaller[-1] if smaller else ("", {})
    keys = dict.fromkeys(key for other in entries for key in other.settings)
    row = _description(entry) | {key: public_name(str(entry.settings.get(key, ""))) for key in keys}
    row["Attack epsilon"] = str(_threat(entry).epsilon)
    if any(_threat(other).norm != "linf" for other in entries):
        row["Attack norm"] = _threat(entry).norm
    row |= {"Runs": str(len(entry.results) or ""), "Images": images, "Slow images": slow_images}
    shared = {name: figure for name, figure in slow.items() if name in main}
    for suffix, figures in (("", {**slow, **main}), (" on slow images", shared)):
        for name, title in columns.items():
            mean, std, *_ = *figures.get(name, ()), "", ""
            row |= {title + suffix: mean, f"{title}{suffix} sd": std}
    return row | {
        "Robust is": _robust_kind(entry) * bool(row["Robust"]),
        "Warnings": " ".join(entry.warnings),
    }


def _entries(groups: Sequence[Group]) -> Iterator[_Entry]:
    for group in groups:
        first, run = group.results[0], group.results[0].info
        name = paper.PaperRow(
            run.dataset, public_name(run.model), run.method, supervised=not run.num_unlabeled
        )
        peers = [other.keys for other in groups if other.results[0].info.dataset == run.dataset]
        shown = [key for key in varying_keys(peers) if key in group.keys]
        settings = {key: group.keys[key] for key in shown if key not in ("method", "model")}
        yield _Entry(name, _samples(group.results), group.results, settings, group.warnings)
        same_labels = name.supervised or run.num_labeled == paper.NUM_LABELED.get(run.dataset)
        same_epsilon = math.isclose(first.epsilon, paper.EPSILON, rel_tol=0.01)
        same_threat = same_epsilon and first.identity.threat.norm == "linf"
        if same_labels and same_threat and (printed := paper.figures(name)):
            yield _Entry(name, [("", {k: tuple(v.split(" ± ")) for k, v in printed.items()})])


def _samples(seeds: Sequence[Results]) -> list[tuple[str, Figures]]:
    if any(results.is_false for results in seeds):  # Its warnings say why.
        return [("", {})]
    samples: list[tuple[str, Figures]] = []
    worst = [results.worst_case for results in seeds]
    for scores in zip(*(results.samples() for results in seeds), strict=True):
        values: dict[str, list[Any]] = {
            name: [of_seed.accuracy.get(name) for of_seed in scores] for name in scores[0].accuracy
        }
        if all(of_seed and of_seed.size == scores[0].size for of_seed in worst):
            values["robust"] = [of_seed and of_seed.accuracy["robust"] for of_seed in worst]
        if not samples:
            values["epoch_seconds"] = [results.info.epoch_seconds for results in seeds]
        figures = {name: _mean_and_std(v) for name, v in values.items() if None not in v}
        samples.append((str(scores[0].size), figures))
    return samples


def _mean_and_std(values: Sequence[float]) -> tuple[str, ...]:
    measures = (statistics.mean, statistics.stdev)[: len(values)]
    return tuple(f"{measure(values):.2f}" for measure in measures)
