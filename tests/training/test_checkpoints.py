import os
import signal
import tempfile

import jax
import numpy as np
import pytest

from launch import main
from tests.support import assert_same_run, assert_trees_equal, signal_at
from tests.workdir.test_bucket import bucket  # noqa: F401
from wscat_jax.training import checkpoints, devices
from wscat_jax.utils import files
from wscat_jax.utils.errors import Interrupted, UserError

ARRAYS = {"x": np.arange(3.0)}


def opened(directory, backend):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: backend)
        return checkpoints.Checkpoints(directory)


def test_on_a_cpu_a_save_is_complete_when_it_returns(tmp_path):
    saved = opened(tmp_path, "cpu")
    saved.save(1, {"x": np.ones(2**20)}, {})
    assert [path.name for path in tmp_path.iterdir()] == ["1"]
    saved.close()


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_saves_are_spaced_by_their_cost_and_only_the_last_is_kept(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_INTERVAL", 0)
    saved = opened(tmp_path, backend)
    for step, seconds, is_due in ((1, 0.0, True), (2, 3.0, False)):
        saved.save(step, {"x": np.full(2, step)}, {"step": step})
        saved.set_interval(seconds)
        saved._manager.wait_until_finished()
        assert saved.is_due(step + 1) == is_due
    assert saved._policy.minimum_interval_secs == 150
    saved.set_interval(1000)
    assert saved._policy.minimum_interval_secs == 300
    assert_trees_equal(saved.restore({"x": np.zeros(2, int)}), ({"x": np.full(2, 2)}, {"step": 2}))
    saved.close()
    assert [path.name for path in tmp_path.iterdir()] == ["2"]


def save(directory, arrays=ARRAYS, backend="cpu"):
    saved = opened(directory, backend)
    for step in (1, 2):
        saved.save(step, arrays, {})
    saved.close()


def restore(directory, template):
    saved = checkpoints.Checkpoints(directory)
    try:
        return saved.restore(template)[0]
    finally:
        saved.close()


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("name", ["run[v2]", "a**", "a\\b", "a.__lock", "logs:", "{a,b}?#%20 é"])
def test_any_name_of_a_folder_is_taken_literally(name, backend, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    directory = tmp_path / name / "student"
    save(directory, backend=backend)
    assert_trees_equal(restore(directory, {"x": np.zeros(3)}), ARRAYS)
    assert [path.name for path in directory.iterdir()] == ["2"]
    assert {path.name for path in tmp_path.iterdir()} == {name, "temporary"}
    assert not any((tmp_path / "temporary").iterdir())


def test_brackets_are_taken_literally_in_a_bucket_too(bucket):  # noqa: F811
    directory = files.run_path(f"{bucket[0]}[v2]/student")
    save(directory)
    assert_trees_equal(restore(directory, {"x": np.zeros(3)}), ARRAYS)


def test_a_checkpoint_that_orbax_wrote_straight_under_brackets_is_read(tmp_path, monkeypatch):
    directory = tmp_path / "run[v2]/student"
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "_is_plain", lambda path: True)
        save(directory)
    assert not (directory / "2/arrays/manifest.ocdbt").exists()
    assert_trees_equal(restore(directory, {"x": np.zeros(3)}), ARRAYS)


@pytest.mark.slow
def test_a_run_under_brackets_stops_and_resumes(
    unbroken, tiny_flags, tmp_path, monkeypatch, caplog
):
    command = ["train", f"--workdir={tmp_path / 'run[v2]'}", *tiny_flags]
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        signal_at(patch, signal.SIGTERM, 13)
        main.run(command)
    main.run(command)
    assert "Resuming the teacher at step 13" in caplog.text
    assert_same_run(tmp_path / "run[v2]", unbroken)


@pytest.mark.parametrize("template", [{"x": np.zeros(4)}, {"x": np.zeros(3), "y": np.zeros(1)}])
def test_an_intact_checkpoint_of_other_arrays_is_called_intact(template, tmp_path):
    save(tmp_path)
    with pytest.raises(UserError, match="is intact, but holds other arrays"):
        restore(tmp_path, template)


def test_a_damaged_checkpoint_is_not_called_intact(tmp_path):
    save(tmp_path)
    for path in tmp_path.glob("2/arrays/**/d/*"):
        os.truncate(path, 5)
    with pytest.raises(UserError, match=r"Cannot read .* move it out of the work directory"):
        restore(tmp_path, ARRAYS)


def test_keys_and_empty_arrays_are_restored(tmp_path):
    def arrays(seed):
        keys = jax.random.split(jax.random.key(seed, impl="rbg"), 2)
        return devices.to_host({"keys": keys, "queue": np.zeros((0, 5), np.float16), "none": ()})

    save(tmp_path, arrays(1))
    restored = restore(tmp_path, arrays(0))
    assert (restored["keys"] == arrays(1)["keys"]).all()
    assert (restored["queue"].shape, restored["queue"].dtype) == ((0, 5), np.float16)
