import contextlib
import csv
import io
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import wscat_jax
from launch import main
from tests.support import load_folder
from wscat_jax.inference import predict
from wscat_jax.utils.errors import UserError


def test_predict_agrees_with_the_loaded_model(folder_run, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (90, 50), (200, 200, 200)).save("@a, b.JPG")
    printed = main.run(["predict", f"--workdir={folder_run}", str(images / "train"), "@a, b.JPG"])
    header, *rows, last = csv.reader(io.StringIO(printed))
    assert header == ["path", "label", "confidence"]
    assert last[:2] == ["'@a, b.JPG", "'=1+1"]
    model = wscat_jax.load(folder_run)
    shares = jax.nn.softmax(jax.jit(model)(load_folder(images).train.images[:90] / np.float32(255)))
    assert [row[1].lstrip("'") for row in rows] == [model.class_names[n] for n in shares.argmax(1)]
    np.testing.assert_allclose([float(row[2]) for row in rows], shares.max(axis=1), atol=1e-4)


@jax.tree_util.register_static
class Rounding:
    """Answers as an accelerator might: otherwise unless it is asked for products in float32."""

    image_shape, class_names = (8, 8, 1), ("rounded", "exact")

    def __call__(self, images):
        is_exact = jax.config.jax_default_matmul_precision == "float32"
        return jnp.tile(jnp.array([0.5, is_exact]), (len(images), 1))


def test_predict_runs_at_the_precision_of_an_evaluation(images):
    table = predict.predict(Rounding(), [str(images / "unlabeled/a/0000.png")])
    assert table.splitlines()[1].split(",")[1] == "exact"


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
def test_mistakes_in_predict_and_export(arguments, message, folder_run):
    with pytest.raises(UserError, match=message):
        main.run([*arguments.format(run=folder_run).split(), f"--workdir={folder_run}"])


def test_a_broken_file_is_named_and_the_others_are_predicted(folder_run, images, tmp_path, capsys):
    whole = images / "unlabeled/a/0000.png"
    (tmp_path / "cut.png").write_bytes(whole.read_bytes()[:60])
    files = [str(whole), str(tmp_path / "cut.png"), str(images / "unlabeled/b/0000.png")]
    assert main.main(["predict", f"--workdir={folder_run}", *files]) == 2
    printed = capsys.readouterr()
    assert [row[0] for row in csv.reader(io.StringIO(printed.out))] == ["path", *files[::2]]
    assert "cut.png" in printed.err


def test_a_reader_that_leaves_early_is_no_error(monkeypatch, capsys):
    reading, writing = os.pipe()
    os.close(reading)
    monkeypatch.setattr(main, "run", lambda arguments: "path,label,confidence")
    with os.fdopen(writing, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert main.main(["predict"]) == 141
    assert not capsys.readouterr().err
