"""What the release at commit c894175 stored, and the rules for data that its runs keep."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from launch import main
from tests.support import epochs, read_results, read_settings, write_folders
from wscat_jax.data.dataset import from_arrays
from wscat_jax.data.prepared import prepare
from wscat_jax.data.sources import DataContext, LoadMode
from wscat_jax.workdir.migration import Format3Run, open_run
from wscat_jax.workdir.paths import StoredConfig, Workdir


@pytest.fixture(autouse=True)
def _samples(shared, tmp_path, monkeypatch):
    with tarfile.open(shared / "released/c894175.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in (*tmp_path.rglob("*.json"), *tmp_path.rglob("*.csv")):
        path.write_bytes(path.read_bytes().replace(b"/home/user", bytes(tmp_path)))
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def own_data(name):
    stored = open_run(Workdir(Path(name)))
    return stored.load_data(stored.config.settings, load_mode=LoadMode.TRAIN)


def load_as_format_3(keys, dataset=None):
    stored = Format3Run(None, StoredConfig({}, "", first_format=3), None)
    settings = read_settings(Path("finished")).updated({"data.num_labeled": 0, **keys})
    return stored.load_data(settings, dataset, load_mode=LoadMode.TRAIN)


def mirror_a_training_image_into(folder):
    row = own_data("finetuned").split.labeled[0]
    name, entry = list(own_data("finetuned").dataset.manifest.items())[row]
    target = Path(folder, entry.label, "mirrored.jpg")
    ImageOps.mirror(Image.open(Path("photos", name))).save(target)


def test_reading_it_writes_nothing():
    before = contents("finished")
    assert "66.67" in main.run(["tables", "finished", "finished/epsilon-0.1"])
    assert "Natural" in main.run(["compare", "finished", "finished"])
    assert contents("finished") == before


@pytest.mark.parametrize("name", ["finished", "finetuned", "stopped"])
def test_its_runs_have_their_training_images_and_their_test_order(name):
    data, config = own_data(name), open_run(Workdir(Path(name))).config
    assert (data.fingerprint, data.test_fingerprint) == (config.data, config.test)


@pytest.mark.slow
@pytest.mark.usefixtures("one_device", "no_report", "optimized")
@pytest.mark.parametrize("name", ["finished", "finetuned"])
def test_it_is_evaluated_to_its_figures(name):
    before = read_results(Path(name))
    main.run(["evaluate", f"--workdir={name}"])
    after = read_results(Path(name))
    for key in ("accuracy", "num_images", "label_sources", "train_seconds"):
        assert after.get(key) == before.get(key)


@pytest.mark.slow
@pytest.mark.usefixtures("one_device", "no_evaluation", "optimized")
def test_its_stopped_run_resumes():
    main.run(["train", "--workdir=stopped"])
    last = epochs(Path("stopped"))[-1]
    assert (last["epoch"], last["loss"]) == (400, pytest.approx(1.104, abs=0.05))


def test_its_run_still_trains_on_a_near_copy_of_a_test_image_and_does_not_score_that():
    before = own_data("stopped")
    mirror_a_training_image_into("photos/test")
    after = own_data("stopped")
    assert after.left_out == {"test": 1}
    assert sorted(after.test_names(1000)) == sorted(before.test_names(1000))
    assert after.split.labeled.tolist() == before.split.labeled.tolist()


def test_its_record_finds_near_copies_by_its_data_and_opens_without_that():
    shutil.copytree("photos/test", "other/test")
    mirror_a_training_image_into("other/test")
    stored = open_run(Workdir(Path("finetuned")))
    settings = stored.config.settings.updated({"data.path": "other", "data.labels": ""}).data
    seen = stored.seen_images()
    data = prepare(settings, 1, load_mode=LoadMode.TEST, context=DataContext(seen=seen))
    assert data.left_out == {"test": 1}
    shutil.rmtree("photos")
    np.testing.assert_array_equal(stored.seen_images().hashes, seen.hashes)


def test_cifars_first_labels_still_keep_the_files_order(cifar_test):
    images, labels = np.random.default_rng(0).random((512, 8, 8)), cifar_test[1]
    arrays = {"x_train": images[:256], "y_train": labels, "x_test": images[256:], "y_test": labels}
    assert load_as_format_3({}, from_arrays(arrays)).test_rows.tolist() == list(range(256))


def test_a_column_of_splits_is_still_ignored(tmp_path):
    root = write_folders(tmp_path / "images", {"x": 20})
    rows = [f"x/{number:04}.png,{'ab'[number % 2]},fold {number % 3}" for number in range(20)]
    (root / "labels.csv").write_text("\n".join(["path,label,split", *rows]))
    data = load_as_format_3({"data.path": str(root), "data.labels": str(root / "labels.csv")})
    assert (len(data.training_rows), len(data.split.test)) == (16, 4)
