"""Renders `report.html`, the page of one result, which needs no other file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from wscat_jax.report import charts, plots, robust_figure, summary, verdicts
from wscat_jax.report.text import printable
from wscat_jax.results import ReportImages, Results

NUM_PICTURES = 12


class View(NamedTuple):
    """One version of a test image, as a data URL, with the class that a model answers for it."""

    url: str
    prediction: str
    is_right: bool


class Picture(NamedTuple):
    """One entry of a page's gallery: a test image's true class, its file, and two views of it."""

    label: str
    file: str
    views: Sequence[View]


def render(
    results: Results,
    history: Sequence[Mapping[str, Any]] = (),
    pseudo_label_probs: np.ndarray | None = None,
) -> str:
    """Returns the HTML of the report.

    Args:
        results: the results of an evaluation, which must still have their `report_images`.
        history: the metrics of each epoch of training. Without any, there are no learning curves.
        pseudo_label_probs: [N, K], the teacher's probabilities, if the run has pseudo-labels.
    """
    class_names = [printable(name) for name in results.class_names]
    sample = results.report_images
    assert sample and results.by_confidence

    epsilon_curve = None
    if results.epsilon_curve:
        epsilon_curve = plots.epsilon_curves({"PGD": results.epsilon_curve}, results.epsilon)
    embeddings = None
    if len(sample.features):
        embeddings = plots.embeddings(sample.features, sample.labels, class_names)
    pseudo_labels = None
    if pseudo_label_probs is not None:
        pseudo_labels = plots.pseudo_labels(pseudo_label_probs, class_names)
    return fill(
        "page.html",
        results=results,
        run=results.run,
        title=summary.title(results),
        conditions=summary.conditions(results),
        provenance=summary.provenance(results.run) if results.run else [],
        verdict=verdicts.verdict(results),
        headers=summary.HEADERS,
        blocks=summary.blocks(results),
        explanations=robust_figure.explain(results),
        are_images=sample.images[0].ndim == 4,
        pictures=_pictures(sample, class_names),
        learning_curves=plots.learning_curves(history) if history else None,
        epsilon_curve=epsilon_curve,
        per_class=plots.per_class(results, class_names),
        confusion=plots.confusion(sample.confusion, class_names),
        by_confidence=plots.by_confidence(results.by_confidence),
        embeddings=embeddings,
        pseudo_labels=pseudo_labels,
    )


def fill(template: str, **values: Any) -> str:
    """Returns the HTML of the template of this name, with the `values` filled in.

    Every text is escaped, so a name that a user has chosen can never become markup.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        finalize=_printable_if_text,
    )
    return environment.get_template(template).render(values)


def _printable_if_text(value: Any) -> Any:
    """Returns a plain text with its control characters escaped, and any other value as it is."""
    # The exact type is tested, since the HTML that a macro returns is a subclass of `str`.
    return printable(value) if type(value) in (str, np.str_) else value


def _pictures(sample: ReportImages, class_names: Sequence[str]) -> list[Picture]:
    """Returns the gallery of the first test images, each one clean and under PGD."""
    num_pictures = min(NUM_PICTURES, len(sample.names))
    pictures = []
    for row, label in enumerate(sample.labels[:num_pictures]):
        views = []
        for images, logits in zip(sample.images, sample.logits, strict=True):
            predicted = logits[row].argmax()
            url = charts.image_url(images[row])
            views.append(View(url, class_names[predicted], is_right=predicted == label))
        pictures.append(Picture(class_names[label], sample.names[row], views))
    return pictures
