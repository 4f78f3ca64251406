"""The time budget, on given timings. No test depends on a clock."""

import signal

import pytest

from launch import main
from tests.support import epochs, read_settings, signal_at
from wscat_jax.pipeline import execute, resolve, time_budget
from wscat_jax.pipeline.plan import make_plan
from wscat_jax.pipeline.time_budget import TimedStage
from wscat_jax.training import memory
from wscat_jax.training.profiling import StepTiming
from wscat_jax.utils.errors import Interrupted, UserError
from wscat_jax.workdir.paths import Workdir

pytestmark = pytest.mark.usefixtures("no_evaluation")


@pytest.fixture
def timed(unbroken, tmp_path):
    """Two stages of three epochs of 8 steps, each of which took 20 seconds to compile and time."""
    plan = make_plan(resolve.for_training(read_settings(unbroken), tmp_path))
    teacher, student = plan.stages
    return [
        TimedStage(teacher, StepTiming(0.1, 0.4), 20),
        TimedStage(student, StepTiming(0.5, 4), 20),
    ]


@pytest.mark.parametrize("minutes", [10, 20, 600])
def test_both_stages_fit_the_budget_and_use_most_of_it(minutes, timed):
    teacher, student = time_budget.fit(timed, minutes, 30).values()
    assert teacher == student
    validations = -(-student // 8)
    seconds = 30 + 40 + 0.1 * teacher + 0.5 * student + 4.4 * 2 / 3 * validations
    assert 0.91 < seconds / (60 * minutes) <= 0.92


def test_a_budget_that_compiling_uses_up_is_named(timed, caplog):
    assert time_budget.fit(timed, 0.5, 0) == {"teacher": 1, "student": 1}
    assert "train.minutes is too short: a single step of each stage needs 0.7" in caplog.text


def test_a_budget_is_shared_out_once_and_may_end_within_an_epoch(
    tiny_flags, tmp_path, monkeypatch, caplog
):
    command = ["train", f"--workdir={tmp_path}", *tiny_flags, "--config.train.minutes=60"]
    monkeypatch.setattr(execute, "profile_step", lambda *arguments: StepTiming(80, 0))
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        signal_at(patch, signal.SIGTERM, 5)
        main.run(command)
    assert "Expect about 56 min of training" in caplog.text
    monkeypatch.setattr(execute, "profile_step", lambda *arguments: StepTiming(1, 0))
    main.run(command)
    logged = epochs(tmp_path)
    assert [epoch["step"] for epoch in logged] == [8, 16, 20] * 2
    assert "val_cw" in logged[-1]
    assert logged[-1]["loss"] == pytest.approx(logged[-2]["loss"], rel=0.2)


def test_the_compilers_figure_refuses_a_step_before_the_teacher_trains(
    tiny_flags, tmp_path, monkeypatch
):
    figures, command = [], ["train", f"--workdir={tmp_path}", *tiny_flags]
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(memory, "check", lambda needed, *rest: figures.append(needed))
        signal_at(patch, signal.SIGTERM, 2)
        main.run([*command, f"--workdir={tmp_path / 'measured'}"])
    *others, students = figures
    assert students > max(others)
    monkeypatch.setattr(memory, "device_bytes", lambda: students - 1)
    with pytest.raises(UserError, match=r"Lower train\.batch_size"):
        main.run(command)
    assert not any(path.exists() for path in Workdir(tmp_path).paths())
