"""Presents the differences between groups of runs: as a table, in words, and on a page."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from wscat_jax.report import page
from wscat_jax.report.charts import Chart
from wscat_jax.report.tables import layout
from wscat_jax.report.text import join_names, paragraphs
from wscat_jax.sweeps import group_plots, side_by_side
from wscat_jax.sweeps.differences import Comparison, Difference
from wscat_jax.sweeps.grouping import Group, varying_keys
from wscat_jax.utils import files
from wscat_jax.utils.keys import format_value

CHART_NAMES = ("overview", "differences", "curves")
VERDICTS = {1: "B is better", 0: "within the noise", -1: "B is worse"}  # By `Difference.sign`.
UNLIKE_SIZES = (
    "There is no verdict under attack: the models take images of different sizes, and one L2 "
    "radius changes each pixel of a larger image less."
)

log = logging.getLogger(__name__)


class Section(NamedTuple):
    """The part of a page that presents one comparison. Each row maps headers to cells."""

    title: str
    introduction: str
    conclusion: str
    rows: Sequence[dict[str, str]]


class PageContent(NamedTuple):
    """Everything that the page of several groups shows.

    Attributes:
        warnings: each warning once, with the names of the groups that have it.
        sections: one for each comparison.
        overview: the chart of every group's accuracies and training, if there is any group.
        differences: the chart of all the comparisons, if there are any.
        pair: details of the two models, if the page compares exactly two groups.
    """

    warnings: Sequence[str]
    sections: Sequence[Section]
    overview: Chart | None
    differences: Chart | None
    pair: side_by_side.PairDetails | None

    def charts(self) -> dict[str, Chart | None]:
        """Returns the chart for each of the `CHART_NAMES`, or None if the page lacks that chart."""
        return {
            "overview": self.overview,
            "differences": self.differences,
            "curves": self.pair.curves if self.pair else None,
        }


def as_text(comparison: Comparison, table_format: str) -> str:
    """Returns the table of the differences, as "markdown", "csv" or "latex".

    The conclusion and the warnings follow, except in CSV. Markdown also has an introduction.
    """
    notes = [_conclusion(comparison)]
    for letter, group in comparison.groups_by_letter.items():
        notes += [f"Warning for {letter}: {warning}" for warning in group.warnings]
    for_csv = table_format == "csv"
    rows = [_row(difference, for_csv) for difference in comparison.differences]
    table = layout(rows, table_format, notes)
    if table_format != "markdown":
        return table
    return "\n\n".join([*paragraphs([_introduction(comparison)]), table])


def write_page(comparison: Comparison, path: Path) -> None:
    """Writes the HTML page of one comparison to `path`, and logs where it is."""
    content = page_content([comparison.first, comparison.second], [comparison])
    files.write_bytes(path, render(content).encode())
    log.info("The page is %s", path)


def render(content: PageContent) -> str:
    """Returns the HTML of the page, which needs no other file."""
    return page.fill("comparison.html", title="Runs side by side", content=content)


def page_content(groups: Sequence[Group], comparisons: Sequence[Comparison]) -> PageContent:
    """Returns the texts, tables and charts of a page on these groups and their comparisons."""
    pair = None
    if len(groups) == 2 and comparisons:
        pair = side_by_side.describe_pair(comparisons[0])
    return PageContent(
        warnings=_warnings_with_groups(groups),
        sections=[_section(comparison) for comparison in comparisons],
        overview=group_plots.overview(groups) if groups else None,
        differences=group_plots.differences(comparisons) if comparisons else None,
        pair=pair,
    )


def _warnings_with_groups(groups: Sequence[Group]) -> list[str]:
    """Returns each of the groups' warnings once, after the names of the groups that have it."""
    names_by_warning: dict[str, list[str]] = {}
    for group in groups:
        for warning in group.warnings:
            names_by_warning.setdefault(warning, []).append(group.name)
    return [f"For {join_names(names)}: {warning}" for warning, names in names_by_warning.items()]


def _section(comparison: Comparison) -> Section:
    """Returns the part of a page that presents the comparison."""
    return Section(
        title=f"{comparison.second.name} against {comparison.first.name}",
        introduction=_introduction(comparison),
        conclusion=_conclusion(comparison),
        rows=[_row(difference, for_csv=False) for difference in comparison.differences],
    )


