"""Folders as people really keep them."""

import os
import shutil
import sys
import unicodedata

import numpy as np
import pytest
from PIL import Image

from tests.support import assert_trees_equal, load_folder, write_folders
from wscat_jax.data import cache, image_io
from wscat_jax.data.prepared import prepare
from wscat_jax.data.sources import DataContext
from wscat_jax.settings import DataSettings
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError


def load(root, **keys):
    return prepare(DataSettings(path=str(root), **keys), seed=1)


@pytest.fixture
def root(tmp_path):
    counts = {"train/cat": 10, "train/dog": 10, "unlabeled": 6, "test/cat": 4, "test/dog": 4}
    return write_folders(tmp_path / "images", counts)


def test_a_messy_folder_equals_a_clean_one(root, caplog):
    clean = load_folder(root)
    for path in sorted(root.rglob("*.png")):
        path.rename(path.with_name(f"{path.stem}, é [copy].PNG"))
    for junk in ("train/.DS_Store", "train/cat/._0.png", "train/cat/Thumbs.db", "desktop.ini"):
        (root / junk).write_text("junk")
    write_folders(root, {"train/.ipynb_checkpoints": 1, "__MACOSX/train": 1})
    (root / "unlabeled").rename(root / "Unlabelled")
    (root / "train/dog").rename(root / "train/.moved")
    (root / "train/dog").mkdir()
    (root / "train/.moved").rename(root / "train/dog/nested")
    assert_trees_equal(load_folder(root)[:4], clean[:4])  # All but the files' names.
    assert not caplog.records
    assert clean.train.labels.tolist() == [0] * 10 + [1] * 10 + [-1] * 6
    assert sorted(clean.test.labels) == [0] * 4 + [1] * 4 != clean.test.labels.tolist()


def test_an_accent_names_one_class_however_it_is_spelt(root):
    (root / "train/cat").rename(root / "train" / unicodedata.normalize("NFD", "café"))
    (root / "test/cat").rename(root / "test/café")
    assert load_folder(root).class_names == ("café", "dog")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_class_name_that_is_not_utf8_becomes_text(root):
    write_folders(root, {"train/new": 1})
    (root / "train/new").rename(root / "train" / os.fsdecode(b"caf\xe9"))
    assert load_folder(root).class_names[0] == r"caf\xe9"


def test_a_folder_invents_no_class(root, caplog):
    write_folders(root, {"train/-1": 2, "train/c\u200bat": 1, "train/dgo": 1})
    dataset = load_folder(root)
    assert dataset.class_names == ("cat", "dgo", "dog")
    assert np.bincount(dataset.train.labels + 1).tolist() == [8, 11, 1, 10]
    assert "folders called '-1' are taken as unlabelled" in caplog.text
    assert "'dgo' has only 1 of the labels, and 'dog' has 14" in caplog.text


def test_what_is_skipped_is_named(root, caplog):
    (root / "train/cat/photo.heic").write_text("")
    write_folders(root, {"testing/cat": 1})
    load_folder(root)
    assert "photo.heic" in caplog.text
    assert "testing" in caplog.text


def test_every_broken_image_is_named(root):
    for name in ("train/cat/half.jpg", "unlabeled/half.png"):
        Image.effect_noise((48, 32), 50).save(root / name)
        (root / name).write_bytes((root / name).read_bytes()[:-40])
    for _ in range(2):  # A failed attempt leaves nothing in the cache.
        with pytest.raises(UserError, match=r"cat/half\.jpg.*unlabeled/half\.png"):
            load_folder(root)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"test/bird": 1}, "test has classes that train lacks: bird"),
        ({"val/Cat": 1}, "val has classes that train lacks: Cat"),
        ({"train/bird": 0}, "train/bird has no images"),
        ({"train": 1}, "is in no class"),
        ({"unlabelled": 1}, "both unlabeled and unlabelled"),
    ],
)
def test_a_wrong_layout_is_named(root, counts, message):
    with pytest.raises(UserError, match=message):
        load_folder(write_folders(root, counts))


def test_the_layout_is_explained(root, tmp_path):
    with pytest.raises(UserError, match="must hold train/CLASS/"):
        load_folder(root / "train")
    with pytest.raises(UserError, match="at least two classes"):
        load_folder(write_folders(tmp_path / "one", {"train/cat": 3}))


def test_images_are_decoded_once_until_a_file_changes(root, monkeypatch):
    first = load_folder(root)
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", None)
        assert_trees_equal(load_folder(root), first)
    Image.new("L", (8, 8), 7).save(root / "train/cat/0000.png")
    assert (load_folder(root).train.images[0] == 7).all()


