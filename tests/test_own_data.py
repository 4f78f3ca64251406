"""From folders to predictions and exported files, through a run that has every option on."""

import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from PIL import Image

import wscat_jax
from launch import main
from tests.support import ROOT, assert_trees_equal, read_results, signal_at, write_folders
from wscat_jax import experiment, export, metrics, models
from wscat_jax.data import folders
from wscat_jax.utils.errors import Interrupted, UserError

pytestmark = pytest.mark.xdist_group("own data")

NAMES = ("=1+1", "<b>dark, é")
KEYS = {
    "model": "wrn-10-1-silu",
    "data.device_gib": 0,
    "teacher.epochs": 3,
    "teacher.threshold": 0.6,
    "train.epochs": 3,
    "train.attack_steps": 1,
    "train.soft_labels": True,
    "train.relabel_rate": 0.5,
    "train.relabel_threshold": 0.5,
    "train.validate_every": 2,
    "eval.attacks": "pgd",
    "eval.batch_size": 16,
    "eval.num_report_images": 16,
}
FLAGS = [f"--config.{key}={value}" for key, value in KEYS.items()]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Two classes, one bright and one dark, some unlabelled images, and no test folder."""
    root = tmp_path_factory.mktemp("images")
    write_folders(root, {f"train/{NAMES[0]}": 50, "unlabeled/a": 25}, low=100)
    return write_folders(root, {f"train/{NAMES[1]}": 40, "unlabeled/b": 25}, high=150)


def train(images, workdir):
    command = ["train", "--config=custom:fast", f"--config.data.path={images}", *FLAGS]
    return main.run([*command, f"--workdir={workdir}"])


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("own")
    train(images, workdir)
    return workdir


def test_the_run_takes_its_settings_from_the_data_and_learns(run):
    config, results = experiment.stored_config(run), read_results(run)
    assert (config.teacher.model, config.train.batch_size) == ("wrn-10-1-silu", 8)
    assert results["class_names"] == sorted(NAMES)
    assert results["num_images"]["natural"] == 18
    assert results["accuracy"]["pgd"] > 90
    history = metrics.read(run / "metrics.jsonl")
    assert ["val_natural" in epoch for epoch in history] == [False, True, True] * 2
    assert history[2]["confident"] > 0.5
    assert history[5]["relabeled"] > 0.2
    assert "<b>dark" not in (run / "report.html").read_text()


def test_the_changed_pseudo_labels_survive_a_resume(run, images, tmp_path, monkeypatch):
    for step in (40, 30):  # One stop in each stage.
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            signal_at(patch, signal.SIGTERM, step)
            train(images, tmp_path)
    assert (tmp_path / "checkpoints/student").exists()
    monkeypatch.setattr(experiment, "_assess", lambda *args: None)
    train(images, tmp_path)
    assert_trees_equal(wscat_jax.load(tmp_path), wscat_jax.load(run))


def test_predict_agrees_with_the_loaded_model(run, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (90, 50), (200, 200, 200)).save("@a, b.JPG")
    printed = main.run(["predict", f"--workdir={run}", str(images / "train"), "@a, b.JPG"])
    header, *rows, last = csv.reader(io.StringIO(printed))
    assert header == ["path", "label", "confidence"]
    assert last[:2] == ["'@a, b.JPG", "'=1+1"]
    model = wscat_jax.load(run)
    shares = jax.nn.softmax(
        jax.jit(model)(folders.load(images).train.images[:90] / np.float32(255))
    )
    assert [row[1].lstrip("'") for row in rows] == [model.class_names[n] for n in shares.argmax(1)]
    np.testing.assert_allclose([float(row[2]) for row in rows], shares.max(axis=1), atol=1e-4)


def test_safetensors_carries_all_that_is_needed(run, tmp_path):
    out, model = tmp_path / "out.safetensors", wscat_jax.load(run)
    main.run(["export", f"--workdir={run}", "--format=safetensors", f"--out={out}"])
    with safetensors.safe_open(out, "numpy") as file:
        stored = file.metadata()
        assert file.get_tensor("block2.layer.0.conv1.weight").shape == (32, 16, 3, 3)
    mean, std, names, shape = (
        json.loads(stored[k]) for k in ("mean", "std", "class_names", "image_shape")
    )
    assert (names, shape) == (sorted(NAMES), [8, 8, 1])
    again = models.load_wide_resnet(out, mean=mean, std=std)
    assert again.network == model.network
    assert_trees_equal(again.variables, model.variables)


def assert_onnx_matches(content, model):
    session = onnxruntime.InferenceSession(content)
    points = np.random.default_rng(0).random((5, *model.image_shape), np.float32)
    expected = jax.jit(model)(points)
    for size in (1, 5):
        (logits,) = session.run(["logits"], {"images": points[:size]})
        np.testing.assert_allclose(logits, expected[:size], atol=1e-4, rtol=0)
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == list(
        model.class_names
    )


def test_the_example_goes_from_folders_to_onnx(run, images, tmp_path):
    workdir, photo = shutil.copytree(run, tmp_path / "run"), images / "unlabeled/b/0000.png"
    command = [sys.executable, ROOT / "examples/folders_to_onnx.py", images, workdir, photo, *FLAGS]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == [NAMES[1]], done.stderr
    assert_onnx_matches(workdir / "model.onnx", wscat_jax.load(run))


def test_onnx_of_a_colour_model_on_images_that_are_not_square(reference_model):
    model = reference_model.replace(image_shape=(20, 27, 3))
    assert_onnx_matches(export.to_onnx(model), model)


def test_a_model_file_that_does_not_state_its_image_shape_opens(run, tmp_path):
    path = shutil.copytree(run, tmp_path / "run") / "model.safetensors"
    with safetensors.safe_open(path, "numpy") as file:
        stored = {key: value for key, value in file.metadata().items() if key != "image_shape"}
    path.write_bytes(safetensors.numpy.save(safetensors.numpy.load_file(path), stored))
    assert_trees_equal(wscat_jax.load(path.parent), wscat_jax.load(run))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict nowhere.png", "nowhere.png does not exist"),
        ("predict {run}/tensorboard", "no image in or below"),
        ("predict {run}/config.json", "Cannot read .*config.json"),
        ("predict {run} --config.seed=2", "Unknown argument"),
        ("export --format=pt --out=x", "invalid choice"),
        ("export --format=onnx --out=nowhere/x.onnx", "nowhere does not exist"),
        ("export --format=onnx --out={run}", "is a folder"),
        ("export --format=onnx --out={run}/model.safetensors", "the run's own files"),
    ],
)
def test_mistakes_in_predict_and_export(arguments, message, run):
    with pytest.raises(UserError, match=message):
        main.run([*arguments.format(run=run).split(), f"--workdir={run}"])
