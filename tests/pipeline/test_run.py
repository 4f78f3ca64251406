"""Whole runs: what they leave behind, and what they refuse."""

import json
import shutil
import signal

import numpy as np
import pytest
import safetensors.numpy
from safetensors.numpy import load_file

import wscat_jax
from launch import main
from tests.support import (
    FOLDER_CLASSES,
    assert_trees_equal,
    digits_arrays,
    epochs,
    read_results,
    read_settings,
    signal_at,
)
from wscat_jax.data.prepared import prepare
from wscat_jax.pipeline import resolve
from wscat_jax.training import history
from wscat_jax.utils import files
from wscat_jax.utils.errors import Interrupted, UserError
from wscat_jax.workdir.paths import Workdir


def contents(workdir):
    return {path: path.read_bytes() for path in workdir.rglob("[!.]*") if path.is_file()}


def test_a_run_leaves_its_files(unbroken):
    assert [(e["stage"], e["step"]) for e in epochs(unbroken)] == [
        (stage, step) for stage in ("teacher", "student") for step in (8, 16, 24)
    ]
    results = read_results(unbroken)
    assert results["num_images"] == {"natural": 101, "pgd": 101, "cw": 101}
    # So few steps teach little, but both stages must learn, and beat the 10% of a guess.
    logged = [epoch["loss"] for epoch in epochs(unbroken)]
    assert logged[0] > logged[2]
    assert logged[3] > logged[5]
    assert results["pseudo_label_accuracy"] > 30
    assert results["interval"]["natural"][0] > 10
    assert results["train_seconds"] > history.read(unbroken / "metrics.jsonl")[-1]["seconds"]
    assert len(files.read_arrays(unbroken / "pseudo_labels.npz")["labels"]) == 256 - 80
    events = sorted(path.parent.name for path in unbroken.glob("tensorboard/*/events.*"))
    assert events == ["student", "teacher"]


@pytest.mark.usefixtures("no_evaluation")
def test_hidden_labels_and_test_images_change_no_weight(
    unbroken, tiny_flags, tmp_path, monkeypatch
):
    def scrambled(*arguments, **options):
        data = prepare(*arguments, **options)
        data.dataset.train.labels[data.split.unlabeled] = 7
        data.dataset.test.images[:] = 0
        return data

    monkeypatch.setattr(resolve, "prepare", scrambled)
    main.run(["train", f"--workdir={tmp_path}", *tiny_flags])
    assert_trees_equal(*(load_file(one / "model.safetensors") for one in (tmp_path, unbroken)))


def test_another_config_other_data_or_a_live_run_are_refused(finished, tiny_flags, tmp_path):
    command, before = ["train", f"--workdir={finished}", *tiny_flags], contents(finished)
    with pytest.raises(UserError, match="seed is 1 there and 2 here"):
        main.run([*command, "--config.seed=2"])
    arrays = digits_arrays()
    np.savez(tmp_path / "other.npz", **arrays | {"x_train": 255 - arrays["x_train"]})
    with pytest.raises(UserError, match="training data differs"):
        main.run([*command, f"--config.data.path={tmp_path / 'other.npz'}"])
    with Workdir(finished).lock(), pytest.raises(UserError, match="in use by a live run"):
        main.run(command)
    assert contents(finished) == before


def test_stored_values_beat_presets_but_not_what_the_command_states(
    finished, no_evaluation, caplog
):
    command, before = ["train", f"--workdir={finished}"], read_settings(finished)
    main.run([*command, "--config=digits:fast"])
    assert read_settings(finished) == before
    assert "train.attack_steps is 1 there and 3 here" in caplog.text
    with pytest.raises(UserError, match="method is 'wscat' there"):
        main.run([*command, "--config=digits:trades"])
    with pytest.raises(UserError, match="name is 'digits' there"):
        main.run([*command, "--config=cifar10"])


