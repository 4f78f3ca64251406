import csv
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import wscat_jax
from launch import main
from tests.support import epochs, load_folder, write_encoder, write_folders
from wscat_jax.data import image_io, sources
from wscat_jax.data.dataset import from_arrays
from wscat_jax.models import pretrained
from wscat_jax.models.source import parse
from wscat_jax.report import summary
from wscat_jax.results import RunInfo
from wscat_jax.teachers import features, inference
from wscat_jax.training import loop
from wscat_jax.utils import files

pytestmark = pytest.mark.xdist_group("frozen")


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return pretrained.load(parse(str(write_encoder(tmp_path / "encoder"))))


@pytest.fixture
def encoded(monkeypatch):
    """The number of images in each call of the encoder."""
    counts = []

    def pixels(images, side, pixels=features._pixels):
        counts.append(len(images))
        return pixels(images, side)

    monkeypatch.setattr(features, "_pixels", pixels)
    return counts


def test_an_image_is_encoded_once_wherever_it_lies(model, encoded, tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "CHUNK_SIZE", 4)
    paths = image_io.find(write_folders(tmp_path, {"a": 6}) / "a")
    first = features.encode(model, paths, np.arange(6))
    assert encoded == [4, 2]
    paths[0] = str(shutil.move(paths[0], tmp_path / "moved.png"))
    Image.new("L", (8, 8)).save(paths[5])
    second = features.encode(model, paths, np.arange(6)[::-1])[::-1]
    assert encoded == [4, 2, 1]
    assert np.all(first == second, axis=1).tolist() == [True] * 5 + [False]
    other = jax.tree.map(lambda weight: 2 * weight, model)
    assert not np.array_equal(features.encode(other, paths, np.arange(1)), first[:1])


def test_files_and_arrays_reach_the_encoder_before_they_are_shrunk(model, tmp_path):
    root = write_folders(tmp_path / "images", {"train/a": 2, "train/b": 2})
    whole = load_folder(root).train
    arrays = from_arrays({"x_train": whole.images, "y_train": whole.labels})
    large = [
        np.array(Image.fromarray(x[..., 0]).resize((224, 224)).convert("RGB")) for x in whole.images
    ]
    expected = jax.jit(model)(np.array(large) / np.float32(255))
    for shrunk in (load_folder(root, image_size=2), sources.resized(arrays, 2)):
        actual = features.encode(model, shrunk.originals, np.arange(4))
        np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.usefixtures("model", "no_evaluation")
@pytest.mark.slow
def test_the_practitioners_loop(encoded, tmp_path, monkeypatch, caplog):
    root, first, second = tmp_path / "images", tmp_path / "first", tmp_path / "second"
    write_folders(root, {"train/light": 10, "unlabeled/light": 30, "test/light": 4}, low=130)
    write_folders(root, {"train/dark": 10, "unlabeled/dark": 30, "test/dark": 4}, high=120)
    shutil.move(root / "train/dark/0000.png", root / "train/light/misplaced.png")
    stages, validations = [], []

    def noting_train(stage, targets, duration, train=loop.train):
        stages.append(stage)
        validations.append(targets.validation)
        return train(stage, targets, duration)

    monkeypatch.setattr(loop, "train", noting_train)
    keys = f"data.path={root} teacher.model={tmp_path / 'encoder'} train.epochs=2 model=photo-10-1"
    flags = [f"--config.{key}" for key in f"{keys} train.unlabeled_share=0.75".split()]
    main.run(["train", "--config=custom:pretrained", f"--workdir={first}", *flags])

    facts = files.read_json(first / "training.json")
    assert (facts["teacher_accuracy"], facts["teacher_num_images"]) == (95, 20)
    assert "Outside data was used" in summary.provenance(RunInfo.from_dict(facts))[0]
    assert {epoch["stage"] for epoch in epochs(first)} == {"student"}
    held_out = len(validations[0].labels) - 3
    assert held_out == 60 - len(stages[0].sampler.unlabeled) > 0
    doubtful, asked = (
        list(csv.DictReader((first / name).read_text("utf-8-sig").splitlines()))
        for name in ("doubtful_labels.csv", "to_label.csv")
    )
    assert [(row["path"], row["guess"]) for row in doubtful] == [
        ("train/light/misplaced.png", "dark")
    ]
    assert [row["guess"] for row in asked] == [row["path"].split("/")[1] for row in asked]
    assert len(asked) == 60
    assert (first / "outliers.csv").read_text("utf-8-sig").startswith("path,label,guess")

    table = tmp_path / "labels.csv"
    table.write_text("path,label\n" + "".join(f"{row['path']},dim\n" for row in asked[:2]))
    command = ["train", f"--config.data.labels={table}"]
    with pytest.raises(ValueError, match=f"data differs.* add --config.train.start_from={first}"):
        main.run([*command, f"--workdir={first}"])
    main.run([*command, f"--workdir={second}", f"--config.train.start_from={first}"])
    assert encoded == [20, 20, 60, 8]  # The labelled, their mirror images, the rest, the test.
    sources = files.read_json(second / "training.json")["label_sources"]
    assert sources == {"class folders": 28, str(table): 2}
    assert wscat_jax.load(second).class_names == ("dark", "dim", "light")
    old, new = wscat_jax.load(first).variables["params"], stages[1].initial_variables["params"]
    np.testing.assert_array_equal(new["conv1"]["kernel"], old["conv1"]["kernel"])
    np.testing.assert_array_equal(new["fc"]["kernel"][:, [0, 2]], old["fc"]["kernel"])
    assert not new["fc"]["kernel"][:, 1].any()
    assert stages[0].spec.loss.epsilon_ramp > stages[1].spec.loss.epsilon_ramp == 0
