import zipfile

import numpy as np
import psutil
import pytest

from tests.support import assert_trees_equal, digits_arrays
from wscat_jax.data import dataset, sources
from wscat_jax.settings import DataSettings
from wscat_jax.utils.errors import UserError


def test_the_digits_are_all_there():
    train, test, names, *_ = sources.load(DataSettings(name="digits"))
    assert (train.images.shape, test.images.shape) == ((1437, 8, 8, 1), (360, 8, 8, 1))
    assert names == tuple("0123456789")


@pytest.mark.parametrize(
    ("prefix", "change"),
    [
        ("x", lambda x: x / 255),
        ("x", lambda x: (x / 255).astype(np.float16)),
        ("x", lambda x: x.astype(np.int64)),
        ("x", lambda x: x[..., 0]),
        ("y", lambda y: y[:, None]),
        ("y", lambda y: y.astype(np.float32)),
        ("y", lambda y: y.astype(np.uint8)),
    ],
)
def test_arrays_as_users_save_them_equal_clean_ones(prefix, change):
    clean = digits_arrays()
    saved = {key: change(value) if key[0] == prefix else value for key, value in clean.items()}
    assert_trees_equal(dataset.from_arrays(saved), dataset.from_arrays(clean))


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("x_train", lambda x: x / 64 - 2, r"spans \[-2"),
        ("x_train", lambda x: np.full(x.shape, np.nan), "spans"),
        ("x_train", lambda x: x.transpose(0, 3, 1, 2), "channels last"),
        ("x_test", lambda x: x[:, :4], "shape"),
        ("y_train", lambda y: y[1:], "255 labels"),
        ("y_train", lambda y: y + 1, "Class 0 has no image"),
        ("y_train", lambda y: y.astype(str), "whole class numbers"),
        ("y_train", lambda y: np.eye(10)[y], "one class number"),
        ("y_test", lambda y: y + 1, r"not classes of y_train: \[10\]"),
    ],
)
def test_bad_arrays_are_named(key, change, message):
    arrays = digits_arrays()
    with pytest.raises(UserError, match=message):
        dataset.from_arrays(arrays | {key: change(arrays[key])})


def test_unused_arrays_and_archives_of_images_are_named(tmp_path, caplog):
    dataset.from_arrays(digits_arrays() | {"x_unlabeled": np.zeros(3)})
    assert "Skipped the arrays x_unlabeled." in caplog.text
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        archive.writestr("train/cat/0.png", "")
    with pytest.raises(UserError, match="unpack it"):
        sources.load(DataSettings(path=str(tmp_path / "images.zip")))


def test_channel_statistics():
    images = np.random.default_rng(0).integers(0, [50, 256], (20, 4, 4, 2), np.uint8)
    expected = images.mean(axis=(0, 1, 2)) / 255, images.std(axis=(0, 1, 2)) / 255
    np.testing.assert_allclose(
        dataset.channel_statistics(images, np.arange(20)), expected, atol=1e-4
    )


def test_an_npz_is_resized_and_must_fit_in_memory(tmp_path, monkeypatch):
    np.savez(tmp_path / "data.npz", x_train=np.full((2, 300, 300), 9, np.uint8), y_train=[0, 1])
    with pytest.raises(UserError, match=r"data\.image_size"):
        sources.from_npz(tmp_path / "data.npz")
    assert_trees_equal(
        sources.from_npz(tmp_path / "data.npz", 4).train.images, np.full((2, 4, 4, 1), 9)
    )
    monkeypatch.setattr(psutil, "virtual_memory", lambda: type("Memory", (), {"available": 1000}))
    with pytest.raises(UserError, match="does not fit in memory"):
        sources.from_npz(tmp_path / "data.npz", 4)


def arrays_of_shape(shape):
    return {"x_train": np.zeros((2, *shape), np.uint8), "y_train": np.arange(2)}


@pytest.mark.parametrize("shape", [(8, 8, 5), (48, 64, 13), (9, 9, 200), (3, 3, 103), (3, 8, 4)])
def test_a_shape_with_its_channels_plainly_last_is_taken(shape):
    assert dataset.from_arrays(arrays_of_shape(shape)).image_shape == shape


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((3, 32, 32), r"looks like \[N, C, H, W\]"),
        ((1, 20, 28), r"looks like \[N, C, H, W\]"),
        ((13, 64, 64), "64 channels of 13 x 64 pixels, or 13 channels of 64 x 64"),
        ((200, 9, 9), "9 channels of 200 x 9 pixels, or 200 channels of 9 x 9"),
        ((13, 64, 48), "may have 48 channels"),
        ((8, 8, 8), "may have 8 channels"),
    ],
)
def test_a_shape_that_may_have_its_channels_first_needs_its_layout_stated(shape, message, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays_of_shape(shape))
    path = str(tmp_path / "data.npz")
    with pytest.raises(UserError, match=f"{message}.*transpose.*data.layout=channels_last"):
        sources.load(DataSettings(path=path))
    assert sources.load(DataSettings(path=path, layout="channels_last")).image_shape == shape
