"""Draws the charts of one model's report."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from wscat_jax.report.charts import WIDTH, Chart, styled
from wscat_jax.report.text import TITLES
from wscat_jax.results import ConfidenceCurve, EpsilonCurve, Results, accuracy_interval
from wscat_jax.utils.numbers import format_epsilon

MAX_NAMED_CLASSES = 20  # More classes than this are shown by number.
MAX_UPRIGHT_NAME = 3  # If a class has a name of more characters, all names are slanted.
MAX_BARS = 200  # With more classes, a bar would be thinner than a pixel, so dots are drawn.
BAR_WIDTH = 0.8  # The width of all the bars of one class, where classes lie 1 apart.
DARK_CELL = 0.6  # A cell of the confusion matrix with a larger fraction gets white text.
PER_CLASS_COLUMNS = ("natural", "pgd", "robust")

# The keys of an epoch's metrics that are not losses.
BOOKKEEPING = ("format_version", "stage", "epoch", "step", "seconds")
FRACTIONS = ("confident", "relabeled", "slow_average_won")
VALIDATION = {"val_natural": "Natural", "val_cw": "CW"}  # With their labels in a legend.


@styled
def learning_curves(history: Sequence[Mapping[str, Any]]) -> Chart:
    """Returns a chart of the losses and the validation accuracy by epoch, for each stage.

    Args:
        history: the metrics of each epoch, of the teacher and of the student.
    """
    stages = list(dict.fromkeys(epoch["stage"] for epoch in history))
    figure = Figure(figsize=(WIDTH, 2.4 * len(stages)))
    panels = figure.subplots(len(stages), 2, squeeze=False)
    not_losses = (*BOOKKEEPING, *FRACTIONS, *VALIDATION)
    for stage, (loss_axes, accuracy_axes) in zip(stages, panels, strict=True):
        epochs = [epoch for epoch in history if epoch["stage"] == stage]
        loss_terms = [key for key in epochs[-1] if key not in not_losses]
        loss_labels = {key: key for key in ("loss", *loss_terms)}
        name = stage.capitalize()
        _draw_metrics(loss_axes, epochs, loss_labels, f"{name}: loss")
        _draw_metrics(accuracy_axes, epochs, VALIDATION, f"{name}: validation accuracy, %")
        accuracy_axes.set_ylim(0, 102)
    return Chart(figure)


def _draw_metrics(
    axes: Any, epochs: Sequence[Mapping[str, Any]], labels: Mapping[str, str], title: str
) -> None:
    """Draws a curve over the epochs for each metric in `labels` that the last epoch has."""
    for key, label in labels.items():
        if key in epochs[-1]:
            measured = [epoch for epoch in epochs if key in epoch]
            numbers = [epoch["epoch"] for epoch in measured]
            axes.plot(numbers, [epoch[key] for epoch in measured], ".-", ms=4, label=label)
    axes.set(title=title, xlabel="epoch", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


@styled
def epsilon_curves(
    curves: Mapping[str, EpsilonCurve],
    marked_epsilon: float | None,
    quantity: str = "PGD accuracy",
    bands: Mapping[str, Sequence[Sequence[float]]] | None = None,
) -> Chart:
    """Returns a chart of accuracy against ε, with each curve in the band of its intervals.

    Args:
        curves: the curves, by their names in the legend.
        marked_epsilon: the radius that a dotted line marks, if any.
        quantity: the name of the vertical axis.
        bands: for each curve, the low and high end at each radius. By default, these are the ends
            of Wilson's 95% interval.
    """
    figure = Figure(figsize=(WIDTH, 2.6))
    axes = figure.subplots()
    lines = []
    for name, curve in curves.items():
        radii = curve["epsilon"]
        lines += axes.plot(radii, curve["pgd"], "o-", clip_on=False)
        if bands:
            band = bands[name]
        else:
            band = [accuracy_interval(percent, curve["num_images"]) for percent in curve["pgd"]]
        lows, highs = np.transpose(band)
        axes.fill_between(radii, lows, highs, alpha=0.15)
        axes.set_xticks(radii, [format_epsilon(radius) for radius in radii])
    names = list(curves)
    if marked_epsilon is not None:
        lines.append(axes.axvline(marked_epsilon, color="grey", linestyle=":"))
        names.append(f"ε = {format_epsilon(marked_epsilon)}")
    axes.set(xlabel="ε", ylabel=f"{quantity}, %", ylim=(0, 100))
    figure.legend(lines, names, loc="outside upper center", ncols=len(names))
    return Chart(figure)


@styled
def per_class(results: Results, class_names: Sequence[str]) -> Chart:
    """Returns a chart of each class's accuracy, clean, under PGD and under all the attacks.

    PGD is shown only if it ran on as many images as the natural accuracy was measured on.
    """
    accuracies = results.per_class or {}
    num_images = results.num_images["natural"]
    sizes = {"robust": num_images, **results.num_images}
    columns = [
        name for name in PER_CLASS_COLUMNS if name in accuracies and sizes[name] == num_images
    ]
    figure = Figure(figsize=(WIDTH, 3))
    axes = figure.subplots()
    width = BAR_WIDTH / len(columns)
    for number, column in enumerate(columns):
        offset = (number - (len(columns) - 1) / 2) * width
        positions = np.arange(len(class_names)) + offset
        label = f"{TITLES[column]}, on {num_images} images"
        _draw_classes(axes, positions, np.array(accuracies[column], float), width, label)
    axes.set(ylabel="accuracy, %", ylim=(0, 100))
    _name_classes(axes, class_names)
    figure.legend(loc="outside upper center", ncols=len(columns))
    return Chart(figure)


@styled
def confusion(counts: np.ndarray, class_names: Sequence[str]) -> Chart:
    """Returns a chart of the confusion matrix, shaded by the share of the true class.

    Args:
        counts: [true class, predicted class]. If there are fewer rows than classes, each row and
            column stands for several neighbouring classes.
        class_names: the name of every class.
    """
    num_classes = len(class_names)
    figure = Figure(figsize=(WIDTH, np.clip(2 + 0.25 * num_classes, 3, 7)))
    axes = figure.subplots()
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    extent = (-0.5, num_classes - 0.5, num_classes - 0.5, -0.5)
    axes.imshow(
        fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none", extent=extent
    )
    if len(counts) < num_classes:
        classes_per_row = math.ceil(num_classes / len(counts))
        axes.set_title(f"Up to {classes_per_row} neighbouring classes share a row and a column")
    _name_classes(axes, class_names)
    if num_classes <= MAX_NAMED_CLASSES:
        axes.set_yticks(range(num_classes), class_names)
        for row, column in np.argwhere(counts):
            colour = "white" if fractions[row, column] > DARK_CELL else "black"
            axes.text(column, row, counts[row, column], color=colour, ha="center", va="center")
    axes.set(xlabel="predicted class", ylabel="true class")
    return Chart(figure)


@styled
def by_confidence(curve: ConfidenceCurve) -> Chart:
    """Returns a chart of the accuracy against the share of images that reach a confidence.

    Every second point is annotated with its confidence.
    """
    figure = Figure(figsize=(WIDTH, 2.8))
    axes = figure.subplots()
    axes.plot(curve["kept"], curve["accuracy"], "o-", ms=4, clip_on=False)
    for index in range(0, len(curve["kept"]), 2):
        text = f"{curve['confidence'][index]:.2f}"
        point = (curve["kept"][index], curve["accuracy"][index])
        axes.annotate(text, point, xytext=(0, -13), textcoords="offset points", ha="center")
    axes.set(xlabel="images kept, %", ylabel="their accuracy, %", xlim=(0, 102), ylim=(0, 100))
    return Chart(figure)


@styled
def embeddings(
    features: Sequence[np.ndarray], labels: np.ndarray, class_names: Sequence[str]
) -> Chart:
    """Returns two scatter plots of the images' features, clean and attacked, coloured by class.

    Args:
        features: two arrays [N, D], of the clean images and of the images under PGD.
        labels: [N], the true class of each image.
        class_names: the name of every class.
    """
    figure = Figure(figsize=(WIDTH, 3.8))
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    palette = colormaps["tab10" if len(class_names) <= 10 else "tab20"]
    has_legend = len(class_names) <= MAX_NAMED_CLASSES
    classes = np.arange(len(class_names)) if has_legend else np.unique(labels)
    for axes, title, points in zip(panels, ("Clean", "Under PGD"), _project(features), strict=True):
        dots = []
        for label in classes.tolist():
            x, y = points[labels == label].T
            dots.append(axes.scatter(x, y, s=12, color=palette(label % palette.N)))
        axes.set(title=title, xticks=[], yticks=[])
    if has_legend:
        figure.legend(dots, class_names, loc="outside right center")
    return Chart(figure)


def _project(features: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns each array of features [N, D] as points [N, 2] in one plane.

    The features are scaled to unit length. The plane is that of the first array's two principal
    components.
    """
    normalised = []
    for array in features:
        units = np.nan_to_num(array / (np.linalg.norm(array, axis=1, keepdims=True) + 1e-12))
        missing_axes = max(2 - units.shape[1], 0)  # A plane needs two axes.
        normalised.append(np.pad(units, ((0, 0), (0, missing_axes))))
    centre = normalised[0].mean(axis=0)
    # A row of zeros changes no component, and gives two components even to a single image.
    centred = np.pad(normalised[0] - centre, ((0, 1), (0, 0)))
    _, _, components = np.linalg.svd(centred, full_matrices=False)
    return [(units - centre) @ components[:2].T for units in normalised]


