import numpy as np
import pytest

from wscat_jax.data import dataset, splits
from wscat_jax.data.prepared import prepare
from wscat_jax.settings import DataSettings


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


@pytest.mark.parametrize("seed", range(6))
def test_no_image_is_on_both_sides_of_anything_held_out(seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(0, 100, 250)
    labels = np.where(rng.random(250) < 0.6, image % 2, -1)
    given = dataset.from_arrays({"x_train": image.reshape(-1, 1, 1), "y_train": labels})
    if seed % 2:
        rows = np.argsort(labels, kind="stable")
        given = given._replace(train=given.train.take(rows), num_validation=10)
    data = prepare(DataSettings(num_labeled=20 * (seed // 3)), seed, given)
    labeled, validation, unlabeled, test = data.split
    trained = splits.without_fraction(unlabeled, 0.2, seed, data.first_copy)
    parts = np.concatenate([labeled, trained]), np.setdiff1d(unlabeled, trained), validation, test
    sets = [set(given.train.images[rows].ravel()) for rows in parts]
    assert all(sets)
    assert sum(map(len, sets)) == len(set.union(*sets)) == len(set(image))
    assert "copies of images that are held out" in data.describe()