def _row(difference: Difference, for_csv: bool) -> dict[str, str]:
    """Returns the cells of one difference, by header. For CSV, the interval takes two cells."""
    cells = {
        "Accuracy %": difference.title,
        "Images": str(difference.num_images),
        "A": f"{difference.first:.2f}",
        "B": f"{difference.second:.2f}",
        "B - A": f"{difference.second - difference.first:+.2f}",
    }
    if for_csv:
        cells["Low"] = f"{difference.low:.2f}"
        cells["High"] = f"{difference.high:.2f}"
    else:
        cells["95% interval"] = f"{difference.low:.2f} to {difference.high:.2f}"
    cells["Verdict"] = VERDICTS[difference.sign] if difference.is_comparable else "none"
    return cells


def _introduction(comparison: Comparison) -> str:
    """Returns a paragraph that names A and B, their seeds, and the keys in which they differ."""
    sentences = []
    for letter, group in comparison.groups_by_letter.items():
        noun = "seeds" if len(group.seeds) > 1 else "seed"
        seeds = ", ".join(map(str, group.seeds))
        sentences.append(f"{letter} is {group.name}, with {noun} {seeds}.")

    changes = []
    for key in _differing_keys(comparison.first, comparison.second):
        first_value = format_value(key, comparison.first.keys.get(key)) or "none"
        second_value = format_value(key, comparison.second.keys.get(key)) or "none"
        changes.append(f"{key} ({first_value} and {second_value})")
    if changes:
        sentences.append(f"They differ in {', '.join(changes)}.")
    else:
        sentences.append("Their config is the same.")
    return " ".join(sentences)


def _differing_keys(first: Group, second: Group) -> list[str]:
    """Returns the names of the keys in which the groups differ, and which describe their models.

    The training keys of an audit say nothing of its external model. So if a group is an audit, only
    the method and the model count. If both groups are audits, the weights count too.
    """
    names = varying_keys([first.keys, second.keys])
    is_audit = [bool(group.keys.get("weights")) for group in (first, second)]
    if all(is_audit):
        return [name for name in names if name in ("method", "model", "weights")]
    if any(is_audit):
        return [name for name in names if name in ("method", "model")]
    return names


def _conclusion(comparison: Comparison) -> str:
    """Returns a paragraph that says where B is better, worse, or within the noise of A.

    Each column is judged on its largest sample.
    """
    all_columns = comparison.on_most_images()
    comparable = [difference for difference in all_columns if difference.is_comparable]
    sentences = []
    if len(comparable) < len(all_columns):
        sentences.append(UNLIKE_SIZES)

    has_several_seeds = len(comparison.first.seeds) > 1 and len(comparison.second.seeds) > 1
    noise = "noise" if has_several_seeds else "the test images' noise"
    for sign, word in ((1, "better"), (-1, "worse")):
        titles = [difference.title for difference in comparable if difference.sign == sign]
        if titles:
            sentences.append(f"B is {word} than A by more than {noise} in {join_names(titles)}.")
    unclear = [difference for difference in comparable if difference.sign == 0]
    if unclear:
        titles = [difference.title for difference in unclear]
        largest_possible = max(max(-difference.low, difference.high) for difference in unclear)
        sentences.append(
            f"In {join_names(titles)} the difference is within the noise. That does not rule out "
            f"a true difference of up to {largest_possible:.1f} points."
        )
    sentences.append(_describe_coverage(comparison))
    return " ".join(sentences)


def _describe_coverage(comparison: Comparison) -> str:
    """Returns words that say whether the intervals cover the seeds, as well as the test images."""
    groups = comparison.groups_by_letter
    single_runs = [letter for letter, group in groups.items() if len(group.seeds) == 1]
    if single_runs:
        return (
            f"With one run of {join_names(single_runs)}, the intervals cover the test images but "
            "not the luck of training. They compare these models, and not their configs. To "
            "compare the configs, give several seeds of each."
        )
    if comparison.paired:
        num_seeds = len(comparison.first.seeds)
        return f"The intervals cover the test images, and {num_seeds} paired seeds."
    return "The intervals cover the test images, and the seeds, which differ between A and B."
