import csv
import dataclasses
import io
import re

import pytest

from tests.support import make_results, make_scores
from wscat_jax.report import latex
from wscat_jax.sweeps import paper, tables
from wscat_jax.sweeps.grouping import Group
from wscat_jax.sweeps.table_entries import Figure


def run(accuracy, num_images=10_000, epsilon=8 / 255, warnings=(), **info):
    return make_results({"natural": accuracy}, num_images, epsilon, info, warnings=warnings)


def group(*runs, **keys):
    return Group("", keys, runs)


def cells(*groups):
    return list(csv.DictReader(io.StringIO(tables.render(groups, "csv"))))


def test_seeds_are_averaged_above_the_papers_row():
    ours, theirs = cells(group(run(70), run(72), run(77)))
    assert (ours["Source"], ours["Natural"]) == ("3 runs", "73.00")
    assert (ours["Runs"], ours["Natural sd"]) == ("3", "3.61")
    assert (theirs["Source"], theirs["AutoAttack"]) == ("the paper", "52.23")
    assert theirs["AutoAttack sd"] == "0.06"
    assert "| 73.00 ± 3.61 " in tables.render([group(run(70), run(72), run(77))], "markdown")


def test_unlike_runs_are_told_apart_and_never_set_beside_the_paper():
    rows = cells(*(group(run(70, epsilon=0.1), **{"train.beta": b, "model": "x"}) for b in (0, 1)))
    assert [row["Settings"] for row in rows] == ["train.beta=0", "train.beta=1"]
    assert len(cells(group(run(70, num_labeled=40)))) == 1


def test_a_row_shows_the_data_that_it_used_and_its_epsilon():
    runs = (
        run(70, method="mart", outside_data="dinov2"),
        run(60, method="trades", uses_unlabeled=False),
    )
    rows = cells(*map(group, runs))
    assert [[row[name] for name in ("Labelled", "Unlabelled", "Outside data")] for row in rows] == [
        ["4000", "46000", "dinov2"],
        ["4000", "0", ""],
    ]
    assert "| 8/255 " in tables.render([group(runs[0])], "markdown")


def test_names_stay_text_in_every_format():
    runs = [group(run(70, dataset="=a_b|c&d"), run(72, dataset="=a_b|c&d"))]
    assert cells(*runs)[0]["Data"] == "'=a_b|c&d"
    assert r"=a_b\|c&d" in tables.render(runs, "markdown")
    tex = tables.render(runs, "latex")
    assert r"a\_b" in tex
    assert r"c\&d" in tex
    assert r"71.00 $\pm$ 1.41" in tex


def test_latex_has_the_best_of_like_rows_in_bold_and_only_signs_that_it_can_set():
    runs = run(70, method="[é]"), run(80, method="帽"), run(90, method="c", num_images=50)
    text = tables.render(list(map(group, runs)), "latex")
    assert re.findall(r"\\textbf{(.*?)}", text) == ["80.00"]
    assert r"{[}\'{e}]" in text and "(U+5E3D)" in text and text.isascii()
    assert "% Data: cifar10" in text


def test_a_long_latex_cell_is_wrapped_between_its_words():
    word = "data.path=" + 30 * "x"
    text = latex.table(["Settings"], [[f"{word} seed=1 *"]], [])
    assert rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{word}\\seed=1 {{*}}\end{{tabular}}" in text


def test_the_papers_figures_are_copied_right(shared):
    text = (shared / "paper-supplement.txt").read_text().replace(r"$\pm$", "±")
    lines = [line.split("\t") for line in text.splitlines()]
    printed = [line[2:] for line in lines if len(line) == 9][1:]
    for start in (n for n, line in enumerate(lines) if line[0] == "Methods"):
        printed += zip(*(line[1:] for line in lines[start + 1 : start + 7]), strict=True)
    rows = [paper.figures(row) for table in "1234" for row in paper.TABLES[table]]
    ours = [[str(Figure(*row[name])) for name in paper.COLUMNS if name in row] for row in rows]
    assert ours == [[cell for cell in row if cell != "-"] for row in printed]


def test_a_row_with_warnings_is_marked():
    warned = group(run(70, epsilon=1), run(72, epsilon=1, warnings=["Masked."]))
    runs = warned, group(run(9, method="other"))
    assert [row["Warnings"] for row in cells(*runs)] == ["Masked.", ""]
    for form in ("markdown", "latex"):
        lines = tables.render(runs, form).splitlines()
        assert ["71.00" in line for line in lines if "warning 1" in line] == [True]
        assert lines[-1].endswith("Warning 1: Masked.")


@pytest.mark.parametrize("table_format", tables.FORMATS)
def test_a_figure_that_is_known_to_be_false_is_not_shown(table_format):
    false = dataclasses.replace(run(77, epsilon=1, warnings=["Untrue."]), is_withheld=True)
    text = tables.render([group(run(77, epsilon=1), false)], table_format)
    assert "Untrue." in text and "77" not in text


def test_each_row_is_of_one_sample():
    same = make_scores({"natural": 90, "autoattack": 80}, 64)
    sizes = {"natural": 1000, "autoattack": 64}
    one = group(make_results({"natural": 70, "autoattack": 80}, sizes, 1, same_images=same))
    rows = tables.render([one], "markdown").replace(" ", "").splitlines()[2:]
    assert [row.split("|")[-4:-1] for row in rows] == [
        ["1000", "70.00", ""],
        ["64", "90.00", "80.00"],
    ]
    (row,) = cells(one)
    names = "Images", "Natural", "Slow images", "Natural on slow images", "AutoAttack"
    assert [float(row[name]) for name in names] == [1000, 70, 64, 90, 80]
