"""What `Batch.is_labeled` and `Batch.rows` tell a method, in every kind of run."""

import functools

import jax
import numpy as np
import pytest

from tests.support import digits_arrays, read_settings
from wscat_jax.pipeline import resolve, stages
from wscat_jax.teachers.pseudo_labels import PseudoLabels
from wscat_jax.training import devices, initialization, step

UNAUGMENTED = {"data.crop_padding": 0, "data.flip": False}
PSEUDO_LABEL = 7


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"data.device_gib": 0.0},
        {"train.soft_labels": True, "train.pseudo_validation": 0.3},
        {"train.relabel_rate": 0.5, "train.extra_share": 0.25},
        {"train.extra_share": 0.25},
        {"method": "trades", "train.extra_share": 0.25},
    ],
    ids=str,
)
def test_rows_name_the_images_and_only_true_labels_are_marked(keys, unbroken, tmp_path):
    arrays = digits_arrays()
    extra_images = np.random.default_rng(0).integers(0, 256, (20, 8, 8, 1), np.uint8)
    if "train.extra_share" in keys:
        np.savez(tmp_path / "extra.npz", image=extra_images, label=np.full(20, PSEUDO_LABEL))
        keys = keys | {"data.extra": str(tmp_path / "extra.npz")}
    settings = read_settings(unbroken).updated(UNAUGMENTED | keys)
    run = resolve.for_training(settings, tmp_path / "run")
    stage = stages.make_stage("student", settings, run)
    targets = stages.labeled_targets(run.data)
    if stage.spec.method.teacher:
        unlabeled = run.data.split.unlabeled
        probs = np.eye(10, dtype=np.float32)[np.full(len(unlabeled), PSEUDO_LABEL)]
        targets = stages.with_pseudo_labels(targets, PseudoLabels(unlabeled, probs, 0), stage)
    key = jax.random.key(0)
    state = initialization.initial_state(stage, targets, key)
    make_batch = functools.partial(step.make_batch, stage.spec.step, state, key)
    on_devices = jax.pmap(make_batch, devices.AXIS)

    all_images = np.concatenate([arrays["x_train"], extra_images])
    for images, rows in stage.batches(range(3)):
        pixels = images
        if not stage.spec.streams:
            pixels = np.asarray(images[rows.ravel()]).reshape(4, 8, 8, 8, 1)
        batch = on_devices(pixels, stage.all_labels(targets)[rows], rows)
        np.testing.assert_allclose(batch.images, all_images[batch.rows] / 255, atol=1e-6)
        is_labeled = np.asarray(batch.is_labeled)
        np.testing.assert_array_equal(is_labeled, np.isin(rows, run.data.split.labeled))
        assert is_labeled.sum() == stage.sampler.num_labeled < 32
        labels = np.asarray(batch.labels)
        np.testing.assert_array_equal(labels[is_labeled], arrays["y_train"][rows[is_labeled]])
        assert (labels[~is_labeled] == PSEUDO_LABEL).all()
