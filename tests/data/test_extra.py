import tracemalloc

import numpy as np
import pytest

from launch import main
from tests.support import digits_arrays, read_results, read_settings
from wscat_jax.data import extra, sources
from wscat_jax.data.hashes import short_hashes
from wscat_jax.pipeline import resolve, stages
from wscat_jax.pipeline.plan import make_plan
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
    plan = make_plan(run)
    assert plan.teacher.stage.extra is None
    student, source = plan.student, np.load(path)
    assert len(student.extra.rows) == 557 - 101 - len(run.data.validation.labels)
    held_out = short_hashes([*run.data.test.images, *run.data.validation.images])
    labels = student.all_labels(stages.labeled_targets(run.data))
    for images, rows in student.batches(range(40)):
        images, rows = images.reshape(32, 8, 8, 1), rows.ravel()
        assert (rows >= 256).tolist() == [False] * 24 + [True] * 8
        np.testing.assert_array_equal(images[:24], student.images[rows[:24]])
        np.testing.assert_array_equal(images[24:], source["image"][rows[24:] - 256])
        np.testing.assert_array_equal(labels[rows[24:]], source["label"][rows[24:] - 256])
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
        ({"image": np.zeros((2, 8, 8)), "label": [0]}, "2 images, but label has 1"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(arrays, message, tmp_path):
    np.savez(tmp_path / "extra.npz", **arrays)
    with pytest.raises(UserError, match=message):
        extra.load(tmp_path / "extra.npz", (8, 8, 1), 10, np.zeros(0, np.uint64))


def test_near_copies_of_held_out_images_are_left_out_and_the_others_are_recorded(
    unbroken, tmp_path
):
    own, path = digits_arrays(), tmp_path / "extra.npz"
    more = sources.load(DataSettings(name="digits")).train.images[300:320]
    images = np.concatenate([own["x_test"][:30, :, ::-1] // 2, more])
    np.savez(path, image=images, label=np.arange(50) % 10)
    settings = read_settings(unbroken).updated({"data.extra": str(path), "train.extra_share": 0.25})
    run = resolve.for_training(settings, tmp_path / "run")
    plan = make_plan(run)
    assert plan.student.extra.rows.tolist() == list(range(30, 50))
    assert len(plan.seen_images.thumbnails) == len(run.data.training_rows) + 20
    assert stages.extra_fingerprint(settings) == plan.run.config.extra
    assert stages.extra_fingerprint(settings.updated({"data.extra": ""})) is None


def load_named(file_classes, class_names, tmp_path):
    path, images = tmp_path / "extra.npz", np.zeros((4, 8, 8))
    np.savez(path, image=images, label=[0, 1, 2, 0], class_names=file_classes)
    loaded = extra.load(path, (8, 8, 1), 3, np.zeros(0, np.uint64), class_names=class_names)
    assert loaded.fingerprint == extra.fingerprint(path)
    return loaded.examples.labels.tolist()


@pytest.mark.parametrize(
    ("file_classes", "class_names", "labels"),
    [
        (["cat", "dog", "ant"], ["ant", "cat", "dog"], [1, 2, 0, 1]),
        ([b"Cat", b"Dog", b"Ant", b"unused"], ["ant", "cat", "dog"], [1, 2, 0, 1]),
        (["0", "1", "2"], ["2", "0", "1"], [1, 2, 0, 1]),
        (["cat", "dog", "ant"], ["0", "1", "2"], [0, 1, 2, 0]),
    ],
)
def test_classes_are_matched_by_name(file_classes, class_names, labels, tmp_path):
    assert load_named(file_classes, class_names, tmp_path) == labels


@pytest.mark.parametrize(
    ("file_classes", "message"),
    [(["cat", "dog", "bee"], "has the classes bee"), (["cat", "dog"], "it has 2 class_names")],
)
def test_classes_that_do_not_match_are_refused(file_classes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_named(file_classes, ["ant", "cat", "dog"], tmp_path)
