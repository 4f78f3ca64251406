import numpy as np

from wscat_jax.data import dataset, splits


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
