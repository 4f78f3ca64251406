import importlib.util

import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordReader
from PIL import Image
from tensorboardX import RecordWriter

from tests.support import assert_trees_equal, digits_arrays
from wscat_jax.data import catalog, dataset, sources
from wscat_jax.settings import DataSettings
from wscat_jax.utils.errors import UserError


@pytest.fixture
def tfds(tmp_path, monkeypatch):
    """tensorflow-datasets, with an empty data folder, and kept off the network."""
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    return tfds


def rewrite_as_tfrecord(folder):
    """TFDS itself needs TensorFlow for that. TensorBoard's files have the same framing."""
    for path in list(folder.glob("*.array_record-*")):
        writer = RecordWriter(str(path).replace(".array_record-", ".tfrecord-"))
        for record in ArrayRecordReader(str(path)).read_all():
            writer.write(record)
        writer.close()
        path.unlink()
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))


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
    rewrite_as_tfrecord(tmp_path / "some_digits/1.0.0")
    loaded = catalog.load("some_digits", num_classes=4)
    assert_trees_equal(loaded.train, dataset.from_arrays(arrays).train.take(arrays["y_train"] < 4))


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
    train, test, names, *_ = sources.load(DataSettings(name="some_photos", image_size=12))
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
        sources.load(DataSettings(name=name))


@pytest.mark.skipif(bool(importlib.util.find_spec("tensorflow")), reason="TensorFlow is installed")
@pytest.mark.parametrize("name", ["cifar10", "cifar100", "imagenet32"])
def test_preparing_without_tensorflow_names_the_fix(name, tfds):
    with pytest.raises(UserError, match="needs TensorFlow"):
        sources.load(DataSettings(name=name))
