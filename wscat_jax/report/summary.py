"""Summarises one result, for the terminal and for the page: its conditions and its accuracies."""

from collections.abc import Sequence
from typing import NamedTuple

from tabulate import tabulate

from wscat_jax.report import robust_figure
from wscat_jax.report.text import TITLES, paragraphs, printable, titles
from wscat_jax.report.verdicts import verdict
from wscat_jax.results import Results, RunInfo, Scores
from wscat_jax.utils.numbers import format_epsilon

HEADERS = ("", "Accuracy %", "95% interval", "Images", "")


class Row(NamedTuple):
    """The cells of one row of the table of accuracies, in the order of `HEADERS`."""

    title: str
    accuracy: str
    interval: str
    num_images: str
    note: str


class Block(NamedTuple):
    """The rows that were measured on one sample of images. The first block's heading is empty."""

    heading: str
    rows: list[Row]


def as_text(results: Results) -> str:
    """Returns the summary for the terminal: the conditions, the table, the verdict and warnings."""
    heading_lines = [title(results), conditions(results)]
    if results.run:
        heading_lines += provenance(results.run)

    table_lines: list[Sequence[str]] = []
    for block in blocks(results):
        if block.heading:
            table_lines += [(), (block.heading,)]  # An empty line sets the heading off.
        table_lines += block.rows
    alignment = ("left", "right", "right", "right", "left")
    table = tabulate(table_lines, HEADERS, disable_numparse=True, colalign=alignment)

    warnings = [f"Warning: {printable(warning)}" for warning in results.warnings]
    texts = paragraphs([*robust_figure.explain(results), *verdict(results)])
    return "\n\n".join(["\n".join(heading_lines), table, *texts, *warnings])


def title(results: Results) -> str:
    """Returns the title of the summary, which is a question that names the model."""
    return f"How accurate is {results.run.model if results.run else 'the model'} under attack?"


def conditions(results: Results) -> str:
    """Returns a sentence that gives the training method, the data, the threat and the seed.

    The method of an external model is not known, and is left out.
    """
    info = results.run
    trained = f"trained with {info.method} and " if info and info.method != "external" else ""
    data = f" on the {info.dataset} data" if info else ""
    epsilon = results.identity.threat.describe()
    return f"It was {trained}attacked{data}, at epsilon {epsilon}, with seed {results.seed}."


def provenance(info: RunInfo) -> list[str]:
    """Returns a sentence for each fact about the run that a reader of its figures should know.

    These are the data and weights that the model has learnt from besides the run's own images, the
    images that were left out, and the way in which an external model was read.
    """
    left_out = info.left_out or {}
    notes = []
    if info.last_epoch:
        notes.append(
            f"This is the model of the last epoch, {info.last_epoch}. The run's own model is that "
            f"of epoch {info.best_epoch}."
        )
    if info.outside_data:
        notes.append(f"Outside data was used, through {info.outside_data}.")
    if info.num_views:
        notes.append(
            f"Besides its {info.num_labeled + info.num_unlabeled:,} images, the model trained on "
            f"{info.num_views:,} distorted views of them, which its teacher labelled."
        )
    if info.num_extra:
        notes.append(f"The model also trained on {info.num_extra:,} further labelled images.")
    if info.started_from:
        notes.append(f"The model started from the weights of {info.started_from}.")
    if info.own_epsilon is not None:
        notes.append(f"The run's own epsilon is {format_epsilon(info.own_epsilon)}.")
    if left_out.get("test"):
        notes.append(
            f"{left_out['test']} test images are not scored, since they were also trained on."
        )
    if left_out.get("training"):
        notes.append(f"{left_out['training']} copies of held-out images were not trained on.")
    if info.reading:
        notes += info.reading
    return notes


def blocks(results: Results) -> list[Block]:
    """Returns the table of accuracies, as a block for each sample of images, the largest first.

    The robust accuracy, if there is one, is the first row of the first block.
    """
    notes = _column_notes(results)
    table: list[Block] = []
    for sample in results.samples():
        heading = f"On the first {sample.size}:" if table else ""
        rows = [_row(sample, column, notes.get(column, "")) for column in titles(sample.accuracy)]
        table.append(Block(heading, rows))
    if results.worst_case:
        table[0].rows.insert(0, _row(results.worst_case, "robust", describe_robust(results)))
    return table


def describe_robust(results: Results) -> str:
    """Returns a note that says whether the robust accuracy is measured, estimated or a bound."""
    if results.eot_samples:
        if results.robust_kind == "measured":
            return "under the strongest attack, on fresh draws"
        return "an upper bound: AutoAttack (rand) has not taken all the images"
    if results.headline and results.robust_kind == "estimate":
        num_attacked = results.headline["num_in_sample"]
        num_survivors = results.headline["num_survivors"]
        return f"an estimate: AutoAttack took {num_attacked} of {num_survivors} survivors"
    if results.robust_kind == "measured":
        return "under every attack that has run"
    if results.headline and any(results.headline["sample_margins"]):
        return "an upper bound: AutoAttack's sample held no survivor"
    return "an upper bound, for lack of AutoAttack"


def describe_gate(results: Results) -> str:
    """Returns a sentence that says whether the results pass the gate of --fail-under, and why."""
    gate = results.gate
    assert gate
    epsilon = results.identity.threat.describe()
    outcome = "passes" if gate["passed"] else "fails"
    return f"At epsilon {epsilon}, the gate at {gate['threshold']:g}% {outcome}: {gate['reason']}."


def _column_notes(results: Results) -> dict[str, str]:
    """Returns the notes that the table shows beside the mean, AutoAttack and NRF, by column."""
    notes = {"mean": "harmonic, of Natural, FGSM, PGD, CW and AutoAttack"}
    stages = results.autoattack_stages
    if stages:
        steps = [f"{TITLES[member]} {accuracy:.2f}" for member, accuracy in stages.items()]
        if results.accuracy["autoattack"] < min(stages.values()):
            steps.append(f"the other attacks {results.accuracy['autoattack']:.2f}")
        notes["autoattack"] = "after " + ", ".join(steps)
    if results.nrf_distance is not None and results.nrf_distance > 0:
        notes["nrf"] = f"not bounded by epsilon; mean L2 distance {results.nrf_distance:.3f}"
    return notes


def _row(sample: Scores, column: str, note: str) -> Row:
    """Returns the table's row for one column of a sample's scores."""
    low, high = sample.interval[column]
    return Row(
        title=TITLES.get(column, column),
        accuracy=f"{sample.accuracy[column]:.2f}",
        interval=f"{low:.1f} to {high:.1f}",
        num_images=str(sample.size),
        note=note,
    )
