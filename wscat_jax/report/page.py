"""`report.html`: one self-contained page for a result."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from wscat_jax.report import plots, summary, verdicts
from wscat_jax.report.text import printable
from wscat_jax.results import Results

NUM_PICTURES = 12


def render(
    results: Results,
    history: Sequence[Mapping[str, Any]] = (),
    pseudo_label_probs: np.ndarray | None = None,
) -> str:
    """`history` has the epochs of training. The `results` must have their `report_images`."""
    names, shown = list(map(printable, results.class_names)), results.report_images
    assert shown and results.epsilon_curve and results.by_confidence
    pictures = [
        {
            "label": names[label],
            "file": shown.names[n],
            "views": [
                {
                    "url": plots.image_url(images[n]),
                    "prediction": names[logits[n].argmax()],
                    "is_right": logits[n].argmax() == label,
                }
                for images, logits in zip(shown.images, shown.logits, strict=True)
            ],
        }
        for n, label in enumerate(shown.labels[: min(NUM_PICTURES, len(shown.names))])
    ]
    return fill(
        "page.html",
        results=results,
        run=results.run,
        title=summary.title(results),
        conditions=summary.conditions(results),
        provenance=results.run and summary.provenance(results.run),
        verdict=verdicts.verdict(results),
        headers=summary.HEADERS,
        blocks=summary.blocks(results),
        pictures=pictures,
        learning_curves=history and plots.learning_curves(history),
        epsilon_curve=plots.epsilon_curves({"PGD": results.epsilon_curve}, results.epsilon),
        per_class=plots.per_class(results, names),
        confusion=plots.confusion(shown.confusion, names),
        by_confidence=plots.by_confidence(results.by_confidence),
        embeddings=len(shown.features) and plots.embeddings(shown.features, shown.labels, names),
        pseudo_labels=pseudo_label_probs is not None
        and plots.pseudo_labels(pseudo_label_probs, names),
    )


def fill(template: str, **values: Any) -> str:
    """Whatever a user has named stays text."""
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) in (str, np.str_) else value,
    )
    return pages.get_template(template).render(values)
