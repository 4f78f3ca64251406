import importlib.util
import zipfile

import jax
import numpy as np
import psutil
import pytest
from PIL import Image

from tests.support import assert_trees_equal, digits_arrays
from wscat_jax.data import augment, catalog, dataset, sources, splits
from wscat_jax.data.batches import Sampler
from wscat_jax.utils.errors import UserError


def test_the_digits_are_all_there():
    train, test, names, _ = sources.load("digits", "")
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


def test_test_images_that_come_class_by_class_are_shuffled():
    arrays = digits_arrays()
    np.testing.assert_array_equal(dataset.from_arrays(arrays).test.labels, arrays["y_test"])
    labels = np.arange(100) // 10
    grouped = {"x_test": np.tile(labels[:, None, None], (1, 8, 8)), "y_test": labels}
    test = dataset.from_arrays(arrays | grouped).test
    assert len(set(test.labels[:20])) > 5
    np.testing.assert_array_equal(test.images[:, 0, 0, 0], test.labels)


def test_unused_arrays_and_archives_of_images_are_named(tmp_path, caplog):
    dataset.from_arrays(digits_arrays() | {"x_unlabeled": np.zeros(3)})
    assert "Skipped the arrays x_unlabeled." in caplog.text
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        archive.writestr("train/cat/0.png", "")
    with pytest.raises(UserError, match="unpack it"):
        sources.load("custom", str(tmp_path / "images.zip"))


def test_channel_statistics():
    images = np.random.default_rng(0).integers(0, [50, 256], (20, 4, 4, 2), np.uint8)
    expected = images.mean(axis=(0, 1, 2)) / 255, images.std(axis=(0, 1, 2)) / 255
    np.testing.assert_allclose(
        dataset.channel_statistics(images, np.arange(20)), expected, atol=1e-4
    )


def test_the_split_is_the_releases():
    labels = np.random.default_rng(0).permutation(np.arange(50_000) % 10)
    rng, validation, labeled = np.random.default_rng(1), [], []
    for label in range(10):
        rows = np.flatnonzero(labels == label)
        rng.shuffle(rows)
        validation.extend(rows[:80])
        labeled.extend(rows[80:400])
    examples = dataset.Examples(labels, labels)
    whole = dataset.Dataset(examples, examples, tuple("0123456789"))
    split = splits.split(whole, num_labeled=4000, validation_share=0.2, test_share=0.2, seed=1)
    assert (set(split.labeled), set(split.validation)) == (set(labeled), set(validation))
    assert sorted(np.concatenate(split)) == list(range(50_000))
    assert set(np.flatnonzero(split.visible_labels(labels) >= 0)) == set(labeled)

    supervised = splits.split(whole, num_labeled=0, validation_share=0.2, test_share=0.2, seed=1)
    assert [len(rows) for rows in supervised] == [48_000, 2000, 0, 0]


def test_batches_cycle_through_the_labels_and_depend_only_on_the_step():
    def sampler():
        return Sampler(
            np.arange(25), np.arange(25, 99), batch_size=128, unlabeled_share=0.92, seed=1
        )

    running = sampler()
    batches = np.stack([running.rows(step) for step in range(25)])
    passes = batches[:, :11].reshape(11, 25)
    assert (np.sort(passes) == np.arange(25)).all()
    assert len({tuple(order) for order in passes}) == 11
    assert set(batches[:, 11:].ravel()) == set(range(25, 99))
    np.testing.assert_array_equal(sampler().rows(17), batches[17])


@pytest.mark.parametrize("flip", [False, True])
def test_augmentation_gives_every_crop_of_the_padded_image(flip):
    image = np.arange(1, 13, dtype=np.uint8).reshape(3, 4, 1)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    crops = [padded[i : i + 3, j : j + 4] for i in range(3) for j in range(3)]
    crops += [crop[:, ::-1] for crop in crops if flip]
    draw = jax.vmap(lambda key: augment.crop_and_flip(key, image, padding=1, flip=flip))
    drawn = np.asarray(jax.jit(draw)(jax.random.split(jax.random.key(0), 300)))
    assert {crop.tobytes() for crop in drawn} == {crop.tobytes() for crop in crops}


