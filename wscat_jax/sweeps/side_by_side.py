"""Describes two compared models themselves, for their page: their cost, curves and mistakes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wscat_jax.attacks.registry import ATTACKS
from wscat_jax.attacks.threat import Threat
from wscat_jax.report import charts, plots
from wscat_jax.report.page import Picture, View
from wscat_jax.report.text import titles
from wscat_jax.results import Results
from wscat_jax.sweeps import group_plots, shared_images
from wscat_jax.sweeps.differences import Comparison
from wscat_jax.utils.numbers import format_epsilon

MAX_PICTURES = 6  # For each of the two models.
ATTACKED = 1  # A profile has its pixels and predictions clean at index 0, and under PGD at index 1.
# By column, the words that follow the column's title to explain it.
EXPLANATIONS = {
    "robust": "is the share that withstands every attack. From a sample, it is an estimate.",
    "natural": "is the accuracy on the images as they are.",
    **{name: attack.explanation for name, attack in ATTACKS.items()},
}


class PairDetails(NamedTuple):
    """The parts that a page has only if it compares exactly two groups.

    Attributes:
        threat: explains the radius to a reader who does not know the field.
        explanations: by title, an explanation of each column that the page shows.
        models: a table's row for each model, with its size and speed. It may be empty.
        pictures: test images that fool one model and not the other.
        curves: both models' accuracy against ε, if both were measured.
        num_curve_images: the number of test images behind the curves.
    """

    threat: str
    explanations: dict[str, str]
    models: Sequence[dict[str, str]]
    pictures: Sequence[Picture]
    curves: charts.Chart | None
    num_curve_images: int


def describe_pair(comparison: Comparison) -> PairDetails:
    """Returns the details of the two models, which are those of each group's first run.

    Unless both runs have a profile, there are only the explanations.
    """
    first = comparison.first.results[0]
    second = comparison.second.results[0]
    models = []
    pictures = []
    if first.profile and second.profile:
        models = [_model_row("A", first), _model_row("B", second)]
        pictures = _pictures_that_fool_one(first, second, comparison.rows)
    return PairDetails(
        threat=_explain_threat(first.identity.threat),
        explanations=_explain_columns(comparison),
        models=models,
        pictures=pictures,
        curves=_curves_chart(comparison) if comparison.curves else None,
        num_curve_images=comparison.curves[0]["num_images"] if comparison.curves else 0,
    )


def _explain_threat(threat: Threat) -> str:
    """Returns a paragraph that says, for a layperson, how far an attacker may change an image."""
    if threat.norm == "l2":
        limit = "an image by at most that Euclidean length, with its pixels in [0, 1]"
    else:
        limit = f"each pixel by at most {255 * threat.epsilon:.3g} of its 255 levels"
    return (
        f"ε = {format_epsilon(threat.epsilon)} means that an attacker, who knows the model, may "
        f"change {limit}. That is measured at each model's own input size."
    )


def _explain_columns(comparison: Comparison) -> dict[str, str]:
    """Returns an explanation, by title, of each built-in column in the table or in the curves."""
    columns = {difference.column for difference in comparison.differences}
    if comparison.curves:
        columns.add("pgd")
    explained = titles(columns & EXPLANATIONS.keys())
    return {title: EXPLANATIONS[column] for column, title in explained.items()}


def _curves_chart(comparison: Comparison) -> charts.Chart:
    """Returns the chart of both models' PGD accuracy against ε."""
    groups = comparison.groups_by_letter
    curves = {}
    for (letter, group), curve in zip(groups.items(), comparison.curves, strict=True):
        curves[f"{letter}: {group_plots.label(group.name, group_plots.SHORT_LABEL)}"] = curve
    return plots.epsilon_curves(curves, marked_epsilon=comparison.first.results[0].epsilon)


def _model_row(letter: str, run: Results) -> dict[str, str]:
    """Returns the cells, by header, that give a model's name, input size, parameters and speed."""
    assert run.profile and run.image_set
    num_parameters = run.profile.num_parameters
    return {
        "Model": f"{letter}: {run.info.without_paths().model}",
        "Input": " × ".join(map(str, run.image_set.shape[:2])),  # The height and the width.
        "Parameters": f"{num_parameters:,}" if num_parameters else "unknown",
        "ms for one image": f"{run.profile.latency_ms:.1f}",
        "Device": run.info.device,
    }


def _pictures_that_fool_one(first: Results, second: Results, rows: np.ndarray) -> list[Picture]:
    """Returns pictures that both models get right when clean, and only one gets wrong under PGD.

    Up to `MAX_PICTURES` that fool the first model are followed by as many that fool the second.

    Args:
        first: the results of one model, with their profile.
        second: those of the other model.
        rows: [2, images]: where each of the two has the test images that both have.
    """
    assert first.profile and second.profile
    counts = [len(first.profile.names), len(second.profile.names)]  # Only this many have pixels.
    fool_first: list[Picture] = []
    fool_second: list[Picture] = []
    for first_row, second_row in shared_images.among_first(rows, counts).T:
        first_is_right, first_withstands = _is_right_clean_and_attacked(first, first_row)
        second_is_right, second_withstands = _is_right_clean_and_attacked(second, second_row)
        if not (first_is_right and second_is_right) or first_withstands == second_withstands:
            continue
        pictures = fool_second if first_withstands else fool_first
        if len(pictures) < MAX_PICTURES:
            assert first.image_set
            label = first.class_names[first.image_set.labels[first_row]]
            views = [
                _attacked_view(first, first_row, first_withstands),
                _attacked_view(second, second_row, second_withstands),
            ]
            pictures.append(Picture(label, first.profile.names[first_row], views))
    return fool_first + fool_second


def _is_right_clean_and_attacked(run: Results, row: int) -> tuple[bool, bool]:
    """Returns whether the model is right on the test image in `row`: clean, and under PGD."""
    assert run.profile and run.image_set
    clean, attacked = run.profile.predictions[:, row] == run.image_set.labels[row]
    return bool(clean), bool(attacked)


def _attacked_view(run: Results, row: int, is_right: bool) -> View:
    """Returns the test image in `row` as PGD has changed it, with the model's answer."""
    assert run.profile
    url = charts.image_url(run.profile.pixels[ATTACKED, row] / 255)
    return View(url, run.class_names[run.profile.predictions[ATTACKED, row]], is_right)
