"""The tasks of one sweep, as a job array runs them: at the same time, in one folder."""

import logging
import os
import re
import subprocess
import sys
import threading

import pytest

from launch import main
from tests.support import ROOT, assert_trees_equal, epochs, read_settings
from tests.sweeps.test_sweeps import pretend, table
from wscat_jax.pipeline import resolve, teacher_cache
from wscat_jax.sweeps import comparison, runner
from wscat_jax.utils import files

# Stands for the installed `wscat`, with the tests' network and their cache of compiled programs.
WSCAT = f"""#!{sys.executable}
import sys, tests.support
from launch import main
from wscat_jax.report import page

page.render = lambda *args: ""
sys.exit(main.main())
"""


@pytest.mark.slow
def test_the_manuals_script_trains_a_shared_teacher_once(tiny_flags, tmp_path):
    manual = (ROOT / "docs/experiments.md").read_text()
    (tmp_path / "sweep.sh").write_text(re.search(r"#!/bin/bash\n.*?(?=```)", manual, re.S)[0])
    (tmp_path / "wscat").write_text(WSCAT)
    (tmp_path / "wscat").chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "JAX_COMPILATION_CACHE_DIR": str(ROOT / ".pytest_cache/jax"),
    }
    tasks = []
    for number in ("1", "2"):
        command = ["bash", "sweep.sh", *tiny_flags, "--config.eval.theory=false"]
        variables = environment | {"SLURM_ARRAY_TASK_ID": number}
        tasks.append(subprocess.Popen(command, cwd=tmp_path, env=variables))
    assert [task.wait() for task in tasks] == [0, 0]

    sweep = tmp_path / "runs/beta"
    runs = [sweep / f"train.beta={beta}/seed1" for beta in ("0", "0.05")]
    assert sorted(epochs(run)[0]["stage"] for run in runs) == ["student", "teacher"]
    assert_trees_equal(*(files.read_arrays(run / "pseudo_labels.npz") for run in runs))
    assert [row["train.beta"] for row in table((sweep / "sweep.csv").read_text())] == [
        "0.0",
        "0.05",
    ]


def test_tasks_cover_the_sweep_and_sum_it_up_in_its_order_whichever_ends_last(
    unbroken, tiny_flags, tmp_path, monkeypatch
):
    trained = []

    def train(settings, root, peers, lock_folder):
        trained.append((settings.seed, settings.train.beta))
        assert (len(peers), lock_folder) == (2, tmp_path)
        pretend(unbroken, root, settings)

    monkeypatch.setattr(runner, "train_and_evaluate", train)
    monkeypatch.setattr(comparison, "render", lambda *args: "")
    monkeypatch.setattr(comparison.PageContent, "charts", lambda self: {})
    command = [
        "sweep",
        f"--workdir={tmp_path}",
        *tiny_flags,
        "--grid=train.beta=1,0",
        "--seeds=1,2",
    ]
    for task in (3, 1, 4, 2):
        main.run([*command, f"--task={task}"])
    assert trained == [(2, 1), (1, 1), (2, 0), (1, 0)]
    rows = table((tmp_path / "sweep.csv").read_text())
    assert [(row["train.beta"], row["Runs"]) for row in rows] == [("1.0", "2"), ("0.0", "2")]


@pytest.mark.parametrize(
    ("change", "waits"),
    [
        ({"train.beta": 1.0}, True),
        ({"seed": 2}, False),
        ({"teacher.epochs": 1}, False),
        ({"method": "trades"}, False),
    ],
)
def test_only_a_job_with_the_same_teacher_waits_and_it_goes_on_if_the_first_fails(
    change, waits, unbroken, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "wscat_jax")
    settings = read_settings(unbroken)
    first = resolve.for_training(settings, tmp_path / "first")
    second = resolve.for_training(settings.updated(change), tmp_path / "second")
    has_entered = threading.Event()

    def second_job():
        with teacher_cache.turn(second, [], tmp_path):
            has_entered.set()

    thread = threading.Thread(target=second_job)
    with pytest.raises(RuntimeError), teacher_cache.turn(first, [], tmp_path):
        thread.start()
        while thread.is_alive() and "Waiting for another job" not in caplog.text:
            thread.join(0.01)
        assert has_entered.is_set() != waits
        raise RuntimeError("The first job fails.")
    thread.join()
    assert has_entered.is_set()
