"""Arrays of more than four channels, from training to prediction and export."""

import csv
import io
import runpy

import jax
import numpy as np
import pytest
from PIL import Image

import wscat_jax
from launch import main
from tests.support import assert_onnx_matches, digits_arrays, read_results
from wscat_jax.data import thumbnails
from wscat_jax.models import tensor_files
from wscat_jax.utils.errors import PartlyDone, UserError

CHANNELS = 8  # The images have 8 x 8 pixels too, so only `data.layout` tells their axes apart.
SETTINGS = {
    "data.layout": "channels_last",
    "data.num_labeled": 80,
    "data.zoom": 0.1,
    "data.jitter": 0.1,
    "epsilon": 0.02,
    "teacher.model": "tiny-silu",
    "teacher.epochs": 12,  # Normalised, the noise is as strong as the digits.
    "train.epochs": 8,
    "train.batch_size": 32,
    "train.attack_steps": 1,
    "eval.attacks": "pgd",
    "eval.batch_size": 32,
    "eval.num_report_images": 16,
}


def banded_digits():
    """The digits in the last three bands, after five bands of faint noise."""
    arrays = digits_arrays(CHANNELS)
    for name in ("x_train", "x_test"):
        noise = np.random.default_rng(0).integers(0, 20, arrays[name][..., :5].shape)
        arrays[name][..., :5] = noise
    return arrays


@pytest.fixture(scope="module")
def banded_run(once):
    def fill(path):
        options = {"preset": "fast", "model": "wrn-10-1", "settings": SETTINGS}
        wscat_jax.fit(**banded_digits(), workdir=path, **options)

    return once("banded_run", fill)


@pytest.mark.slow
def test_it_learns_from_the_later_bands_and_its_report_has_pictures(banded_run):
    results = read_results(banded_run)
    assert results["pseudo_label_accuracy"] > 30
    assert results["interval"]["pgd"][0] > 10
    assert 'alt="attacked" src="data:image/png' in (banded_run / "report.html").read_text()


@pytest.mark.slow
def test_predict_takes_arrays_and_names_those_that_do_not_fit(banded_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = banded_digits()["x_test"][:3]
    np.save("batch.npy", images)
    np.save("=one.npy", images[1] / 255)
    np.save("large.npy", images[2].repeat(2, axis=0).repeat(2, axis=1))
    np.save("rgb.npy", images[..., :3])
    np.save("objects.npy", np.array([{}]))
    command = ["predict", f"--workdir={banded_run}"]
    names = ["batch.npy", "rgb.npy", "=one.npy", "objects.npy", "large.npy"]
    message = r"rgb.npy \(it has shape .*; objects.npy .* other 3 of the 5 files"
    with pytest.raises(PartlyDone, match=message) as failure:
        main.run([*command, *names])
    _, *rows = csv.reader(io.StringIO(failure.value.output))
    batch_names = [f"batch.npy[{index}]" for index in range(3)]
    assert [row[0] for row in rows] == [*batch_names, "'=one.npy", "large.npy"]
    probs = np.asarray(jax.nn.softmax(jax.jit(wscat_jax.load(banded_run))(images)))[[0, 1, 2, 1]]
    assert [int(row[1]) for row in rows[:4]] == probs.argmax(axis=1).tolist()
    np.testing.assert_allclose([float(row[2]) for row in rows[:4]], probs.max(axis=1), atol=1e-4)

    Image.new("RGB", (8, 8)).save("picture.png")
    with pytest.raises(UserError, match=r"8 channels .* Give this model arrays"):
        main.run([*command, "picture.png"])


@pytest.mark.slow
@pytest.mark.xdist_group("onnx")
def test_every_export_gives_the_models_logits(banded_run, tmp_path):
    import torch

    outputs = {"onnx": "onnx", "pytorch": "pytorch", "safetensors": "out.safetensors"}
    for kind, name in outputs.items():
        main.run(
            ["export", f"--workdir={banded_run}", f"--format={kind}", f"--out={tmp_path / name}"]
        )
    model, images = wscat_jax.load(banded_run), banded_digits()["x_test"][:3] / np.float32(255)
    assert_onnx_matches((tmp_path / "onnx").read_bytes(), model)
    module = runpy.run_path(str(tmp_path / "pytorch/model.py"))["load"]()
    logits = module(torch.tensor(images).permute(0, 3, 1, 2)).detach().numpy()
    np.testing.assert_allclose(logits, jax.jit(model)(images), atol=1e-4)
    steps = tensor_files.read_metadata(tmp_path / "out.safetensors")["preprocessing"]
    assert steps.startswith("1. Take the 8 channels")


@pytest.mark.slow
def test_its_weights_are_audited_to_the_same_accuracy(banded_run, tmp_path, no_report):
    flags = [f"--config.{name}={value}" for name, value in SETTINGS.items()]
    flags += ["--config=custom", f"--config.data.path={banded_run / 'arrays_of_fit.npz'}"]
    flags += [f"--checkpoint={banded_run / 'model.safetensors'}"]
    main.run(["evaluate", f"--workdir={tmp_path}", *flags])
    assert read_results(tmp_path)["accuracy"] == read_results(banded_run)["accuracy"]


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("", {"data.layout": "auto"}, "data.layout=channels_last"),
        ("pretrained", {}, "a pretrained encoder takes only those"),
        ("pretrained", {"data.flip": False}, "a pretrained encoder takes only those"),
        ("", {"train.feature_distillation": 1.0}, "a pretrained encoder takes only those"),
    ],
)
def test_what_cannot_take_them_is_refused_before_any_work(preset, settings, message, tmp_path):
    settings = {"data.layout": "channels_last", "data.num_labeled": 80} | settings
    with pytest.raises(UserError, match=message):
        wscat_jax.fit(
            **banded_digits(),
            workdir=tmp_path / "run",
            preset=preset,
            model="tiny",
            settings=settings,
        )
    assert not (tmp_path / "run").exists()


def test_the_thumbnail_of_hundreds_of_bands_is_their_mean():
    assert (thumbnails.of_images(np.full((1, 8, 8, 300), 250, np.uint8)) == 250).all()
