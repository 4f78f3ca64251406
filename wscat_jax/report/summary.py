"""One run's table of accuracies, for the terminal and for the page."""

import textwrap
from collections.abc import Collection, Mapping
from typing import Any

from tabulate import tabulate

TITLES = {
    "natural": "Natural",
    "fgsm": "FGSM",
    "pgd": "PGD",
    "cw": "CW",
    "apgd_ce": "APGD-CE",
    "apgd_targeted": "APGD-T",
    "fab_targeted": "FAB-T",
    "square": "Square",
    "autoattack": "AutoAttack",
    "mean": "Mean",
    "nrf": "NRF",
}
HEADERS = ("", "Accuracy %", "95% interval", "Images", "")


def headline(results: Mapping[str, Any]) -> str:
    return (
        f"{results['method']}, {results['model']} on {results['dataset']}, "
        f"epsilon {results['epsilon']:.4g}, seed {results['seed']}"
    )


def provenance(results: Mapping[str, Any]) -> list[str]:
    """What the model has learnt from, besides the run's own images."""
    notes = {
        "outside_data": "Outside data was used, through the pretrained teacher {}.",
        "started_from": "It started from the weights of {}.",
    }
    return [note.format(results[key]) for key, note in notes.items() if key in results]


def rows(results: Mapping[str, Any]) -> list[tuple[str, ...]]:
    notes = {"mean": "harmonic, of Natural, FGSM, PGD, CW and AutoAttack"}
    if stages := results.get("autoattack_stages"):
        notes["autoattack"] = "after " + ", ".join(
            f"{TITLES[k]} {v:.2f}" for k, v in stages.items()
        )
    if distance := results.get("nrf_distance"):
        notes["nrf"] = f"not bounded by epsilon; mean L2 distance {distance:.3f}"
    return [
        (
            title,
            f"{results['accuracy'][name]:.2f}",
            "{:.1f} to {:.1f}".format(*results["interval"][name]),
            str(results["num_images"][name]),
            notes.get(name, ""),
        )
        for name, title in titles(results["accuracy"]).items()
    ]


def titles(columns: Collection[str]) -> dict[str, str]:
    """In the order of `TITLES`. A column that has no title there goes by its name, at the end."""
    return {name: TITLES.get(name, name) for name in (*TITLES, *columns) if name in columns}


def as_text(results: Mapping[str, Any]) -> str:
    alignment = ("left", "right", "right", "right", "left")
    table = tabulate(rows(results), HEADERS, disable_numparse=True, colalign=alignment)
    warnings = [f"Warning: {warning}" for warning in results["warnings"]]
    verdict = [
        textwrap.fill(text, 100, break_on_hyphens=False) for text in results.get("verdict", ())
    ]
    return "\n\n".join(
        ["\n".join([headline(results), *provenance(results)]), table, *verdict, *warnings]
    )
