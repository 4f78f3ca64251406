"""Views in whole runs, on images whose class is their colour, which a view may change."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from launch import flags, main
from tests.support import read_settings, write_encoder
from wscat_jax import config
from wscat_jax.pipeline import execute, resolve, teacher_cache
from wscat_jax.pipeline.plan import make_plan
from wscat_jax.teachers import colors, features
from wscat_jax.utils import files, plugins
from wscat_jax.utils.errors import UserError

CLASSES = ("red", "green", "blue")


def by_color():
    def logits(images):
        return 30 * jnp.mean(images, axis=(1, 2))

    logits.class_names, logits.normalises_input = CLASSES, True
    return logits


@pytest.fixture
def keys(tmp_path):
    rng = np.random.default_rng(0)
    for channel, name in enumerate(CLASSES):
        for split, count in (("train", 10), ("unlabeled", 10), ("test", 4)):
            folder = tmp_path / "images" / split / name
            folder.mkdir(parents=True)
            for number in range(count):
                pixels = rng.integers(0, 100, (32, 32, 3), np.uint8)
                pixels[..., channel] += 120
                Image.fromarray(pixels).save(folder / f"{number}.png")
    return {
        "data.path": str(tmp_path / "images"),
        "data.image_size": 8,
        "data.num_views": 200,
        "teacher.model": f"{__name__}:by_color",
        "method": "uat",
        "model": "tiny",
        "train.epochs": 10,
        "train.batch_size": 16,
        "train.pseudo_validation": 0.2,
    }


def plan_of(keys, workdir, peers=()):
    given = config.update(flags.load_config("custom:pretrained"), keys)
    return make_plan(resolve.for_training(config.freeze(given), workdir), peers)


def train(keys, workdir):
    key_flags = [f"--config.{name}={value}" for name, value in keys.items()]
    main.run(["train", "--config=custom:pretrained", f"--workdir={workdir}", *key_flags])
    return files.read_json(workdir / "training.json")


@pytest.fixture(autouse=True)
def _trust_the_teacher():
    with plugins.scope():
        plugins.trust([f"{__name__}:by_color"])
        yield


@pytest.mark.parametrize("soft_labels", [True, False])
def test_a_view_gets_the_label_of_what_it_shows_and_never_validates(keys, soft_labels, tmp_path):
    plan = plan_of(keys | {"train.soft_labels": soft_labels}, tmp_path / "run")
    student, data, pseudo = plan.student, plan.run.data, plan.teacher.pseudo_label()
    targets = execute._student_targets(plan, pseudo, None)
    labels = targets.pseudo_label_probs.argmax(axis=-1) if soft_labels else targets.labels
    class_of_channel = np.array([data.class_names.index(name) for name in CLASSES])

    held_out = np.setdiff1d(data.training_rows, student.views.source_rows)
    assert len(held_out) == len(targets.validation.labels) == 6 + 6
    assert not np.isin(held_out, [*student.sampler.labeled, *student.sampler.unlabeled]).any()
    np.testing.assert_array_equal(pseudo.rows, data.split.unlabeled)

    agreements = []
    for images, rows in student.batches(range(30)):
        colors = images.mean(axis=(-3, -2))
        *_, runner_up, strongest = np.moveaxis(np.sort(colors), -1, 0)
        # The teacher draws a view at the files' size, so it may differ where two colours are close.
        is_clear_view = (rows >= len(student.images)) & (strongest > runner_up + 10)
        shown = class_of_channel[colors.argmax(axis=-1)]
        agreements += list((labels[rows] == shown)[is_clear_view])
    assert len(agreements) > 300
    assert all(agreements)
    source_rows = [student.views.source_row(index) for index in range(200)]
    source_classes = class_of_channel[student.images[source_rows].mean(axis=(1, 2)).argmax(axis=-1)]
    assert np.mean(labels[len(student.images) :] != source_classes) > 0.2


@pytest.mark.slow
@pytest.mark.usefixtures("no_evaluation")
def test_the_student_learns_the_colours_and_no_table_lists_a_view(keys, tmp_path):
    info = train(keys, tmp_path / "run")
    assert (info["num_labeled"], info["num_unlabeled"], info["num_views"]) == (30, 30, 200)
    assert info["validation_accuracy"] == 100
    rows = (tmp_path / "run/to_label.csv").read_text("utf-8-sig").splitlines()[1:]
    assert len(rows) == 30
    assert all(row.startswith("unlabeled/") for row in rows)

    (tmp_path / "run/model.safetensors").unlink()
    arrays = dict(np.load(tmp_path / "run/pseudo_labels.npz"))
    del arrays["view_probabilities"]
    np.savez(tmp_path / "run/pseudo_labels.npz", **arrays)
    with pytest.raises(UserError, match="lacks the pseudo-labels of the run's 200 views"):
        train(keys, tmp_path / "run")


@pytest.mark.slow
@pytest.mark.usefixtures("no_evaluation")
@pytest.mark.parametrize("teacher", ["frozen", "standard"])
def test_images_that_all_have_labels_get_a_teacher_for_their_views(
    keys, teacher, tmp_path, monkeypatch
):
    monkeypatch.setattr(features, "SIDE", 16)
    shutil.rmtree(tmp_path / "images/unlabeled")
    model = write_encoder(tmp_path / "encoder", patch_size=8) if teacher == "frozen" else "tiny"
    keys |= {"teacher.method": teacher, "teacher.model": model, "teacher.epochs": 20}
    info = train(keys, tmp_path / "run")
    assert (info["num_unlabeled"], info["uses_unlabeled"], info["num_views"]) == (0, False, 200)
    assert read_settings(tmp_path / "run").train.unlabeled_share > 0.7
    plan = plan_of(keys | {"teacher.model": str(model)}, tmp_path / "next", [tmp_path / "run"])
    assert plan.teacher.pseudo_label().view_probabilities.shape == (200, 3)
    assert "pseudo_labels.npz" in plan.teacher.description


@pytest.mark.parametrize("change", [{"data.num_views": 100}, {"train.pseudo_validation": 0.1}])
def test_runs_with_other_views_share_no_teacher(keys, change, tmp_path):
    run = plan_of(keys, tmp_path / "run").run
    run.workdir.root.mkdir()
    run.register()
    run.workdir.pseudo_labels.touch()

    def find(changes):
        settings = run.settings.updated(changes)
        return teacher_cache.find_labels(settings, run.config, [run.workdir.root])

    assert find({"train.learning_rate": 0.5}) == run.workdir.pseudo_labels
    assert find(change) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "trades"}, "Views need a teacher to label them, but trades has none"),
        ({"data.pseudo_labels": "labels.npz"}, "but data.pseudo_labels replaces it"),
        ({"data.num_views": 10**6, "data.image_size": 128}, "would take 46 GiB"),
    ],
)
def test_views_that_cannot_be_made_are_refused(keys, change, message, tmp_path):
    with pytest.raises(UserError, match=message):
        plan_of(keys | change, tmp_path / "run")


@pytest.fixture
def color_blind_teacher(keys, tmp_path, monkeypatch):
    """Keys for a frozen teacher whose features are noise, and for automatic views."""

    def encode(encoder, originals, rows):
        return np.random.default_rng(len(rows)).normal(size=(len(rows), 16)).astype(np.float16)

    monkeypatch.setattr(features, "encode", encode)
    del keys["data.num_views"]
    encoder = write_encoder(tmp_path / "encoder")
    return keys | {"teacher.model": str(encoder), "train.epochs": 40}


def test_the_frozen_teacher_sees_colours_that_its_encoder_ignores(color_blind_teacher, tmp_path):
    plan = plan_of(color_blind_teacher, tmp_path / "run")
    data, views, pseudo = plan.run.data, plan.student.views, plan.teacher.pseudo_label()
    assert pseudo.check.outcomes(data.known_labels).mean() > 0.9
    class_of_channel = np.array([data.class_names.index(name) for name in CLASSES])
    shown = class_of_channel[views.pixels.mean(axis=(1, 2)).argmax(axis=-1)]
    source_rows = [views.source_row(index) for index in range(len(views))]
    inherited = class_of_channel[plan.student.images[source_rows].mean(axis=(1, 2)).argmax(axis=-1)]
    is_right = pseudo.view_probabilities.argmax(axis=-1) == shown
    assert is_right.mean() > (inherited == shown).mean()


def test_a_weak_teacher_gets_only_the_views_that_are_stated(
    color_blind_teacher, tmp_path, monkeypatch
):
    monkeypatch.setattr(colors, "histograms", lambda pixels, rows: np.ones((len(rows), 4)))
    plan = plan_of(color_blind_teacher, tmp_path / "run")
    assert (plan.student.num_views, plan.student.sampler.num_labeled) == (0, 8)
    stated = plan_of(color_blind_teacher | {"data.num_views": 50}, tmp_path / "run")
    assert stated.student.num_views == 50
