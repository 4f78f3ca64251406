"""The charts of several groups of runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from wscat_jax.report import text
from wscat_jax.report.plots import Chart, styled
from wscat_jax.sweeps.groups import Comparison, Group

CURVES: dict[str, Any] = {"val_natural": ("Natural", "-"), "val_cw": ("CW", "--")}
MARKERS = "osD^v"  # They tell groups apart once the ten colours are used up.


@styled
def overview(groups: Sequence[Group]) -> Chart:
    """The test accuracies on the left, and the students' validation curves on the right."""
    figure = Figure(figsize=(9, 3.8 + 0.1 * len(groups)))
    left, right = figure.subplots(1, 2)
    styles: list[Any] = [
        {"color": f"C{n}", "marker": MARKERS[n // 10 % 5]} for n in range(len(groups))
    ]
    _accuracies(left, groups, styles)
    _curves(right, groups, styles)
    names = [label(group.name) for group in groups]
    columns = int(np.clip(100 // (8 + max(map(len, names))), 1, len(names)))
    handles = [Line2D([], [], **style) for style in styles]
    figure.legend(handles, names, loc="outside lower center", ncols=columns)
    return Chart(figure)


@styled
def differences(comparisons: Sequence[Comparison]) -> Chart:
    found = [
        {diff.title: diff for diff in comparison.on_most_images()} for comparison in comparisons
    ]
    titles = list(dict.fromkeys(title for by_title in found for title in by_title))
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(comparisons)))
    panels = figure.subplots(1, len(titles), sharey=True, sharex=True, squeeze=False)[0]
    for axes, title in zip(panels, titles, strict=True):
        axes.axvline(0, color="grey", linestyle=":")
        for row, diff in (
            (row, by_title[title]) for row, by_title in enumerate(found) if title in by_title
        ):
            colour = "black" if diff.sign else "grey"
            axes.plot([diff.low, diff.high], [row, row], color=colour)
            axes.plot(diff.second - diff.first, row, "o", color=colour, ms=5)
        axes.set_title(title)
    names = [label(diff.second.name, 40) for diff in comparisons]
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    figure.supxlabel("difference in points, with its 95% interval", fontsize="medium")
    return Chart(figure)


def _accuracies(axes: Any, groups: Sequence[Group], styles: Sequence[dict[str, Any]]) -> None:
    """Plots the accuracies on the images that all columns share. A small dot is a seed."""
    samples = [[results.samples()[-1] for results in group.results] for group in groups]
    titles = text.titles([name for seeds in samples for name in seeds[0].accuracy])
    for number, (seeds, style) in enumerate(zip(samples, styles, strict=True)):
        for column, name in enumerate(titles):
            if values := [scores.accuracy[name] for scores in seeds if name in scores.accuracy]:
                position = column + 0.7 * ((number + 0.5) / len(groups) - 0.5)
                axes.plot(
                    [position] * len(values), values, ".", color=style["color"], alpha=0.4, ms=5
                )
                axes.plot(position, np.mean(values), ms=6, **style)
    sizes = " or ".join(map(str, sorted({seeds[0].size for seeds in samples})))
    axes.set_xticks(range(len(titles)), titles.values(), rotation=30 * (len(titles) > 5))
    axes.set(title=f"Accuracy on {sizes} test images, %", xlim=(-0.5, len(titles) - 0.5))


def _curves(axes: Any, groups: Sequence[Group], styles: Sequence[dict[str, Any]]) -> None:
    for group, style in zip(groups, styles, strict=True):
        for key, (_, line) in CURVES.items():
            values: dict[int, list[float]] = {}
            for epoch in (epoch for history in group.histories for epoch in history):
                if epoch["stage"] == "student" and key in epoch:
                    values.setdefault(epoch["epoch"], []).append(epoch[key])
            means = [np.mean(values[epoch]) for epoch in sorted(values)]
            axes.plot(sorted(values), means, linestyle=line, ms=2.5, **style)
    handles = [Line2D([], [], color="grey", linestyle=line) for _, line in CURVES.values()]
    axes.legend(handles, [title for title, _ in CURVES.values()])
    axes.set(title="Validation accuracy in training, mean of the seeds, %", xlabel="epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def label(name: str, width: int = 90) -> str:
    """A group's name in a chart. A long path keeps its end."""
    shown = text.printable(name)
    return shown if len(shown) <= width else f"…{shown[1 - width :]}"
