import numpy as np
import pytest

from tests.support import digits_arrays
from wscat_jax.data import dataset, ordering, sources
from wscat_jax.data.prepared import prepare
from wscat_jax.settings import DataSettings

SORTED = np.arange(500) // 50
NEARLY_SORTED = np.append(SORTED, [0, 1])


def prepared(labels):
    images = np.tile(labels[:, None, None], (1, 8, 8))
    arrays = digits_arrays() | {"x_test": images, "y_test": labels}
    return prepare(DataSettings(), 1, dataset.from_arrays(arrays))


@pytest.mark.parametrize("labels", [SORTED, NEARLY_SORTED, np.tile(SORTED[::5], 5)])
def test_the_first_images_are_a_fair_sample_whatever_the_files_order(labels):
    data = prepared(labels)
    assert len(set(data.test.labels[:60])) == 10
    np.testing.assert_array_equal(data.test.images[:, 0, 0, 0], data.test.labels)
    np.testing.assert_array_equal(labels[data.test_rows], data.test.labels)
    assert data.test_names(1) == [f"test image {data.test_rows[0]}"]


@pytest.mark.parametrize("side", [0, 16])
def test_cifar_keeps_its_official_order(side, cifar_test):
    images, labels = cifar_test
    arrays = dataset.from_test_arrays({"x_test": images, "y_test": labels})
    data = prepare(DataSettings(image_size=side), 1, arrays, load_mode=sources.LoadMode.TEST)
    assert data.test_rows.tolist() == list(range(256))


def test_every_severity_is_sampled_of_a_file_that_has_cifars_labels(cifar_test):
    images, labels = cifar_test
    corrupted = np.concatenate([images * (1 - severity / 10) for severity in range(1, 6)])
    arrays = dataset.from_test_arrays({"x_test": corrupted, "y_test": np.tile(labels, 5)})
    data = prepare(DataSettings(), 1, arrays, load_mode=sources.LoadMode.TEST)
    assert np.bincount(data.test_rows[:200] // 256, minlength=5).min() > 25


@pytest.mark.parametrize("load_mode", [sources.LoadMode.TRAIN, sources.LoadMode.TEST])
def test_the_digits_give_the_same_sample_as_a_file(load_mode, tmp_path):
    built_in = DataSettings(name="digits")
    np.savez(tmp_path / "digits.npz", **dataset.to_arrays(sources.load(built_in)))
    given = prepare(DataSettings(path=str(tmp_path / "digits.npz")), 1, load_mode=load_mode)
    np.testing.assert_array_equal(given.test.images, prepare(built_in, 1).test.images)


def test_the_order_never_changes():
    files = list(range(500))
    np.random.default_rng(0).shuffle(files)
    assert ordering.shuffled(500).tolist() == files


@pytest.mark.parametrize(("most", "is_warned"), [(1, True), (16, True), (40, False)])
def test_data_that_uses_little_of_the_range_is_warned_of(most, is_warned):
    arrays = digits_arrays()
    arrays["x_train"] = np.rint(arrays["x_train"] / 255 * most).astype(np.uint8)
    assert bool(prepare(DataSettings(), 1, dataset.from_arrays(arrays)).range_warnings) == is_warned


@pytest.mark.parametrize("count", [1, 100, 256])
def test_the_first_cifar_test_images_are_known_as_floats_and_as_bytes(count, cifar_test):
    floats = cifar_test[0][:count]
    for images in (floats, np.rint(255 * floats).astype(np.uint8)):
        assert ordering.sample_order(images).tolist() == list(range(count))


def test_images_that_only_begin_as_cifar_does_are_shuffled(cifar_test):
    images = cifar_test[0]
    then_corrupted = np.concatenate([images, 0.5 * images])
    rearranged = np.concatenate([images[:100], images[:99:-1]])
    for others in (then_corrupted, rearranged, images[1:], 0.9 * images):
        np.testing.assert_array_equal(ordering.sample_order(others), ordering.shuffled(len(others)))
