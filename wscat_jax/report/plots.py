"""The page's charts. As text, each is a data URL, so that the page needs no other file."""

import base64
import io
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, style
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator

from wscat_jax.report.text import TITLES
from wscat_jax.results import ConfidenceCurve, EpsilonCurve, Results, accuracy_interval
from wscat_jax.utils.numbers import format_epsilon

MAX_NAMED_CLASSES = 20
MAX_BARS = 200  # Of more classes, a bar would be thinner than a pixel, so they are drawn as dots.
BOOKKEEPING = ("format_version", "stage", "epoch", "step", "seconds")
FRACTIONS = ("confident", "relabeled", "slow_average_won")  # Metrics that are no losses.
VALIDATION = {"val_natural": "Natural", "val_cw": "CW"}

_STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.fonttype": "none",  # Text stays text, and the browser finds the glyphs of any script.
    "svg.hashsalt": "wscat",
    "text.parse_math": False,
}
styled = style.context(_STYLE, after_reset=True)


class Chart(NamedTuple):
    figure: Figure

    def __str__(self) -> str:
        return _encode("svg+xml", self._saved("svg", {"Date": None}))

    def pdf(self) -> bytes:
        return self._saved("pdf", {"CreationDate": None}).getvalue()

    @styled
    def _saved(self, form: str, metadata: dict[str, None]) -> io.BytesIO:
        buffer = io.BytesIO()
        with warnings.catch_warnings():  # In SVG, Matplotlib only measures the text.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            self.figure.savefig(buffer, format=form, metadata=metadata)
        return buffer


@styled
def learning_curves(history: Sequence[Mapping[str, Any]]) -> Chart:
    stages = list(dict.fromkeys(epoch["stage"] for epoch in history))
    figure = Figure(figsize=(9, 2.4 * len(stages)))
    for stage, (left, right) in zip(
        stages, figure.subplots(len(stages), 2, squeeze=False), strict=True
    ):
        epochs = [epoch for epoch in history if epoch["stage"] == stage]
        parts = [key for key in epochs[-1] if key not in (*BOOKKEEPING, *FRACTIONS, *VALIDATION)]
        panels = (
            (left, "loss", {key: key for key in ("loss", *parts)}),
            (right, "validation accuracy, %", VALIDATION),
        )
        for axes, title, curves in panels:
            for key in filter(epochs[-1].__contains__, curves):
                points = [(epoch["epoch"], epoch[key]) for epoch in epochs if key in epoch]
                axes.plot(*zip(*points, strict=True), ".-", ms=4, label=curves[key])
            axes.set(title=f"{stage.capitalize()}: {title}", xlabel="epoch", ylim=(0, None))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        right.set_ylim(0, 102)
    return Chart(figure)


@styled
def epsilon_curves(
    curves: Mapping[str, EpsilonCurve],
    epsilon: float | None,
    title: str = "PGD accuracy",
    bands: Mapping[str, Sequence[Sequence[float]]] | None = None,
) -> Chart:
    """Each curve by its name, in its band, which is Wilson's by default. A line marks `epsilon`."""
    figure = Figure(figsize=(9, 2.6))
    axes, lines, names = figure.subplots(), [], list(curves)
    for name, curve in curves.items():
        lines += axes.plot(curve["epsilon"], curve["pgd"], "o-", clip_on=False)
        intervals = [accuracy_interval(percent, curve["num_images"]) for percent in curve["pgd"]]
        axes.fill_between(
            curve["epsilon"], *np.transpose(bands[name] if bands else intervals), alpha=0.15
        )
        axes.set_xticks(curve["epsilon"], map(format_epsilon, curve["epsilon"]))
    if epsilon is not None:
        lines.append(axes.axvline(epsilon, color="grey", linestyle=":"))
        names.append(f"ε = {format_epsilon(epsilon)}")
    axes.set(xlabel="ε", ylabel=f"{title}, %", ylim=(0, 100))
    figure.legend(lines, names, loc="outside upper center", ncols=len(names))
    return Chart(figure)


@styled
def per_class(results: Results, names: Sequence[str]) -> Chart:
    accuracy, counts = results.per_class or {}, results.num_images
    figure = Figure(figsize=(9, 3))
    axes = figure.subplots()
    shown = [
        name
        for name in ("natural", "pgd", "apgd_short", "autoattack")
        if counts.get(name) == counts["natural"]
    ]
    width = 0.8 / len(shown)
    for n, name in enumerate(shown):
        positions = np.arange(len(names)) + (n - (len(shown) - 1) / 2) * width
        label = f"{TITLES[name]}, on {counts[name]} images"
        _draw_classes(axes, positions, np.array(accuracy[name], float), width, label)
    axes.set(ylabel="accuracy, %", ylim=(0, 100))
    _name_classes(axes, names)
    figure.legend(loc="outside upper center", ncols=len(shown))
    return Chart(figure)


