"""Draws the charts of several groups of runs: their accuracies, training and differences."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from wscat_jax.report import text
from wscat_jax.report.charts import WIDTH, Chart, styled
from wscat_jax.report.plots import VALIDATION
from wscat_jax.results import Scores
from wscat_jax.sweeps.differences import Comparison
from wscat_jax.sweeps.grouping import Group

LINE_STYLES: dict[str, Any] = {"val_natural": "-", "val_cw": "--"}  # By validation metric.
NUM_COLOURS = 10  # Matplotlib's colours repeat after this many.
MARKERS = "osD^v"  # They tell groups apart once the colours are used up.
COLUMN_WIDTH = 0.7  # The dots of one column spread over this width, where columns lie 1 apart.
MAX_UPRIGHT_TITLES = 5  # The titles of more columns are slanted.

# Lengths in characters.
LEGEND_WIDTH = 100
LEGEND_MARKER_WIDTH = 8
LONG_LABEL = 90
SHORT_LABEL = 40


class _Style(NamedTuple):
    """The colour and the marker that stand for one group."""

    colour: str
    marker: str


@styled
def overview(groups: Sequence[Group]) -> Chart:
    """Returns a chart of the groups' test accuracies, beside their students' validation curves."""
    figure = Figure(figsize=(WIDTH, 3.8 + 0.1 * len(groups)))
    accuracy_axes, training_axes = figure.subplots(1, 2)
    styles = []
    for number in range(len(groups)):
        styles.append(_Style(f"C{number}", MARKERS[number // NUM_COLOURS % len(MARKERS)]))
    _draw_accuracies(accuracy_axes, groups, styles)
    _draw_validation_curves(training_axes, groups, styles)

    names = [label(group.name, LONG_LABEL) for group in groups]
    entry_width = LEGEND_MARKER_WIDTH + max(map(len, names))
    num_columns = int(np.clip(LEGEND_WIDTH // entry_width, 1, len(names)))
    handles = [Line2D([], [], color=style.colour, marker=style.marker) for style in styles]
    figure.legend(handles, names, loc="outside lower center", ncols=num_columns)
    return Chart(figure)


@styled
def differences(comparisons: Sequence[Comparison]) -> Chart:
    """Returns a chart of the differences and their intervals, with a panel for each column.

    Each comparison is a row, which is named for its second group. A difference that is more than
    noise is black, and any other is grey.
    """
    rows = []
    titles: list[str] = []
    for comparison in comparisons:
        by_title = {difference.title: difference for difference in comparison.on_most_images()}
        rows.append(by_title)
        titles += [title for title in by_title if title not in titles]

    figure = Figure(figsize=(WIDTH, 1.2 + 0.3 * len(comparisons)))
    panels = figure.subplots(1, len(titles), sharey=True, sharex=True, squeeze=False)[0]
    for axes, title in zip(panels, titles, strict=True):
        axes.axvline(0, color="grey", linestyle=":")
        for row, by_title in enumerate(rows):
            if title in by_title:
                difference = by_title[title]
                colour = "black" if difference.sign else "grey"
                axes.plot([difference.low, difference.high], [row, row], color=colour)
                axes.plot(difference.second - difference.first, row, "o", color=colour, ms=5)
        axes.set_title(title)
    names = [label(comparison.second.name, SHORT_LABEL) for comparison in comparisons]
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)  # The first comparison is at the top.
    figure.supxlabel("difference in points, with its 95% interval", fontsize="medium")
    return Chart(figure)


def label(name: str, max_length: int) -> str:
    """Returns a group's name as a chart shows it. A name that is too long keeps its end."""
    printable = text.printable(name)
    if len(printable) <= max_length:
        return printable
    return f"…{printable[-(max_length - 1) :]}"


def _draw_accuracies(axes: Any, groups: Sequence[Group], styles: Sequence[_Style]) -> None:
    """Draws each group's accuracies on the images that all columns share.

    A small dot is one seed, and a large one is the mean of the seeds.
    """
    scores_by_group: list[list[Scores]] = []
    columns: list[str] = []
    for group in groups:
        seeds = [results.samples()[-1] for results in group.results]  # The last has every column.
        scores_by_group.append(seeds)
        columns += seeds[0].accuracy
    titles = text.titles(columns)

    for number, (seeds, style) in enumerate(zip(scores_by_group, styles, strict=True)):
        offset = COLUMN_WIDTH * ((number + 0.5) / len(groups) - 0.5)
        for index, column in enumerate(titles):
            values = [scores.accuracy[column] for scores in seeds if column in scores.accuracy]
            if values:
                x = index + offset
                axes.plot([x] * len(values), values, ".", color=style.colour, alpha=0.4, ms=5)
                axes.plot(x, np.mean(values), ms=6, color=style.colour, marker=style.marker)

    rotation = 30 if len(titles) > MAX_UPRIGHT_TITLES else 0
    axes.set_xticks(range(len(titles)), titles.values(), rotation=rotation)
    sizes = sorted({seeds[0].size for seeds in scores_by_group})
    title = f"Accuracy on {' or '.join(map(str, sizes))} test images, %"
    axes.set(title=title, xlim=(-0.5, len(titles) - 0.5))


def _draw_validation_curves(axes: Any, groups: Sequence[Group], styles: Sequence[_Style]) -> None:
    """Draws the validation accuracies of each group's students by epoch, as means of the seeds."""
    for group, style in zip(groups, styles, strict=True):
        for metric, line_style in LINE_STYLES.items():
            epochs, means = _mean_by_epoch(group, metric)
            axes.plot(
                epochs, means, linestyle=line_style, ms=2.5, color=style.colour, marker=style.marker
            )
    handles = [Line2D([], [], color="grey", linestyle=line) for line in LINE_STYLES.values()]
    axes.legend(handles, [VALIDATION[metric] for metric in LINE_STYLES])
    axes.set(title="Validation accuracy in training, mean of the seeds, %", xlabel="epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _mean_by_epoch(group: Group, metric: str) -> tuple[list[int], list[float]]:
    """Returns the epochs at which the group's students measured a metric, and its mean at each."""
    values_by_epoch: dict[int, list[float]] = {}
    for history in group.histories:
        for metrics in history:
            if metrics["stage"] == "student" and metric in metrics:
                values_by_epoch.setdefault(metrics["epoch"], []).append(metrics[metric])
    epochs = sorted(values_by_epoch)
    return epochs, [float(np.mean(values_by_epoch[epoch])) for epoch in epochs]
