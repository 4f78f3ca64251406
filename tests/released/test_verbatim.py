"""Runs of format 1 keep their reading of labels, their split and their order of test images."""

import numpy as np

from launch import flags
from tests.support import digits_arrays, write_folders
from wscat_jax import config
from wscat_jax.data.dataset import from_arrays
from wscat_jax.data.sources import LoadMode
from wscat_jax.workdir.migration.format_1 import Format1Run
from wscat_jax.workdir.stored_config import StoredConfig

SORTED = np.arange(500) // 50


def prepare(keys, dataset=None):
    """Returns the data that a run of the first release with these keys would have."""
    settings = config.freeze(config.update(flags.load_config("custom"), keys))
    stored = Format1Run(None, StoredConfig({}, "", test_order="file", first_format=1), None)
    return stored.load_data(settings, dataset, load_mode=LoadMode.TRAIN)


def test_any_text_is_a_class(tmp_path):
    root = write_folders(tmp_path, {"train/cat": 5, "train/None": 5, "unlabeled": 1})
    assert prepare({"data.path": str(root)}).class_names == ("None", "cat")
    table = root / "labels.csv"
    table.write_text("path,label\nunlabeled/0000.png,?")
    assert "?" in prepare({"data.path": str(root), "data.labels": str(table)}).class_names


def test_only_test_images_that_come_by_class_are_shuffled():
    def rows(labels):
        arrays = digits_arrays() | {"x_test": np.ones((len(labels), 8, 8)), "y_test": labels}
        return prepare({}, from_arrays(arrays)).test_rows

    np.testing.assert_array_equal(rows(np.arange(500) % 10), range(500))
    np.testing.assert_array_equal(rows(SORTED), np.random.default_rng(0).permutation(500))