def test_white_is_exactly_one_when_compiled():
    assert jax.jit(augment.to_float)(np.array([0, 255], np.uint8)).tolist() == [0, 1]


@pytest.fixture
def tfds(tmp_path, monkeypatch):
    """tensorflow-datasets, with an empty data folder, and kept off the network."""
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    return tfds


def test_a_prepared_tfds_data_set_is_read_in_its_official_order(tfds, tmp_path):
    arrays = digits_arrays()

    class SomeDigits(tfds.core.GeneratorBasedBuilder):
        VERSION = "1.0.0"

        def _info(self):
            features = {
                "id": tfds.features.Text(),
                "image": tfds.features.Image(shape=(8, 8, 1)),
                "label": tfds.features.ClassLabel(names=list("abcdefghij")),
            }
            return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features))

        def _split_generators(self, dl_manager):
            return {part: self._generate_examples(part) for part in ("train", "test")}

        def _generate_examples(self, part):
            for n, label in enumerate(arrays[f"y_{part}"]):
                path = tmp_path / f"{part}_{n:05}.png"
                Image.fromarray(arrays[f"x_{part}"][n, ..., 0]).save(path)
                yield n, {"id": path.stem, "image": path, "label": label}

    SomeDigits(file_format="array_record").download_and_prepare()
    loaded = catalog.load("some_digits", num_classes=3)
    assert loaded.class_names == ("a", "b", "c")
    assert_trees_equal(loaded.train, dataset.from_arrays(arrays).train.take(arrays["y_train"] < 3))


def test_any_tfds_image_classification_data_set_is_read(tfds, tmp_path):
    class SomePhotos(tfds.core.GeneratorBasedBuilder):
        VERSION = "1.0.0"

        def _info(self):
            kinds = {"photo": tfds.features.Image(), "kind": tfds.features.ClassLabel(names="ab")}
            features = tfds.features.FeaturesDict(kinds)
            return self.dataset_info_from_configs(features=features, supervised_keys=tuple(kinds))

        def _split_generators(self, dl_manager):
            parts = {"train": [0, 1, 1], "validation": [0, 1], "test": [-1], "unlabelled": [-1] * 4}
            return {part: self._generate_examples(labels) for part, labels in parts.items()}

        def _generate_examples(self, labels):
            for n, label in enumerate(labels):
                Image.new("RGB", (20 + n, 30), (100 + 50 * label,) * 3).save(tmp_path / "one.png")
                yield n, {"photo": tmp_path / "one.png", "kind": label}

    SomePhotos(file_format="array_record").download_and_prepare()
    train, test, names, _ = sources.load("some_photos", "", side=12)
    assert (train.images.shape, test.images.shape, names) == (
        (7, 12, 12, 3),
        (2, 12, 12, 3),
        ("a", "b"),
    )
    for images, labels in (train, test):
        np.testing.assert_array_equal(images.mean(axis=(1, 2, 3)), 100 + 50 * labels)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fashion-mnst", "Did you mean 'fashion_mnist'"),
        ("ag_news_subset", "not an image classification"),
    ],
)
def test_other_tfds_names_are_refused(name, message, tfds):
    with pytest.raises(UserError, match=message):
        sources.load(name, "")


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


@pytest.mark.skipif(bool(importlib.util.find_spec("tensorflow")), reason="TensorFlow is installed")
@pytest.mark.parametrize("name", ["cifar10", "cifar100", "imagenet32"])
def test_preparing_without_tensorflow_names_the_fix(name, tfds):
    with pytest.raises(UserError, match="needs TensorFlow"):
        sources.load(name, "")
