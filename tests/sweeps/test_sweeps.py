"""Sweeps, and comparing their runs."""

import csv
import io
import shutil
from unittest import mock

import numpy as np
import pytest

from launch import flags, main
from tests.support import assert_same_run, digits_arrays, epochs, read_results, read_settings
from wscat_jax import config as configuration
from wscat_jax.pipeline import teacher_cache
from wscat_jax.pipeline.request import Request
from wscat_jax.report import page
from wscat_jax.sweeps import comparison, named_sweeps, runner, variations
from wscat_jax.utils import files
from wscat_jax.utils.errors import PartlyDone, UserError
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.slow
def test_a_sweep_shares_its_teacher_and_resumes(unbroken, tiny_flags, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "render", lambda *args: "")
    shutil.copytree(unbroken, tmp_path / "earlier/seed1")
    command = ["sweep", f"--workdir={tmp_path}", *tiny_flags, "--seeds=1", "--format=csv"]
    command += ["--grid=train.later_margin=0,1/2"]
    printed = main.run(command)
    first = tmp_path / "train.later_margin=0/seed1"
    assert epochs(first) == [epoch for epoch in epochs(unbroken) if epoch["stage"] == "student"]
    shutil.copy(unbroken / "metrics.jsonl", first)
    assert_same_run(first, unbroken)
    rows = table(printed)
    assert [float(row["train.later_margin"]) for row in rows] == [0, 0.5]
    assert float(rows[0]["CW"]) == round(read_results(unbroken)["accuracy"]["cw"], 2)
    assert (tmp_path / "sweep.csv").read_text() == f"{printed}\n"
    assert (tmp_path / "sweep.html").read_text().count('class="chart"') == 3
    assert [path.read_bytes()[:4] for path in tmp_path.glob("sweep_*.pdf")] == [b"%PDF"] * 3
    monkeypatch.setattr(runner, "train_and_evaluate", None)
    assert main.run(command) == printed
    with pytest.raises(UserError, match=r"beta is 0\.05 there"):
        main.run([*command, "--config.train.beta=1"])


def test_a_finished_sweep_notices_changed_images(finished, tiny_flags, tmp_path, no_report):
    workdir, arrays = shutil.move(finished, tmp_path / "seed1"), digits_arrays()
    command = ["sweep", f"--workdir={tmp_path}", *tiny_flags, "--seeds=1", "--format=csv"]
    command += [f"--config.data.path={tmp_path / 'data.npz'}"]
    accuracies = []
    for change in ({}, {"y_test": (arrays["y_test"] + 1) % 10}):
        np.savez(tmp_path / "data.npz", **arrays | change)
        (row,) = table(main.run(command))
        accuracies.append(float(row["Natural"]))
    assert (
        accuracies[0]
        > 2 * accuracies[1]
        == 2 * round(read_results(workdir)["accuracy"]["natural"], 2)
    )
    np.savez(tmp_path / "data.npz", **arrays | {"x_train": 255 - arrays["x_train"]})
    with pytest.raises(UserError, match="training data differs"):
        main.run(command)