@styled
def pseudo_labels(probabilities: np.ndarray, class_names: Sequence[str]) -> Chart:
    """Returns a chart of the number of pseudo-labels of each class, and of their confidence.

    Args:
        probabilities: [N, K], the teacher's probabilities for the unlabelled images.
        class_names: the name of every class.
    """
    figure = Figure(figsize=(WIDTH, 2.8))
    balance, confidence = figure.subplots(1, 2)
    counts = np.bincount(probabilities.argmax(axis=1), minlength=len(class_names))
    _draw_classes(balance, np.arange(len(class_names)), counts)
    balance.set(title="Balance", ylabel="images")
    _name_classes(balance, class_names)
    confidence.hist(probabilities.max(axis=1), bins=20, range=(0, 1))
    confidence.set(title="Confidence", xlabel="probability of the pseudo-label", ylabel="images")
    return Chart(figure)


def _draw_classes(
    axes: Any, positions: np.ndarray, values: np.ndarray, width: float = BAR_WIDTH, label: str = ""
) -> None:
    """Draws one value for each class: as bars, or for many classes as one picture of dots."""
    if len(values) <= MAX_BARS:
        axes.bar(positions, values, width, label=label)
    else:
        axes.plot(positions, values, ".", ms=3, label=label, clip_on=False, rasterized=True)


def _name_classes(axes: Any, class_names: Sequence[str]) -> None:
    """Labels the horizontal axis with the classes' names, or with numbers if there are many."""
    if len(class_names) > MAX_NAMED_CLASSES:
        axes.set_xlabel("class number")
    elif max(map(len, class_names)) > MAX_UPRIGHT_NAME:
        axes.set_xticks(range(len(class_names)), class_names, rotation=40, ha="right")
    else:
        axes.set_xticks(range(len(class_names)), class_names)
