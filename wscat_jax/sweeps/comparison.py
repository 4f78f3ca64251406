"""Groups of runs side by side: their differences as a table, in words, and on a page."""

from collections.abc import Mapping, Sequence
from typing import Any

from wscat_jax.report import page
from wscat_jax.report.text import join_names, paragraphs
from wscat_jax.sweeps import group_plots, side_by_side, tables
from wscat_jax.sweeps.groups import Comparison, Group, varying_keys
from wscat_jax.utils.keys import format_value

CHARTS = "overview", "differences", "curves"
VERDICTS = {1: "B is better", 0: "within the noise", -1: "B is worse"}
UNLIKE_SIZES = (
    "There is no verdict under attack: the models take images of different sizes, and one L2 "
    "radius changes each pixel of a larger image less."
)


def as_text(comparison: Comparison, form: str) -> str:
    table = tables.layout(
        _rows(comparison, form), form, [*_conclusion(comparison), *_warnings(comparison)]
    )
    return (
        "\n\n".join([*paragraphs(_introduction(comparison)), table])
        if form == "markdown"
        else table
    )


def render(page_parts: Mapping[str, Any]) -> str:
    """One page that needs no other file."""
    return page.fill("comparison.html", title="Runs side by side", **page_parts)


def parts(groups: Sequence[Group], comparisons: Sequence[Comparison]) -> dict[str, Any]:
    """What the page shows. Those named in `CHARTS` are its plots."""
    sections = [
        {
            "title": f"{comparison.second.name} against {comparison.first.name}",
            "introduction": _introduction(comparison),
            "rows": _rows(comparison, "html"),
            "words": _conclusion(comparison),
        }
        for comparison in comparisons
    ]
    warned: dict[str, list[str]] = {}
    for group in groups:
        for warning in group.warnings:
            warned.setdefault(warning, []).append(group.name)
    return dict(
        warnings=[f"For {join_names(names)}: {warning}" for warning, names in warned.items()],
        overview=group_plots.overview(groups),
        differences=comparisons and group_plots.differences(comparisons),
        sections=sections,
        **(side_by_side.parts(comparisons[0]) if len(groups) == 2 and comparisons else {}),
    )


def _rows(comparison: Comparison, form: str) -> list[dict[str, str]]:
    rows = []
    for diff in comparison.differences:
        ends = {"Low": f"{diff.low:.2f}", "High": f"{diff.high:.2f}"}
        rows.append(
            {
                "Accuracy %": diff.title,
                "Images": str(diff.num_images),
                "A": f"{diff.first:.2f}",
                "B": f"{diff.second:.2f}",
                "B - A": f"{diff.second - diff.first:+.2f}",
                **(ends if form == "csv" else {"95% interval": " to ".join(ends.values())}),
                "Verdict": VERDICTS[diff.sign] if diff.is_comparable else "none",
            }
        )
    return rows


def _introduction(comparison: Comparison) -> list[str]:
    lines = [
        f"{letter} is {group.name}, with seed{'s' * (len(group.seeds) > 1)} "
        f"{', '.join(map(str, group.seeds))}."
        for letter, group in zip("AB", comparison[:2], strict=True)
    ]
    configs = comparison.first.keys, comparison.second.keys
    is_audit = [bool(keys.get("weights")) for keys in configs]
    # The training keys of an audit say nothing of its model.
    telling = ["method", "model", *["weights"] * all(is_audit)] if any(is_audit) else None
    unlike = [
        f"{name} ({' and '.join(format_value(name, keys.get(name)) or 'none' for keys in configs)})"
        for name in varying_keys(configs)
        if telling is None or name in telling
    ]
    lines.append(f"They differ in {', '.join(unlike)}." if unlike else "Their config is the same.")
    return [" ".join(lines)]


def _conclusion(comparison: Comparison) -> list[str]:
    """Each column is judged on its largest sample."""
    columns = [diff for diff in comparison.on_most_images() if diff.is_comparable]
    sentences = [UNLIKE_SIZES] * (len(columns) < len(comparison.on_most_images()))
    counts = [len(group.seeds) for group in (comparison.first, comparison.second)]
    noise = "noise" if min(counts) > 1 else "the test images' noise"
    for sign, word in ((1, "better"), (-1, "worse")):
        if titles := [diff.title for diff in columns if diff.sign == sign]:
            sentences.append(f"B is {word} than A by more than {noise} in {join_names(titles)}.")
    if unclear := [diff for diff in columns if not diff.sign]:
        reach = max(max(-diff.low, diff.high) for diff in unclear)
        sentences.append(
            f"In {join_names([diff.title for diff in unclear])} the difference is within the "
            f"noise. That does not rule out one of up to {reach:.1f} points."
        )
    if min(counts) == 1:
        lone = " and ".join(
            letter for letter, count in zip("AB", counts, strict=True) if count == 1
        )
        sentences.append(
            f"With one run of {lone}, the intervals cover the test images but not the luck of that "
            "training, so they say nothing of its config. For that, give several seeds."
        )
    else:
        seeds = f"{counts[0]} paired seeds" if comparison.paired else "the seeds, which do not pair"
        sentences.append(f"The intervals cover the test images, and {seeds}.")
    return [" ".join(sentences)]


def _warnings(comparison: Comparison) -> list[str]:
    return [
        f"Warning for {letter}: {warning}"
        for letter, group in zip("AB", comparison[:2], strict=True)
        for warning in group.warnings
    ]