@pytest.mark.parametrize(
    ("change", "is_shared"),
    [
        ({"train.beta": 1.0, "epsilon": 0.1, "train.epochs": 9, "train.soft_labels": True}, True),
        ({"method": "wscat_self", "eval.num_images": 5, "train.learning_rate": 1.0}, True),
        ({"train.schedule": "step", "train.ema_decay": 0.0}, True),
        ({"method": "rst"}, False),
        *(({name: 2}, False) for name in ("seed", "teacher.epochs", "train.batch_size")),
        *(({name: 0.3}, False) for name in ("train.label_smoothing", "train.weight_decay")),
        ({"model": "wrn-10-1"}, False),
        ({"data.flip": True}, False),
    ],
)
def test_only_an_equal_teacher_is_shared(change, is_shared, unbroken):
    stored = open_run(Workdir(unbroken)).config
    keys = configuration.update(configuration.from_stored(stored.config), change)
    settings = configuration.freeze(keys)
    assert bool(teacher_cache.find_labels(settings, stored, [unbroken])) == is_shared
    assert not teacher_cache.find_labels(settings, stored._replace(data="other data"), [unbroken])
    assert not teacher_cache.find_labels(settings, stored._replace(first_format=3), [unbroken])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--grid=train.bta=0,1", "Did you mean 'train.beta'"),
        ("--grid=train.beta", "has no values"),
        ("--grid=train.beta=0,x", "must be of type float"),
        ("--grid=train.beta=0,-1", "not negative"),
        ("--grid=seed=1,2", "--seeds"),
        ("--grid=train.beta=0 --config.train.beta=1", "given twice"),
        ("--seeds=1,-1", "not negative"),
        ("--grid=train.beta=0,1 --task=0", "numbered 1 to 6"),
        ("--grid=train.beta=0,1 --task=7", "numbered 1 to 6"),
        (f"--grid=train.epochs={'1,' * 400}1", "1,203 runs"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes_in_a_sweep_are_refused_before_any_run(arguments, message, tmp_path):
    with pytest.raises(UserError, match=message):
        main.run(["sweep", "--config=digits", f"--workdir={tmp_path}", *arguments.split()])
    assert not list(tmp_path.iterdir())


def test_values_may_hold_commas_and_name_any_folder():
    assert flags.grid(["data.mean=0,0;1,1"], {}) == {"data.mean": [(0, 0), (1, 1)]}
    request = Request(configuration.defaults(), {})
    grid = {"data.path": ["../" * 99 + end for end in "ab"]}
    names = {variation.folder for variation in variations.from_grid(grid, request, num_seeds=1)}
    assert len(names) == 2
    assert all("/" not in name and len(name) < 200 for name in names)


def pretend(unbroken, directory, settings, correct=None):
    """A copy of the tiny run, as if it had other settings, and were right on `correct` images."""
    shutil.copytree(unbroken, directory, ignore=shutil.ignore_patterns("checkpoints", "*.html"))
    workdir = Workdir(directory)
    files.write_json(
        workdir.config,
        files.read_json(workdir.config) | {"config": configuration.as_stored(settings)},
    )
    facts = {
        "seed": settings.seed,
        "method": settings.method,
        "epsilon": settings.epsilon,
    }
    results = read_results(directory) | facts
    results["identity"]["threat"]["epsilon"] = settings.epsilon
    files.write_json(workdir.results, results)
    if correct is not None:
        arrays = files.read_arrays(workdir.outcomes) | {"correct_natural": np.arange(101) < 90}
        del arrays["correct_pgd"]
        arrays |= dict.fromkeys(("correct_cw", "robust"), np.arange(101) < correct)
        files.write_arrays(workdir.outcomes, arrays)


@pytest.mark.parametrize(
    ("runs", "counts"),
    [
        ([(1, ""), (1, ""), (2, "")], ["2"]),  # A copy.
        ([(1, "a.npz"), (2, "b.npz")], ["2"]),
        ([(1, "a.npz"), (1, "b.npz")], ["1", "1"]),
        ([(1, "a.npz"), (2, "a.npz"), (1, "b.npz"), (2, "b.npz"), (3, "")], ["2", "2", "1"]),
    ],
)
def test_a_row_holds_runs_that_differ_in_their_seed_alone(runs, counts, unbroken, tmp_path):
    base = read_settings(unbroken)
    for number, (seed, path) in enumerate(runs):
        values = {"seed": seed, "data.pseudo_labels": path}
        pretend(unbroken, tmp_path / str(number), base.updated(values))
    assert [
        row["Runs"] for row in table(main.run(["tables", str(tmp_path), "--format=csv"]))
    ] == counts


def test_runs_under_other_attacks_get_their_own_rows(unbroken, finished, no_report):
    main.run(["evaluate", f"--workdir={finished}", "--config.eval.attacks=pgd"])
    rows = table(main.run(["tables", str(unbroken), str(finished), "--format=csv"]))
    assert [(row["Runs"], row["eval.attacks"]) for row in rows] == [("1", "cw,pgd"), ("1", "pgd")]
    main.run(["evaluate", f"--workdir={finished}", "--config.eval.num_images=20"])
    rows = table(main.run(["tables", str(unbroken), str(finished), "--format=csv"]))
    assert [(row["Runs"], row["Images"]) for row in rows] == [("1", "101"), ("1", "20")]


@pytest.mark.slow
def test_reproduce_skips_finished_runs(unbroken, tiny_flags, tmp_path, monkeypatch):
    train = mock.Mock(
        side_effect=lambda settings, root, *_, **__: pretend(unbroken, root, settings)
    )
    monkeypatch.setattr(runner, "train_and_evaluate", train)
    monkeypatch.setattr(comparison, "render", lambda *args: "")
    command = ["reproduce", "digits", f"--workdir={tmp_path}", *tiny_flags[1:]]
    main.run([*command, "--seeds=1"])
    rows = table(main.run([*command, "--seeds=1,2", "--format=csv"]))
    assert len({call.args[1] for call in train.call_args_list}) == train.call_count == 26
    assert [(row["Runs"], float(row["PGD sd"])) for row in rows] == [("2", 0)] * 13
    assert (tmp_path / "digits-80/tiny-silu/rst/seed2/results.json").exists()


def test_a_run_that_diverges_does_not_stop_the_others(unbroken, tiny_flags, tmp_path, monkeypatch):
    def train(settings, root, **shared):
        pretend(unbroken, root, settings)
        if settings.train.beta == 1:
            raise UserError("The loss turned NaN.")

    monkeypatch.setattr(runner, "train_and_evaluate", train)
    monkeypatch.setattr(comparison, "render", lambda *args: "")
    with pytest.raises(PartlyDone, match=r"failed: \S*beta=1/seed1\.$") as failure:
        main.run(
            ["sweep", f"--workdir={tmp_path}", *tiny_flags, "--seeds=1", "--grid=train.beta=1,0"]
        )
    assert "1 run " in failure.value.output


def test_a_sweep_none_of_whose_runs_can_be_plotted_still_gives_its_table(
    finished, tiny_flags, tmp_path, caplog
):
    workdir = shutil.move(finished, tmp_path / "seed1")
    (workdir / "outcomes.npz").unlink()
    assert "1 run " in main.run(["sweep", f"--workdir={tmp_path}", *tiny_flags, "--seeds=1"])
    assert "The page lacks wscat" in caplog.text
    assert 'class="chart"' not in (tmp_path / "sweep.html").read_text()


def test_the_tables_have_the_papers_rows():
    assert [len(named_sweeps.rows(table)) for table in "12345"] == [12, 4, 4, 4, 6]
    assert [row.method for row in named_sweeps.rows("5", "cifar10")] == ["wscat", "rst"]


def test_compare_says_whether_a_difference_is_more_than_noise(unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = read_settings(unbroken)
    for name, change, counts in (
        ("low", {}, (30, 50, 40)),
        ("<b>high", {"train.beta": 1.0}, (50, 71, 59)),
        ("erratic", {"train.beta": 2.0}, (90, 30, 60)),
        ("far", {"epsilon": 0.1}, (9,)),
    ):
        for seed, count in enumerate(counts, 1):
            settings = base.updated({"seed": seed, **change})
            pretend(unbroken, tmp_path / name / str(seed), settings, count)

    def compare(*arguments):
        return " ".join(main.run(["compare", *arguments]).split())

    words = compare("low", "<b>high")
    assert "train.beta (0.05 and 1.0)" in words
    assert "B is better than A by more than noise in Robust and CW. In Natural the diff" in words
    assert "3 paired seeds" in words
    html = (tmp_path / "comparison.html").read_text()
    assert "<b>" not in html
    assert html.count('class="chart"') == 3
    monkeypatch.setattr(comparison, "render", lambda *args: "")
    row, _, _ = table(main.run(["compare", "<b>high", "low", "--format=csv"]))
    assert float(row["Low"]) < float(row["B - A"]) == round(-2000 / 101, 2) < float(row["High"]) < 0
    assert "In Robust, Natural and CW the difference is within" in compare("low", "erratic")
    assert "With one run of A and B" in compare("low/1", "erratic/1")
    for arguments, message in (
        ("low far", "attacked at epsilon"),
        ("low .", "more than their seed"),
    ):
        with pytest.raises(UserError, match=message):
            compare(*arguments.split())
