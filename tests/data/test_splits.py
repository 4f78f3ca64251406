import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
    no_copies = np.arange(100_000)
    split = splits.split(whole, DataSettings(num_labeled=4000), 1, no_copies)
    assert (set(split.labeled), set(split.validation)) == (set(labeled), set(validation))
    assert sorted(np.concatenate(split)) == list(range(100_000))
    assert set(np.flatnonzero(split.visible_labels(labels) >= 0)) == set(labeled)

    supervised = splits.split(whole, DataSettings(), 1, no_copies)
    assert [len(rows) for rows in supervised] == [48_000, 2000, 0, 50_000, 0]


@pytest.mark.parametrize("seed", range(6))
def test_no_image_is_on_both_sides_of_anything_held_out(seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(0, 100, 250)
    labels = np.where(rng.random(250) < 0.6, image % 2, -1)
    whole = dataset.from_arrays({"x_train": image.reshape(-1, 1, 1), "y_train": labels})
    if seed % 2:
        rows = np.argsort(labels, kind="stable")
        whole = whole._replace(train=whole.train.take(rows), num_validation=10)
    data = prepare(DataSettings(num_labeled=20 * (seed // 3)), seed, whole)
    labeled, validation, unlabeled, test, _ = data.split
    trained = splits.without_validation_share(unlabeled, 0.2, seed, data.first_copy)
    parts = np.concatenate([labeled, trained]), np.setdiff1d(unlabeled, trained), validation, test
    sets = [set(whole.train.images[rows].ravel()) for rows in parts]
    assert all(sets)
    assert sum(map(len, sets)) == len(set.union(*sets)) == len(set(image))
    assert "copies of test or validation images" in data.describe()


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(
    examples=st.lists(st.tuples(st.integers(0, 12), st.integers(-1, 1)), max_size=40),
    num_validation=st.integers(0, 4),
    test=st.lists(st.integers(0, 14), max_size=6),
    keys=st.builds(
        DataSettings,
        num_labeled=st.sampled_from([0, 4, 10]),
        validation_share=st.floats(0.01, 0.5),
        test_share=st.floats(0.01, 0.5),
    ),
    seed=st.integers(0, 2**32),
)
def test_no_split_shares_an_image(examples, num_validation, test, keys, seed):
    """Images have one pixel. Copies may differ in their labels, and lie in a validation folder."""
    enough = [(100 + n, n % 2) for n in range(16)]
    given_validation = [(n, n % 2) for n in range(num_validation)]
    image, labels = np.array([*enough, *examples, *given_validation]).T
    arrays = {"x_train": image.reshape(-1, 1, 1), "y_train": labels}
    if test:
        arrays |= {"x_test": np.reshape(test, (-1, 1, 1)), "y_test": np.zeros(len(test))}
    whole, image = dataset.from_arrays(arrays), np.append(image, test)
    split = prepare(keys, seed, whole._replace(num_validation=num_validation)).split
    parts = np.concatenate([split.labeled, split.unlabeled]), split.validation, split.test
    sets = [set(image[rows]) for rows in parts]
    assert sum(map(len, sets)) == len(set.union(*sets)) == len(set(image))
