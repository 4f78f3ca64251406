"""Stopping, resuming, and which epoch is kept."""

import os
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import wscat_jax
from launch import main
from tests.support import (
    ROOT,
    assert_same_run,
    assert_trees_equal,
    epochs,
    read_results,
    read_settings,
    signal_at,
)
from wscat_jax.attacks.threat import Threat
from wscat_jax.data.prepared import prepare
from wscat_jax.evaluation.evaluator import validate
from wscat_jax.pipeline import stages
from wscat_jax.pipeline.stages import stage_seed
from wscat_jax.training import devices, loop
from wscat_jax.training.step import compile_train_step
from wscat_jax.utils import files
from wscat_jax.utils.errors import Interrupted, UserError

# Runs the command line with an accelerator's background saves, and kills it as a chosen one begins.
KILLED_WHILE_SAVING = """
import os, signal, sys, types, jax, tests.support
from launch import main
from wscat_jax.training import checkpoints
from wscat_jax.training.checkpoints import Checkpoints

checkpoints.jax = types.SimpleNamespace(tree=jax.tree, default_backend=lambda: "gpu")

def save(self, step, arrays, record, save=Checkpoints.save):
    save(self, step, arrays, record)
    if f"{record['history'][0]['stage']} {step}" == sys.argv[1]:
        os.kill(os.getpid(), signal.SIGKILL)

Checkpoints.save, Checkpoints.is_due = save, lambda self, step: True
main.main(sys.argv[2:])
"""
WITHOUT_EVALUATION = """
import sys, tests.support
from launch import main
from wscat_jax.pipeline import evaluate

evaluate.evaluate_model = main.commands._summary = lambda *args: ""
sys.exit(main.main())
"""


def test_the_saved_model_is_the_best_epoch_and_gives_the_logged_figures(unbroken):
    student = [epoch for epoch in epochs(unbroken) if epoch["stage"] == "student"]
    best = student[read_results(unbroken)["best_epoch"] - 1]
    assert best["val_cw"] == max(epoch["val_cw"] for epoch in student)
    validation = prepare(read_settings(unbroken).data, seed=1).validation
    classifier = wscat_jax.load(unbroken)
    seed = stage_seed(1, "student")
    figures = validate(classifier, validation, threat=Threat(0.05), seed=seed, batch_size=32)
    assert figures == {name: best[name] for name in ("val_natural", "val_cw")}


@pytest.mark.usefixtures("no_evaluation")
@pytest.mark.parametrize(
    ("flag", "marks", "best"),
    [
        ("later_margin=0", [10.0, 30.0, 29.0], 1),
        ("later_margin=1.5", [30.0, 29.0, 28.0], 1),
        ("slow_average=0.999", [10.0, 9.0, 20.0, 30.0, 29.0, 28.0], 3),
    ],
)
@pytest.mark.slow
def test_the_best_network_stays_the_best_across_a_resume(
    flag, marks, best, tiny_flags, tmp_path, monkeypatch
):
    command = ["train", f"--workdir={tmp_path}", *tiny_flags, "--config.method=wscat_sup"]
    command, validated = [*command, f"--config.train.{flag}"], []

    def marked(classifier, examples, **options):
        validated.append(devices.to_host(classifier))
        return {"val_natural": 50.0, "val_cw": marks[len(validated) - 1]}

    monkeypatch.setattr(stages, "validate", marked)
    signal_at(monkeypatch, signal.SIGTERM, 19)
    with pytest.raises(Interrupted):
        main.run(command)
    main.run(command)
    assert files.read_json(tmp_path / "training.json")["best_epoch"] == 2
    assert_trees_equal(wscat_jax.load(tmp_path).variables, validated[best].variables)


@pytest.mark.slow
def test_killed_while_saving_in_both_stages_it_ends_as_the_unbroken_run(
    unbroken, tiny_flags, tmp_path
):
    command = ["train", f"--workdir={tmp_path}", *tiny_flags]
    for moment in ("teacher 16", "student 16"):
        script = [sys.executable, "-c", KILLED_WHILE_SAVING, moment, *command]
        killed = subprocess.run(script, cwd=ROOT, capture_output=True, text=True)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert "Resuming the teacher" in killed.stderr
    main.run(command)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_signals_save_first_in_the_middle_of_an_epoch(unbroken, tiny_flags, tmp_path, monkeypatch):
    command = ["train", f"--workdir={tmp_path}", *tiny_flags]
    for number, stage, step in ((signal.SIGINT, "teacher", 13), (signal.SIGTERM, "student", 11)):
        with monkeypatch.context() as patch, pytest.raises(Interrupted) as stop:
            signal_at(patch, number, step)
            main.run(command)
        assert stop.value.signal_number == number
        assert os.listdir(tmp_path / "checkpoints" / stage) == [str(step)]  # noqa: PTH208
    main.run(["train", f"--workdir={tmp_path}"])
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_saved_on_four_devices_it_continues_on_one(tiny_flags, tmp_path, monkeypatch):
    command = ["train", f"--workdir={tmp_path}", *tiny_flags, "--config.method=mean_teacher"]
    signal_at(monkeypatch, signal.SIGTERM, 12)
    with pytest.raises(Interrupted):
        main.run(command)
    resumed = subprocess.run(
        [sys.executable, "-c", WITHOUT_EVALUATION, *command],
        cwd=ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
        capture_output=True,
        text=True,
    )
    assert resumed.returncode == 0, resumed.stderr
    assert "Resuming the student at step 12" in resumed.stderr
    assert files.read_json(tmp_path / "training.json")["device"] == "1 x cpu"
    assert [epoch["step"] for epoch in epochs(tmp_path)] == [8, 16, 24]


def test_a_nan_loss_stops_and_keeps_the_last_good_checkpoint(tiny_flags, tmp_path, monkeypatch):
    def poisoned(spec):
        step = compile_train_step(spec)

        def call(state, *args):
            if state.step == 10:
                params = jax.tree.map(lambda p: p * np.nan, devices.to_host(state.params))
                state = state._replace(params=devices.replicate(params))
            return step(state, *args)

        return call

    monkeypatch.setattr(loop, "compile_train_step", poisoned)
    with pytest.raises(UserError, match=r"NaN or infinite at step 11.*step 8 is kept"):
        main.run(["train", f"--workdir={tmp_path}", *tiny_flags])
    assert [path.name for path in (tmp_path / "checkpoints/teacher").iterdir()] == ["8"]
