"""Presents one model's results at several radii, as a table and as a page with their curve."""

from collections.abc import Sequence

from wscat_jax.attacks.registry import bounded_names
from wscat_jax.report import charts, page, plots, tables
from wscat_jax.report.text import join_names, titles
from wscat_jax.results import EpsilonCurve, Results, Scores


def as_text(results_by_radius: Sequence[Results], table_format: str) -> str:
    """Returns a table with a row for each radius, as "markdown", "csv" or "latex"."""
    rows = [_row(results, for_csv=table_format == "csv") for results in results_by_radius]
    return tables.layout(rows, table_format, notes=[_explain_robust(results_by_radius[0])])


def render(results_by_radius: Sequence[Results]) -> str:
    """Returns the HTML page with the curve and the table of the robust accuracy by radius."""
    first = results_by_radius[0]
    warnings: list[str] = []
    for results in results_by_radius:
        warnings += results.warnings
    return page.fill(
        "radii.html",
        title=f"How accurate is {first.info.model} as the attack grows?",
        explanation=_explain_robust(first),
        warnings=list(dict.fromkeys(warnings)),
        curve=_robust_curve(results_by_radius),
        rows=[_row(results, for_csv=False) for results in results_by_radius],
    )


def _robust_curve(results_by_radius: Sequence[Results]) -> charts.Chart:
    """Returns the chart of the robust accuracy against the radius, in the band of its intervals."""
    worst_cases = [_worst_case(results) for results in results_by_radius]
    curve = EpsilonCurve(
        num_images=worst_cases[0].size,
        epsilon=[results.epsilon for results in results_by_radius],
        pgd=[scores.accuracy["robust"] for scores in worst_cases],  # The chart draws this field.
    )
    band = [scores.interval["robust"] for scores in worst_cases]
    return plots.epsilon_curves(
        {"Robust": curve}, marked_epsilon=None, quantity="accuracy", bands={"Robust": band}
    )


def _explain_robust(results: Results) -> str:
    """Returns a sentence that names the attacks which an image must withstand to be robust."""
    attacks = join_names(list(titles(bounded_names(results.accuracy)).values()))
    return (
        f"An image counts as robust if it is classified correctly both clean and under {attacks}."
    )


def _row(results: Results, for_csv: bool) -> dict[str, str]:
    """Returns the cells of one radius, by header. For CSV, no cell holds more than one value."""
    scores = _worst_case(results)
    threat = results.identity.threat
    low, high = scores.interval["robust"]
    if for_csv:
        threat_cells = {"Epsilon": str(threat.epsilon), "Norm": threat.norm}
        interval_cells = {"Low": f"{low:.2f}", "High": f"{high:.2f}"}
    else:
        threat_cells = {"Epsilon": threat.describe()}
        interval_cells = {"95% interval": f"{low:.2f} to {high:.2f}"}
    return {
        **threat_cells,
        "Images": str(scores.size),
        "Natural": f"{scores.accuracy['natural']:.2f}",
        "Robust": f"{scores.accuracy['robust']:.2f}",
        **interval_cells,
        "Robust is": results.robust_kind,
    }


def _worst_case(results: Results) -> Scores:
    """Returns the scores under all attacks together, which every point of a curve has."""
    assert results.worst_case
    return results.worst_case
