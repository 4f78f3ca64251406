"""The parts of a page that show two models themselves: their cost, curves and mistakes."""

from typing import Any

import numpy as np

from wscat_jax.attacks.registry import ATTACKS
from wscat_jax.attacks.threat import Threat
from wscat_jax.report import plots
from wscat_jax.report.text import TITLES, titles
from wscat_jax.results import Results
from wscat_jax.sweeps import group_plots
from wscat_jax.sweeps.groups import Comparison
from wscat_jax.utils.numbers import format_epsilon

MAX_PICTURES = 6  # For each of the two models.
EXPLANATIONS = {
    "robust": "is the share that withstands every attack. From a sample, it is an estimate.",
    "natural": "is the accuracy on the images as they are.",
    **{name: attack.explanation for name, attack in ATTACKS.items()},
}


def parts(comparison: Comparison) -> dict[str, Any]:
    """Of each group's first run. Results without a profile get only the explanations."""
    pair = comparison.first.results[0], comparison.second.results[0]
    shown = {diff.column for diff in comparison.differences}
    shown |= {"pgd"} if comparison.curves else set()
    found: dict[str, Any] = {
        "threat": _explain(pair[0].identity.threat),
        "attacks": {TITLES[name]: EXPLANATIONS[name] for name in titles(shown & {*EXPLANATIONS})},
    }
    if all(run.profile for run in pair):
        found["models"] = list(map(_model_row, "AB", pair))
        found["pictures"] = _disagreements(pair, comparison.rows)
    if comparison.curves:
        curves = {
            f"{letter}: {group_plots.label(group.name, 40)}": curve
            for letter, group, curve in zip("AB", comparison[:2], comparison.curves, strict=True)
        }
        found["curves"] = plots.epsilon_curves(curves, pair[0].epsilon)
        found["num_curve_images"] = comparison.curves[0]["num_images"]
    return found


def _explain(threat: Threat) -> str:
    limit = f"each pixel by at most {255 * threat.epsilon:.3g} of its 255 levels"
    if threat.norm == "l2":
        limit = "an image by at most that Euclidean length, with its pixels in [0, 1]"
    return (
        f"ε = {format_epsilon(threat.epsilon)} means that an attacker, who knows the model, may "
        f"change {limit}. That is measured at each model's own input size."
    )


def _model_row(letter: str, run: Results) -> dict[str, str]:
    assert run.profile and run.image_set
    return {
        "Model": f"{letter}: {run.info.without_paths().model}",
        "Input": " × ".join(map(str, run.image_set.shape[:2])),
        "Parameters": f"{run.profile.num_parameters:,}"
        if run.profile.num_parameters
        else "unknown",
        "ms for one image": f"{run.profile.latency_ms:.1f}",
        "Device": run.info.device,
    }


def _disagreements(pair: tuple[Results, Results], rows: np.ndarray) -> list[dict[str, Any]]:
    """The pictures that both get right when clean, and that PGD makes one of them get wrong."""
    profiles = [run.profile for run in pair if run.profile]
    labels = [run.image_set.labels for run in pair if run.image_set]
    found: dict[str, list[dict[str, Any]]] = {"A": [], "B": []}
    for places in rows.T[np.all([len(profile.names) for profile in profiles] > rows.T, axis=1)]:
        each = list(zip(pair, profiles, labels, places, strict=True))
        clean, attacked = np.transpose([p.predictions[:, n] == y[n] for _, p, y, n in each])
        fooled = found["AB"[attacked.argmin()]]
        if clean.all() and attacked.sum() == 1 and len(fooled) < MAX_PICTURES:
            views = [
                {
                    "url": plots.image_url(profile.pixels[1, row] / 255),
                    "prediction": run.class_names[profile.predictions[1, row]],
                    "is_right": is_right,
                }
                for (run, profile, _, row), is_right in zip(each, attacked, strict=True)
            ]
            label = pair[0].class_names[labels[0][places[0]]]
            fooled.append({"label": label, "file": profiles[0].names[places[0]], "views": views})
    return found["A"] + found["B"]
