import tracemalloc

import numpy as np
import pytest

from launch import main
from tests.support import digits_arrays, read_results, read_settings
from wscat_jax.data import extra, sources
from wscat_jax.data.hashes import short_hashes
from wscat_jax.experiment import resolve
from wscat_jax.experiment.plan import Plan
from wscat_jax.settings import DataSettings
from wscat_jax.utils.errors import UserError


@pytest.fixture
def path(tmp_path):
    """200 other digits, and then copies of all the run's test images and training images."""
    more, own = (
        sources.load(DataSettings(name="digits")).train.take(slice(300, 500)),
        digits_arrays(),
    )
    images = np.concatenate([more.images, own["x_test"], own["x_train"]])
    labels = np.concatenate([more.labels, own["y_test"], own["y_train"]])
    np.savez(tmp_path / "generated.npz", image=images, label=labels.astype(np.int64))
    return tmp_path / "generated.npz"


def test_they_fill_their_share_of_a_batch_and_never_hold_a_held_out_image(path, unbroken, tmp_path):
    keys = {"data.extra": str(path), "train.extra_share": 0.25}
    run = resolve.for_training(read_settings(unbroken).updated(keys), tmp_path / "run")
    plan = Plan(run)
    assert plan.teacher.stage.extra is None
    student, source = plan.student, np.load(path)
    assert len(student.extra.rows) == 557 - 101 - len(run.data.validation.labels)
    held_out = short_hashes([*run.data.test.images, *run.data.validation.images])
    for images, rows in student.batches(range(40)):
        images, rows = images.reshape(32, 8, 8, 1), rows.ravel()
        assert (rows >= 256).tolist() == [False] * 24 + [True] * 8
        np.testing.assert_array_equal(images[:24], student.images[rows[:24]])
        np.testing.assert_array_equal(images[24:], source["image"][rows[24:] - 256])
        np.testing.assert_array_equal(
            student.step_labels[rows[24:]], source["label"][rows[24:] - 256]
        )
        assert not np.isin(short_hashes(images), held_out).any()
    assert np.isin(short_hashes(source["image"][:200]), plan.seen_images.hashes).all()


@pytest.mark.slow
def test_the_results_name_them(path, unbroken, tiny_flags, tmp_path, no_report):
    flags = [
        f"--config.data.extra={path}",
        f"--config.data.pseudo_labels={unbroken}/pseudo_labels.npz",
    ]
    command = [
        "train",
        f"--workdir={tmp_path / 'run'}",
        *tiny_flags,
        *flags,
        "--config.train.relabel_rate=0.5",
    ]
    assert "Outside data was used, through generated.npz." in main.run(command)
    assert read_results(tmp_path / "run")["num_extra"] > 200
    (tmp_path / "run/model.safetensors").unlink()
    np.savez(path, image=np.load(path)["image"][:9], label=np.arange(9))
    with pytest.raises(UserError, match="its training data differs"):
        main.run(command)


def test_loading_makes_no_copy(tmp_path):
    images = np.zeros((4000, 32, 32, 3), np.uint8)
    np.savez_compressed(tmp_path / "extra.npz", image=images, label=np.zeros(4000, int))
    tracemalloc.start()
    extra.load(tmp_path / "extra.npz", (32, 32, 3), 10, np.zeros(0, np.uint64))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert images.nbytes < peak < 1.2 * images.nbytes


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.zeros((2, 8, 8)), "y": [0, 1]}, "must hold the arrays image and label"),
        ({"image": np.zeros((2, 9, 9)), "label": [0, 1]}, r"have shape \(9, 9, 1\)"),
        ({"image": np.zeros((2, 8, 8)), "label": [0, 10]}, "classes are 0 to 9"),
        ({"image": np.zeros((2, 8, 8)), "label": [0, -1]}, "span -1 to 0"),
        ({"image": np.zeros((2, 8, 8)), "label": [0]}, "2 images, but label 1"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(arrays, message, tmp_path):
    np.savez(tmp_path / "extra.npz", **arrays)
    with pytest.raises(UserError, match=message):
        extra.load(tmp_path / "extra.npz", (8, 8, 1), 10, np.zeros(0, np.uint64))
