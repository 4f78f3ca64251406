import numpy as np
import pytest

import wscat_jax
from launch import main
from tests.support import assert_trees_equal, epochs
from wscat_jax.teachers import pseudo_labels
from wscat_jax.utils.errors import UserError


def read_own(tmp_path, **arrays):
    np.savez(tmp_path / "own.npz", **arrays)
    return pseudo_labels.read(tmp_path / "own.npz", np.array([1, 3, 4]), 5, num_classes=3)


@pytest.mark.parametrize(
    "arrays",
    [
        {"labels": [2, 0, 1]},
        {"labels": [[2.0], [0.0], [1.0]]},
        {"labels": [-1, 2, 1, 0, 1]},
        {"labels": [1, 2, 0, 0], "rows": [4, 1, 3, 0]},
        {"probabilities": 0.7 * np.eye(3)[[2, 0, 1]] + 0.1},
    ],
)
def test_a_users_pseudo_labels(arrays, tmp_path):
    own = read_own(tmp_path, **arrays)
    assert (own.rows.tolist(), own.labels.tolist()) == ([1, 3, 4], [2, 0, 1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": [2, 0, 1]}, "needs `labels` or `probabilities`"),
        ({"labels": [2, 0]}, "each of the 3 unlabelled"),
        ({"labels": [3, 0, 1]}, r"class in 0\.\.2"),
        ({"labels": ["a", "b", "c"]}, r"class in 0\.\.2"),
        ({"labels": [2, -1, 1]}, "no pseudo-label for 1 of"),
        ({"labels": [2, 0, 1], "rows": [0, 1, 2]}, "no pseudo-label for 2 of"),
        ({"labels": [2, 0, 1], "rows": [1, 3, 3]}, "different row numbers"),
        ({"probabilities": 5 * np.eye(3)}, "not logits"),
        ({"probabilities": np.eye(3, 4)}, r"\[N, 3\]"),
        ({"probabilities": np.eye(3), "labels": [2, 0, 1]}, "disagree"),
    ],
)
def test_wrong_pseudo_labels_are_named(arrays, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_own(tmp_path, **arrays)


def test_own_pseudo_labels_replace_the_teacher(unbroken, tiny_flags, tmp_path, no_evaluation):
    own = [f"--config.data.pseudo_labels={unbroken}/pseudo_labels.npz"]
    main.run(["train", f"--workdir={tmp_path}", *tiny_flags, *own])
    assert epochs(tmp_path) == epochs(unbroken)[3:]
    assert_trees_equal(wscat_jax.load(tmp_path), wscat_jax.load(unbroken))


def test_a_temperature_divides_the_logits():
    pseudo = pseudo_labels.PseudoLabels(np.arange(2), np.array([[0.9, 0.1], [1, 0]]), 0)
    np.testing.assert_allclose(pseudo.softened(2), [[0.75, 0.25], [1, 0]])
