"""One model's results at several radii, as a table and as a page with their curve."""

from collections.abc import Sequence

from wscat_jax.attacks.registry import bounded
from wscat_jax.report import page, plots, tables
from wscat_jax.report.text import join_names, titles
from wscat_jax.results import EpsilonCurve, Results


def as_text(results: Sequence[Results], form: str) -> str:
    return tables.layout(_rows(results, form), form, [_explanation(results[0])])


def render(results: Sequence[Results]) -> str:
    worst = [(run.epsilon, run.worst_case) for run in results if run.worst_case]
    curve = EpsilonCurve(
        num_images=worst[0][1].size,
        epsilon=[epsilon for epsilon, _ in worst],
        pgd=[scores.accuracy["robust"] for _, scores in worst],
    )
    return page.fill(
        "radii.html",
        title=f"How accurate is {results[0].info.model} as the attack grows?",
        explanation=_explanation(results[0]),
        warnings=dict.fromkeys(warning for run in results for warning in run.warnings),
        curve=plots.epsilon_curves(
            {"Robust": curve},
            None,
            "accuracy",
            {"Robust": [s.interval["robust"] for _, s in worst]},
        ),
        rows=_rows(results, "html"),
    )


def _explanation(results: Results) -> str:
    attacks = join_names([*titles(bounded(results.accuracy)).values()])
    return (
        f"An image counts as robust if it is classified correctly both clean and under {attacks}."
    )


def _rows(results: Sequence[Results], form: str) -> list[dict[str, str]]:
    rows = []
    for run in results:
        scores = run.worst_case
        assert scores
        low, high = (f"{end:.2f}" for end in scores.interval["robust"])
        threat, is_csv = run.identity.threat, form == "csv"
        rows.append(
            {
                "Epsilon": str(threat.epsilon) if is_csv else threat.describe(),
                "Norm": threat.norm * is_csv,
                "Images": str(scores.size),
                "Natural": f"{scores.accuracy['natural']:.2f}",
                "Robust": f"{scores.accuracy['robust']:.2f}",
                **({"Low": low, "High": high} if is_csv else {"95% interval": f"{low} to {high}"}),
                "Robust is": run.robust_kind,
            }
        )
    return [{header: cell for header, cell in row.items() if cell} for row in rows]