def test_limits_are_refused_before_anything_is_decoded(root, monkeypatch):
    monkeypatch.setattr(image_io, "decode", None)
    with pytest.raises(UserError, match="limit of 256 x 256"):
        load(root, image_size=257)
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda path: type("Disk", (), {"free": 100}))
    with pytest.raises(UserError, match="larger disk"):
        load(root)
    Image.new("1", (9000, 9000)).save(root / "train/cat/huge.png")
    with pytest.raises(UserError, match=r"huge\.png \(it has more than 80,000,000 pixels"):
        load(root)


def test_large_and_small_classes_are_all_trained_on_and_what_is_held_out_is_said(tmp_path):
    data = load(write_folders(tmp_path, {"train/many": 500, "train/few": 5, "train/one": 1}))
    assert [len(rows) for rows in data.split] == [325, 80, 0, 101, 0]
    assert sorted(np.concatenate(data.split)) == list(range(506))
    text = data.describe()
    assert "few (4), many (320), one (1)" in text
    assert "101 held out of the labelled images for testing" in text
    assert not np.isin(data.test_hashes, data.seen_images.hashes).any()


def test_a_validation_folder_is_used_as_it_is(root):
    data = load(write_folders(root, {"val/cat": 2, "val/dog": 1}))
    assert [len(rows) for rows in data.split] == [20, 3, 6, 8, 0]
    assert data.dataset.train.labels[data.split.validation].tolist() == [0, 0, 1]


def test_copies_of_test_images_are_not_trained_on(root):
    for name in ("train/cat/0001.png", "unlabeled/0002.png"):
        Image.open(root / name).save(root / "test/cat" / name.replace("/", "-"), "BMP")
    data = load(root)
    assert (len(data.split.test), data.left_out) == (10, {"training": 2})
    assert not np.isin(data.test_hashes, data.seen_images.hashes).any()
    shutil.copytree(root / "train", root / "test", dirs_exist_ok=True)
    with pytest.raises(UserError, match="none is left to train on"):
        load(root)


@pytest.mark.parametrize("name", ["none", "no_label"])
def test_a_doubtful_folder_is_a_class_if_the_test_or_a_model_has_it(name, root):
    write_folders(root, {f"train/{name}": 5})
    with pytest.raises(UserError, match=r"give test/ a folder of that name.*to unlabeled/"):
        load(root)
    context = DataContext(class_names=["cat", "dog", name])
    assert name in prepare(DataSettings(path=str(root)), 1, context=context).class_names
    data = load(write_folders(root, {f"test/{name}": 6}))
    assert (data.class_names[-1], len(data.split.test)) == (name, 14)


def test_a_doubtful_cell_is_a_class_if_a_test_image_has_it(root):
    (table := root / "labels.csv").write_text("path,label\nunlabeled/0000.png,none")
    with pytest.raises(UserError, match="may be a class or may mean no label"):
        load(root, labels=str(table))
    write_folders(root, {"test": 1})
    table.write_text(f"{table.read_text()}\ntest/0000.png,none")
    assert load(root, labels=str(table)).class_names == ("cat", "dog", "none")


def test_swapped_folders_of_equal_names_sizes_and_times_are_seen(tmp_path):
    for name, level in (("a", 0), ("b", 200)):
        (tmp_path / "train" / name).mkdir(parents=True)
        Image.new("L", (8, 8), level).save(tmp_path / "train" / name / "0.bmp")
        os.utime(tmp_path / "train" / name / "0.bmp", (0, 0))
    assert load_folder(tmp_path).train.images[:, 0, 0, 0].tolist() == [0, 200]
    for old, new in ("ac", "ba", "cb"):
        (tmp_path / "train" / old).rename(tmp_path / "train" / new)
    assert load_folder(tmp_path).train.images[:, 0, 0, 0].tolist() == [200, 0]


@pytest.mark.parametrize("size", [0, 50, 200, None])
def test_a_damaged_cache_is_decoded_again(size, root, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    first = load_folder(root).train.images.copy()
    (path,) = files.cache_folder().rglob("images.npy")
    path.unlink() if size is None else os.truncate(path, size)
    np.testing.assert_array_equal(load_folder(root).train.images, first)


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("train/bird", "nowhere", "bird is a link to nowhere, which does not exist"),
        ("val", "nowhere", "val is a link to nowhere"),
        ("train/cat/more", "nowhere", "more is a link to nowhere"),
        ("train/cat/more", "..", "more is a link to a folder that it lies in"),
    ],
)
def test_a_bad_link_is_named(link, target, message, root):
    (root / link).symlink_to(target)
    with pytest.raises(UserError, match=message):
        load_folder(root)


@pytest.mark.parametrize("place", ["run", "train/run", "train/runs/one", "train/cat/run"])
def test_a_run_inside_the_data_is_no_part_of_it(place, root, caplog):
    before = load_folder(root)
    (root / place / "checkpoints").mkdir(parents=True)
    files.write_json(root / place / "config.json", {"config": {}})
    if "runs" in place:
        (root / place).with_name("sweep.csv").touch()
    assert_trees_equal(load_folder(root), before)
    assert not caplog.text
