"""The runs and configs of the first release, which wrote format 1 (commit 0ecf345).

That commit wrote all of `format-1.tar.xz`, which must never be made again by a later one. The runs
in it are `digits:wscat`, cut to three epochs a stage. `stopped` got SIGTERM at the student's step
30, and has the architecture `support.tiny`. `unbroken` has the figures of the same run left alone.
"""

import re
import shutil
from unittest import mock

import numpy as np
import pytest

from launch import flags, main
from launch.flags import PACKAGED
from tests.released.samples import assert_figures, assert_opens, assert_resumes
from tests.support import digits_arrays, epochs, read_results
from wscat_jax import config as configuration
from wscat_jax.pipeline import execute
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError


@pytest.mark.slow
def test_a_finished_run_opens_and_evaluates_to_its_figures(released, one_device):
    assert_opens(released / "finished")


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_figures_of_the_unbroken_one(released):
    assert_resumes(released / "stopped", released / "unbroken", rtol=1e-3)
    assert_figures(released / "stopped", read_results(released / "unbroken"), most_images=1)


@pytest.mark.parametrize("choices", ["", ":fast", ":trades,supervised"])
def test_copies_of_the_released_configs_still_load(choices, released):
    paths = sorted(released.glob("configs/[!_]*.py"))
    assert len(paths) == 5
    for path in paths:
        copied = flags.load_config(f"{path}{choices}")
        configuration.check(copied)
        packaged = flags.load_config(f"{PACKAGED[path.stem]}{choices}")
        assert copied == configuration.update(packaged, {"cpu_devices": copied.cpu_devices})


def test_a_copy_of_a_released_config_trains(released, unbroken, tiny_flags, no_evaluation):
    copied, workdir = f"--config={released}/configs/digits.py:wscat", released / "run"
    main.run(["train", f"--workdir={workdir}", *tiny_flags, copied])
    assert epochs(workdir) == epochs(unbroken)


def test_a_run_of_the_released_fast_preset_resumes_with_its_command(tmp_path):
    np.savez(tmp_path / "data.npz", **digits_arrays(channels=3))
    workdir = tmp_path / "run"
    keys = {"model": "tiny", "data.path": tmp_path / "data.npz", "data.num_labeled": 80}
    keys |= {"teacher.epochs": 1, "train.epochs": 1, "train.batch_size": 32}
    command = ["train", "--config=cifar10:fast", f"--workdir={workdir}"]
    command += [f"--config.{name}={value}" for name, value in keys.items()]
    released = {"attack_step_share": 0.5, "epsilon_ramp": 0.2, "robust_weight": 5.0}
    released |= {"soft_labels": False}

    train = mock.create_autospec(execute.train_stages, side_effect=KeyboardInterrupt)

    def spec(*more):
        with pytest.raises(KeyboardInterrupt):
            main.run([*command, *more])
        return train.call_args.args[0].student.spec

    with mock.patch.multiple(execute, train_stages=train, compile_stages=mock.DEFAULT):
        assert spec().loss.robust_weight == 8
        stored = files.read_json(workdir / "config.json")
        stored["config"]["train"] |= released
        stored["config"]["preset_revision"] = 1
        for name in ("slow_average", "label_temperature", "later_margin", "minutes"):
            del stored["config"]["train"][name]
        files.write_json(workdir / "config.json", stored)
        for resumed in (spec(), spec()):
            loss, step = resumed.loss, resumed.step
            assert (loss.attack_step_share, loss.epsilon_ramp, loss.robust_weight) == (0.5, 0.2, 5)
            assert (step.soft_labels, step.slow_average) == (False, 0)
        with pytest.raises(UserError, match=r"robust_weight is 5\.0 there and 6\.0 here"):
            spec("--config.train.robust_weight=6")


@pytest.mark.slow
def test_a_released_run_is_compared_with_a_new_one_and_stays_as_it_is(
    released, tmp_path, one_device
):
    old, new = released / "finished", shutil.copytree(released / "finished", tmp_path / "new")
    before = {path: path.read_bytes() for path in old.glob("*.*")}
    main.run(["evaluate", f"--workdir={new}", "--config.eval.attacks=pgd"])
    printed = main.run(["compare", str(old), str(new), f"--out={tmp_path / 'page.html'}"])
    assert re.search(rf"PGD.*{read_results(old)['accuracy']['pgd']:.2f}.*\+0\.00", printed)
    assert {path: path.read_bytes() for path in old.glob("*.*")} == before
