"""Damaged files, a full disk, and other accidents around a run."""

import contextlib
import json
import os
import resource
import shutil
import signal

import numpy as np
import pytest
from PIL import Image

from launch import main
from tests.support import load_folder, read_results, write_folders
from wscat_jax.report import page
from wscat_jax.training.checkpoints import Checkpoints
from wscat_jax.utils import files, io_errors
from wscat_jax.utils.errors import Interrupted, UserError
from wscat_jax.workdir.paths import Workdir
from wscat_jax.workdir.stored_run import StoredRun


@pytest.mark.parametrize(
    "name",
    sorted(
        set(io_errors.REMEDIES)
        - {"arrays_of_fit.npz", "steps.json", "results.json", "outcomes.npz", "label_record.json"}
    ),
)
def test_a_truncated_file_gets_one_line_with_the_way_on(name, finished, capsys):
    os.truncate(finished / name, (finished / name).stat().st_size - 20)
    assert main.main(["evaluate", f"--workdir={finished}"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(finished / name) in line
    assert line.endswith(io_errors.REMEDIES[name])


def test_a_truncated_record_of_labels_is_named(tmp_path):
    # Only a file in a work directory gets a remedy.
    files.write_json(tmp_path / "config.json", {"config": {}})
    (tmp_path / "label_record.json").write_text('{"labels": {')
    with pytest.raises(UserError, match=io_errors.REMEDIES["label_record.json"]):
        StoredRun(Workdir(tmp_path), None, None).labels()


@pytest.mark.parametrize("part", ["record/*", "arrays/**/d/*", "arrays/_METADATA"])
def test_a_truncated_checkpoint_is_named(part, finished):
    (finished / "model.safetensors").unlink()
    for path in finished.glob(f"checkpoints/student/24/{part}"):
        os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(UserError, match=r"student/24 as a checkpoint: .*starts the student again"):
        main.run(["train", f"--workdir={finished}"])


@contextlib.contextmanager
def room_for(size):
    """Past it, the system refuses a write as it does on a full disk, with another error number."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_is_named_and_nothing_is_lost(tmp_path):
    write_folders(tmp_path, {"train/a": 20, "train/b": 20})
    files.write_bytes(tmp_path / "report.html", b"old")
    checkpoints = Checkpoints(tmp_path / "run")

    def save():
        checkpoints.save(1, {"x": np.random.default_rng(0).random(9999)}, {})
        checkpoints.close()

    for work, folder in (
        (lambda: load_folder(tmp_path), files.cache_folder()),
        (lambda: files.write_bytes(tmp_path / "report.html", bytes(9999)), tmp_path),
        (save, tmp_path / "run"),
    ):
        with pytest.raises(UserError, match=f"no space left for {folder}\\."), room_for(2000):
            work()
    assert (tmp_path / "report.html").read_bytes() == b"old"
    assert not list(tmp_path.glob(".*.partial"))
    assert len(load_folder(tmp_path).train.labels) == 40
    assert Checkpoints(tmp_path / "run").latest_step() is None


def test_json_is_always_valid(tmp_path):
    files.write_json(tmp_path / "a.json", {"x": [np.nan, {"y": (np.inf, 1.0)}]})
    assert json.loads((tmp_path / "a.json").read_text())["x"] == [None, {"y": [None, 1]}]


def test_a_signal_during_the_last_save_stops_the_run(tiny_flags, tmp_path, monkeypatch):
    def close(self, close=Checkpoints.close):
        os.kill(os.getpid(), signal.SIGTERM)
        close(self)

    command = ["train", f"--workdir={tmp_path}", *tiny_flags]
    monkeypatch.setattr(Checkpoints, "close", close)
    with pytest.raises(Interrupted, match="teacher at step 24"):
        main.run(command)
    assert not (tmp_path / "checkpoints/student").exists()


def test_a_run_is_evaluated_after_an_unlabelled_image_is_added(
    folder_run, images, tmp_path, monkeypatch
):
    monkeypatch.setattr(page, "render", lambda *args: "")
    data, run = (shutil.copytree(old, tmp_path / old.name) for old in (images, folder_run))
    Image.new("RGB", (90, 50), "red").save(data / "unlabeled/new.png")  # It would change the shape.
    command = [f"--workdir={run}", f"--config.data.path={data}"]
    main.run(["evaluate", *command])
    assert read_results(run) == read_results(folder_run)
    with pytest.raises(UserError, match="training data differs"):
        main.run(["train", *command])
    shutil.copy(data / "unlabeled/new.png", data / "train/=1+1")  # It keeps its test images.
    main.run(["evaluate", *command])
    assert read_results(run)["identity"] == read_results(folder_run)["identity"]
