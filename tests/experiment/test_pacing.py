"""The time budget, on given paces. No test depends on a clock."""

import shutil
import signal

import pytest

from launch import main
from tests.support import epochs, signal_at
from wscat_jax.data.prepared import prepare
from wscat_jax.experiment import pacing, plan
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.training import memory
from wscat_jax.training.rehearsal import Pace
from wscat_jax.utils.errors import Interrupted, UserError
from wscat_jax.utils.plugins import Plugins

pytestmark = pytest.mark.usefixtures("no_evaluation")


@pytest.fixture
def timed(unbroken, tmp_path):
    """Two stages of three epochs of 8 steps, each rehearsed for 20 seconds."""
    settings = Workdir(unbroken).read_settings()
    made = plan.make(settings, prepare(settings.data, 1), Workdir(tmp_path), Plugins())
    stages = (stage._replace(seconds_spent=20) for stage in (made.lesson.stage, made.student))
    return list(map(pacing.Paced, stages, (Pace(0.1, 0.4), Pace(0.5, 4))))


@pytest.mark.parametrize("minutes", [10, 20, 600])
def test_both_stages_fit_the_budget_and_use_most_of_it(minutes, timed, tmp_path):
    pacing.fit(timed, minutes, 30, Workdir(tmp_path))
    teacher, student = pacing.stored_steps(Workdir(tmp_path)).values()
    assert teacher == student
    validations = -(-student // 8)
    seconds = 30 + 40 + 0.1 * teacher + 0.5 * student + 4.4 * 2 / 3 * validations
    assert 0.91 < seconds / (60 * minutes) <= 0.92


def test_a_budget_that_compiling_uses_up_is_named(timed, tmp_path, caplog):
    sized = pacing.fit(timed, 0.5, 0, Workdir(tmp_path))
    assert [one.num_steps for one in sized] == [1, 1]
    assert "train.minutes is too short: one step a stage needs 0.7" in caplog.text


def test_a_budget_is_shared_out_once_and_may_end_within_an_epoch(
    tiny_flags, tmp_path, monkeypatch, caplog
):
    command = ["train", f"--workdir={tmp_path}", *tiny_flags, "--config.train.minutes=60"]
    monkeypatch.setattr(pacing, "rehearse", lambda stage, seconds: Pace(80, 0))
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        signal_at(patch, signal.SIGTERM, 5)
        main.run(command)
    assert "Expect about 56 min of training" in caplog.text
    monkeypatch.setattr(pacing, "rehearse", lambda stage, seconds: Pace(1, 0))
    main.run(command)
    logged = epochs(tmp_path)
    assert [epoch["step"] for epoch in logged] == [8, 16, 20] * 2
    assert "val_cw" in logged[-1]
    assert logged[-1]["loss"] == pytest.approx(logged[-2]["loss"], rel=0.2)


@pytest.mark.parametrize("slowdown", [0.85, 0.9, 1, 1.1, 1.2])
def test_the_second_half_makes_up_for_a_wrong_timing(slowdown, timed, tmp_path):
    teacher, student = pacing.fit(timed, 10, 0, Workdir(tmp_path))
    spent = 20 + slowdown * teacher.seconds(teacher.num_steps)
    half, course = student.num_steps // 2, pacing.Course(student, 10, spent, Workdir(tmp_path))
    steps = course.steps(half, 20 + slowdown * student.seconds(half))
    assert (steps == student.num_steps) == (slowdown == 1)
    assert 0.9 < (spent + 20 + slowdown * student.seconds(steps)) / 600 < 0.94


def test_a_run_that_changed_its_length_resumes_exactly(tiny_flags, tmp_path, monkeypatch):
    def fit(timed, minutes, spent, workdir):
        pacing._store({"teacher": 24, "student": 24}, workdir)
        return timed

    monkeypatch.setattr(pacing, "fit", fit)
    monkeypatch.setattr(pacing, "rehearse", lambda stage, seconds: Pace(1, 0))
    monkeypatch.setattr(pacing.Course, "steps", lambda self, done, seconds: done + 8)

    def keep(self, num_steps, keep=pacing.Course.keep):
        keep(self, num_steps)
        shutil.copytree(tmp_path / "whole", tmp_path / "stopped")

    monkeypatch.setattr(pacing.Course, "keep", keep)
    for name in ("whole", "stopped"):
        main.run(["train", f"--workdir={tmp_path / name}", *tiny_flags, "--config.train.minutes=9"])
    assert [epoch["step"] for epoch in epochs(tmp_path / "whole")] == [8, 16, 24, 8, 16, 20]
    assert epochs(tmp_path / "whole") == epochs(tmp_path / "stopped")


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
    assert not any(path.exists() for path in Workdir(tmp_path).own_files())
