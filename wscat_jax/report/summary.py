"""One result's table of accuracies, for the terminal and for the page."""

from tabulate import tabulate

from wscat_jax.report.text import TITLES, paragraphs, printable, titles
from wscat_jax.report.verdicts import verdict
from wscat_jax.results import Results, RunInfo, Scores
from wscat_jax.utils.numbers import format_epsilon

HEADERS = ("", "Accuracy %", "95% interval", "Images", "")


def title(results: Results) -> str:
    return f"How accurate is {results.run.model if results.run else 'the model'} under attack?"


def conditions(results: Results) -> str:
    """One sentence on what was measured. How an external model was trained is not known."""
    run = results.run
    trained = f"trained with {run.method} and " if run and run.method != "external" else ""
    data = f" on the {run.dataset} data" if run else ""
    epsilon = results.identity.threat.describe()
    return f"It was {trained}attacked{data}, at epsilon {epsilon}, with seed {results.seed}."


def provenance(run: RunInfo) -> list[str]:
    """What the model has learnt from besides the run's own images, or how it was read."""
    own_epsilon = None if run.own_epsilon is None else format_epsilon(run.own_epsilon)
    left_out = run.left_out or {}
    notes = {
        "Outside data was used, through {}.": run.outside_data,
        "It also trained on {:,} further labelled images.": run.num_extra,
        "It started from the weights of {}.": run.started_from,
        "The run's own epsilon is {}.": own_epsilon,
        "{} test images are not scored, since they were also trained on.": left_out.get("test"),
        "{} copies of held-out images were not trained on.": left_out.get("training"),
    }
    return [*(note.format(value) for note, value in notes.items() if value), *(run.reading or ())]


def blocks(results: Results) -> list[tuple[str, list[tuple[str, ...]]]]:
    """The table's rows for each sample, with a title for the smaller one."""
    notes = {"mean": "harmonic, of Natural, FGSM, PGD, CW and AutoAttack"}
    if stages := results.autoattack_stages:
        after = {TITLES[member]: percent for member, percent in stages.items()}
        if results.accuracy["autoattack"] < min(stages.values()):
            after["the other attacks"] = results.accuracy["autoattack"]
        notes["autoattack"] = "after " + ", ".join(f"{k} {v:.2f}" for k, v in after.items())
    if (results.nrf_distance or 0) > 0:
        notes["nrf"] = f"not bounded by epsilon; mean L2 distance {results.nrf_distance:.3f}"

    def row(sample: Scores, name: str) -> tuple[str, ...]:
        interval = "{:.1f} to {:.1f}".format(*sample.interval[name])
        accuracy, heading = f"{sample.accuracy[name]:.2f}", TITLES.get(name, name)
        return heading, accuracy, interval, str(sample.size), notes.get(name, "")

    found = [
        (
            f"On the first {sample.size}:" if number else "",
            [row(sample, name) for name in titles(sample.accuracy)],
        )
        for number, sample in enumerate(results.samples())
    ]
    if results.worst_case:
        notes["robust"] = describe_robust(results)
        found[0][1].insert(0, row(results.worst_case, "robust"))
    return found


def describe_robust(results: Results) -> str:
    if results.headline and results.robust_kind == "estimate":
        attacked, total = results.headline["num_in_sample"], results.headline["num_survivors"]
        return f"an estimate: AutoAttack took {attacked} of {total} survivors"
    if results.robust_kind == "measured":
        return "under every attack that has run"
    if results.headline and any(results.headline["sample_margins"]):
        return "an upper bound: AutoAttack's sample held no survivor"
    return "an upper bound, for lack of AutoAttack"


def as_text(results: Results) -> str:
    alignment = ("left", "right", "right", "right", "left")
    lines = [row for name, rows in blocks(results) for row in [(), (name,)] * bool(name) + rows]
    table = tabulate(lines, HEADERS, disable_numparse=True, colalign=alignment)
    notes = provenance(results.run) if results.run else ()
    heading = "\n".join([title(results), conditions(results), *notes])
    warnings = [f"Warning: {printable(warning)}" for warning in results.warnings]
    return "\n\n".join([heading, table, *paragraphs(verdict(results)), *warnings])
