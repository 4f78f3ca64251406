"""`evaluate` on a folder of runs, and the table with a row for each run."""

import shutil

import pytest

from launch import main
from tests.support import read_results, read_settings
from tests.sweeps.test_sweeps import pretend, table
from wscat_jax.sweeps import comparison
from wscat_jax.utils.errors import BelowThreshold, PartlyDone, UserError

RUNS = ("train.beta=0/seed1", "train.beta=1/seed1")


@pytest.fixture
def sweep(unbroken, tmp_path, monkeypatch, no_report):
    """A folder of two runs, which differ in β."""
    monkeypatch.setattr(comparison, "render", lambda *args: "")
    monkeypatch.setattr(comparison.PageContent, "charts", lambda self: {})
    for beta, name in enumerate(RUNS):
        settings = read_settings(unbroken).updated(
            {"train.beta": float(beta), "eval.theory": False}
        )
        pretend(unbroken, tmp_path / "sweep" / name, settings)
    return tmp_path / "sweep"


def test_every_run_is_evaluated_and_the_summary_follows(sweep):
    (sweep / "sweep.csv").write_text("Data,Model,Method,Stale\n")
    printed = main.run(["evaluate", f"--workdir={sweep}", "--config.eval.attacks=cw"])
    assert printed.count("train.beta=") == 2
    assert [list(read_results(sweep / name)["accuracy"]) for name in RUNS] == [
        ["natural", "cw"]
    ] * 2
    rows = table((sweep / "sweep.csv").read_text())
    assert [("CW" in row, "PGD" in row) for row in rows] == [(True, False)] * 2


@pytest.mark.slow
def test_other_radii_and_last_epochs_leave_the_main_results_alone(sweep):
    (sweep / "sweep.csv").write_text("Data,Model,Method,Kept\n")
    before = [read_results(sweep / name) for name in RUNS]
    printed = main.run(["evaluate", f"--workdir={sweep}", "--last-epoch", "--epsilon=0.1"])
    assert printed.count("| last ") == printed.count("| 0.1 ") == 2
    assert all((sweep / name / "last-epoch/epsilon-0.1/results.json").exists() for name in RUNS)
    assert [read_results(sweep / name) for name in RUNS] == before
    assert "Kept" in (sweep / "sweep.csv").read_text()


def test_an_unfinished_run_does_not_stop_the_others(sweep):
    (sweep / RUNS[0] / "model.safetensors").unlink()
    with pytest.raises(PartlyDone, match=r"failed: \S*beta=0/seed1\.$") as failure:
        main.run(["evaluate", f"--workdir={sweep}"])
    assert "1 run " in failure.value.output
    assert not (sweep / "sweep.csv").exists()


@pytest.mark.slow
def test_the_gate_names_every_run_that_falls_short(sweep):
    with pytest.raises(BelowThreshold, match=r"fails for \S*beta=0/seed1, \S*beta=1/seed1\.$"):
        main.run(["evaluate", f"--workdir={sweep}", "--fail-under=99"])


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--save-adversarial=a.npz", "images of one run"), ("--config.eval.attacks=pdg", "'pgd'")],
)
def test_a_mistake_is_refused_before_any_run(flag, message, sweep, caplog):
    with pytest.raises(UserError, match=message):
        main.run(["evaluate", f"--workdir={sweep}", flag])
    assert "Run 1 of" not in caplog.text


def test_a_row_for_each_run_has_its_seed_and_the_keys_that_differ(sweep, unbroken):
    keys = {"seed": 2, "method": "trades", "train.epochs": 9}
    pretend(unbroken, sweep / "=1+1", read_settings(unbroken).updated(keys))
    shutil.copytree(sweep / RUNS[1], sweep / "train.beta=1/seed1 copy")
    rows = table(main.run(["tables", str(sweep), "--per-run", "--format=csv"]))
    assert rows[0]["Run"] == RUNS[0]
    assert rows[2]["Run"] == "'=1+1"
    columns = ("Seed", "Method", "train.beta", "train.epochs")
    assert [[row[column] for column in columns] for row in rows] == [
        ["1", "wscat", "0.0", "3"],
        ["1", "wscat", "1.0", "3"],
        ["2", "trades", "", "9"],
    ]
    assert float(rows[0]["CW"]) == round(read_results(unbroken)["accuracy"]["cw"], 2)
    assert not {"CW sd", "train.batch_size"} & rows[0].keys()