@styled
def confusion(counts: np.ndarray, names: Sequence[str]) -> Chart:
    """Draws the counts, with each cell shaded by its fraction of the true class.

    If there are fewer rows than names, each row and column stands for several neighbouring classes.
    """
    figure = Figure(figsize=(9, np.clip(2 + 0.25 * len(names), 3, 7)))
    axes = figure.subplots()
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    extent = -0.5, len(names) - 0.5, len(names) - 0.5, -0.5
    axes.imshow(
        fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none", extent=extent
    )
    if len(counts) < len(names):
        most = math.ceil(len(names) / len(counts))
        axes.set_title(f"Up to {most} neighbouring classes share a row and a column")
    _name_classes(axes, names)
    if len(names) <= MAX_NAMED_CLASSES:
        axes.set_yticks(range(len(names)), names)
        for row, column in np.argwhere(counts):
            colour = "white" if fractions[row, column] > 0.6 else "black"
            axes.text(column, row, counts[row, column], color=colour, ha="center", va="center")
    axes.set(xlabel="predicted class", ylabel="true class")
    return Chart(figure)


@styled
def by_confidence(curve: ConfidenceCurve) -> Chart:
    figure = Figure(figsize=(9, 2.8))
    axes = figure.subplots()
    axes.plot(curve["kept"], curve["accuracy"], "o-", ms=4, clip_on=False)
    for n in range(0, len(curve["kept"]), 2):
        text, point = f"{curve['confidence'][n]:.2f}", (curve["kept"][n], curve["accuracy"][n])
        axes.annotate(text, point, (0, -13), textcoords="offset points", ha="center")
    axes.set(xlabel="images kept, %", ylabel="their accuracy, %", xlim=(0, 102), ylim=(0, 100))
    return Chart(figure)


@styled
def embeddings(features: Sequence[np.ndarray], labels: np.ndarray, names: Sequence[str]) -> Chart:
    """Clean and attacked features, normalised, on the clean ones' two principal components."""
    units = [
        np.nan_to_num(z / (np.linalg.norm(z, axis=1, keepdims=True) + 1e-12)) for z in features
    ]
    # A plane needs two axes.
    units = [np.pad(z, ((0, 0), (0, max(2 - z.shape[1], 0)))) for z in units]
    centre = units[0].mean(axis=0)
    # A row of zeros changes no component, and gives even one image two of them.
    centred = np.pad(units[0] - centre, ((0, 1), (0, 0)))
    components = np.linalg.svd(centred, full_matrices=False)[2][:2].T
    figure = Figure(figsize=(9, 3.8))
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    palette = colormaps["tab10" if len(names) <= 10 else "tab20"]
    is_named = len(names) <= MAX_NAMED_CLASSES
    classes = np.arange(len(names)) if is_named else np.unique(labels)
    for axes, title, z in zip(panels, ("Clean", "Under PGD"), units, strict=True):
        points = (z - centre) @ components
        dots = [
            axes.scatter(*points[labels == label].T, s=12, color=palette(label % palette.N))
            for label in classes.tolist()
        ]
        axes.set(title=title, xticks=[], yticks=[])
    if is_named:
        figure.legend(dots, names, loc="outside right center")
    return Chart(figure)


@styled
def pseudo_labels(probabilities: np.ndarray, names: Sequence[str]) -> Chart:
    figure = Figure(figsize=(9, 2.8))
    balance, confidence = figure.subplots(1, 2)
    counts = np.bincount(probabilities.argmax(axis=1), minlength=len(names))
    _draw_classes(balance, np.arange(len(names)), counts)
    balance.set(title="Balance", ylabel="images")
    _name_classes(balance, names)
    confidence.hist(probabilities.max(axis=1), bins=20, range=(0, 1))
    confidence.set(title="Confidence", xlabel="probability of the pseudo-label", ylabel="images")
    return Chart(figure)


def image_url(image: np.ndarray) -> str:
    """An image [H, W, C] in [0, 1]."""
    buffer = io.BytesIO()
    colours = image[..., [0, 1, 2] if image.shape[-1] >= 3 else [0, 0, 0]]
    imsave(buffer, np.ascontiguousarray(np.clip(colours, 0, 1)))
    return _encode("png", buffer)


def _draw_classes(
    axes: Any, positions: np.ndarray, values: np.ndarray, width: float = 0.8, label: str = ""
) -> None:
    """Draws one value for each class: as bars, or for many classes as one picture of dots."""
    if len(values) <= MAX_BARS:
        axes.bar(positions, values, width, label=label)
    else:
        axes.plot(positions, values, ".", ms=3, label=label, clip_on=False, rasterized=True)


def _name_classes(axes: Any, names: Sequence[str]) -> None:
    if len(names) > MAX_NAMED_CLASSES:
        axes.set_xlabel("class number")
    elif max(map(len, names)) > 3:
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right")
    else:
        axes.set_xticks(range(len(names)), names)


def _encode(kind: str, buffer: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