def test_a_users_config_file_may_change_the_evaluation(finished, tmp_path, no_report):
    lines = ["from wscat_jax.config import defaults", "config = defaults()"]
    lines += ["config.data.name, config.eval.attacks = 'digits', 'fgsm'", "return config"]
    (tmp_path / "mine.py").write_text("\n    ".join(["def get_config():", *lines]))
    main.run(["evaluate", f"--workdir={finished}", f"--config={tmp_path / 'mine.py'}"])
    assert list(read_results(finished)["accuracy"]) == ["natural", "fgsm"]


def test_somebody_elses_files_and_newer_formats_are_refused(finished, tiny_flags):
    (finished / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        main.run(["evaluate", f"--workdir={finished}"])
    (finished / "config.json").unlink()
    with pytest.raises(UserError, match=r"no config\.json"):
        main.run(["train", f"--workdir={finished}", *tiny_flags])


@pytest.mark.slow
def test_a_pytorch_checkpoint_is_audited_but_never_over_a_run(unbroken, tiny_flags, tmp_path):
    copy = shutil.copytree(unbroken, tmp_path / "run")
    weights = shutil.copy(copy / "model.safetensors", tmp_path / "theirs.safetensors")
    command = ["evaluate", f"--checkpoint={weights}", *tiny_flags]
    main.run([*command, f"--workdir={tmp_path / 'audit'}"])
    audit, own = read_results(tmp_path / "audit"), read_results(copy)
    assert audit["method"] == "external"
    assert (audit["accuracy"], audit["theory"]) == (own["accuracy"], own["theory"])
    with pytest.raises(UserError, match="model came from elsewhere"):
        main.run([*command, f"--workdir={copy}"])


def test_custom_fast_takes_its_settings_from_the_data_and_learns(folder_run):
    settings, results = read_settings(folder_run), read_results(folder_run)
    assert (settings.teacher.model, settings.train.batch_size) == ("wrn-10-1-silu", 8)
    assert (settings.train.attack_statistics, settings.train.epsilon_ramp) == ("clean", 0.2)
    assert results["class_names"] == sorted(FOLDER_CLASSES)
    assert results["num_images"]["natural"] == 18
    assert results["accuracy"]["pgd"] > 90
    taught = files.read_arrays(folder_run / "pseudo_labels.npz")["labels"]
    assert np.mean(taught == np.repeat([1, 0], 25)) > 0.9  # The bright ones come first.
    logged = epochs(folder_run)
    assert ["val_natural" in epoch for epoch in logged] == [False, True, True] * 2
    assert logged[2]["confident"] > 0.5
    assert logged[5]["relabeled"] > 0.2
    assert "<b>dark" not in (folder_run / "report.html").read_text()


@pytest.mark.usefixtures("no_evaluation")
def test_changed_pseudo_labels_survive_a_resume(folder_run, folder_command, tmp_path, monkeypatch):
    command = [*folder_command, f"--workdir={tmp_path}"]
    for step in (40, 30):  # One stop in each stage.
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            signal_at(patch, signal.SIGTERM, step)
            main.run(command)
    assert (tmp_path / "checkpoints/student").exists()
    main.run(command)
    assert_trees_equal(wscat_jax.load(tmp_path), wscat_jax.load(folder_run))


def test_a_model_file_that_does_not_state_its_image_shape_opens(unbroken, finished):
    path = finished / "model.safetensors"
    with safetensors.safe_open(path, "numpy") as file:
        stored = {key: value for key, value in file.metadata().items() if key != "image_shape"}
    path.write_bytes(safetensors.numpy.save(safetensors.numpy.load_file(path), stored))
    old = files.read_json(finished / "config.json") | {"format_version": 1}
    (finished / "config.json").write_text(json.dumps(old))
    assert_trees_equal(wscat_jax.load(finished), wscat_jax.load(unbroken))


@pytest.mark.parametrize("command", [["evaluate", "--workdir"], ["tables"]])
def test_a_directory_without_a_run_is_named(command, tmp_path):
    with pytest.raises(UserError, match=tmp_path.name):
        main.run([*command, str(tmp_path)])
