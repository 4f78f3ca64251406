"""The runs of format 3, and their rules for data. `write_samples.py` describes the sample."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from launch import main
from tests.released.samples import (
    assert_evaluates_to_its_figures,
    assert_resumes,
    contents,
    unpack_small,
)
from tests.support import read_settings, write_folders
from wscat_jax.data.dataset import from_arrays
from wscat_jax.data.prepared import prepare
from wscat_jax.data.sources import DataContext, LoadMode
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.migration.format_3 import Format3Run
from wscat_jax.workdir.paths import Workdir
from wscat_jax.workdir.stored_config import StoredConfig


@pytest.fixture(autouse=True)
def _sample(tmp_path, monkeypatch):
    unpack_small("c894175", tmp_path, monkeypatch)


def own_data(name):
    """Returns the data of the run in that folder, as the run splits it."""
    stored = open_run(Workdir(Path(name)))
    return stored.load_data(stored.config.settings, load_mode=LoadMode.TRAIN)


def load_as_format_3(keys, dataset=None):
    """Returns the data that a run of format 3 with these keys would have."""
    stored = Format3Run(None, StoredConfig({}, "", first_format=3), None)
    settings = read_settings(Path("finished")).updated({"data.num_labeled": 0, **keys})
    return stored.load_data(settings, dataset, load_mode=LoadMode.TRAIN)


def mirror_a_training_image_into(folder):
    """Saves a near-copy of a labelled training image in its class's subfolder of `folder`."""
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
    data = own_data(name)
    config = open_run(Workdir(Path(name))).config
    assert (data.fingerprint, data.test_fingerprint) == (config.data, config.test)


@pytest.mark.slow
@pytest.mark.usefixtures("one_device", "no_report", "optimized")
@pytest.mark.parametrize("name", ["finished", "finetuned"])
def test_it_is_evaluated_to_its_figures(name):
    assert_evaluates_to_its_figures(Path(name))


@pytest.mark.slow
@pytest.mark.usefixtures("one_device", "no_evaluation", "optimized")
def test_its_stopped_run_resumes():
    assert_resumes(Path("stopped"), Path("finetuned"), rtol=2e-2)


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
