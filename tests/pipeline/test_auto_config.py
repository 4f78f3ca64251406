import jax
import numpy as np
import pytest

from launch import flags
from wscat_jax import config as configuration
from wscat_jax.data.dataset import Dataset, Examples
from wscat_jax.data.prepared import Data
from wscat_jax.data.splits import Split
from wscat_jax.data.thumbnails import EMPTY
from wscat_jax.pipeline import auto_config, resolve
from wscat_jax.pipeline.request import Request, to_settings


@pytest.mark.parametrize(
    ("backend", "size", "expected"),
    [
        ("cpu", 100, ("wrn-10-1", "wrn-10-1", 8, 30)),
        ("cpu", 60_000, ("wrn-10-1", "wrn-10-1", 64, 1)),
        ("gpu", 2000, ("wrn-16-4", "wrn-16-4", 128, 300)),
        ("gpu", 60_000, ("wrn-28-4", "wrn-16-4", 128, 83)),
    ],
)
def test_open_keys_suit_the_data_but_given_and_stored_ones_hold(
    backend, size, expected, monkeypatch, tmp_path
):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    rows = np.arange(size)
    examples = Examples(np.broadcast_to(np.uint8(0), (size, 32, 32, 3)), rows % 2)
    split = Split(rows[: size // 2], rows[:0], rows[size // 2 :], size + rows)
    data = Data(Dataset(examples, examples, ("a", "b")), split, rows, rows, None, EMPTY)
    data.__dict__.update(fingerprint="train", test_fingerprint="test")
    given = configuration.update(flags.load_config("custom:fast"), {"teacher.epochs": 7})
    settings = configuration.freeze(given)
    monkeypatch.setattr(resolve, "prepare", lambda *args, **options: data)
    run = resolve.for_training(settings, tmp_path)
    chosen = run.settings
    sizes = chosen.model, chosen.teacher.model, chosen.train.batch_size, chosen.train.epochs
    assert sizes == expected
    assert (chosen.teacher.epochs, chosen.train.unlabeled_share) == (7, 0.5)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    run.register()
    assert to_settings(Request(given, {"teacher.epochs": 7}), tmp_path) == chosen


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ("fast", ("photo-10-2", "photo-10-2", 20, 0.75)),
        ("pretrained", ("photo-16-2", "", 80, 0.95)),
        ("fast,pretrained", ("photo-16-2", "", 80, 0.95)),
    ],
)
def test_photographs_get_a_network_that_shrinks_them(choices, expected):
    rows = np.arange(3000)
    examples = Examples(np.broadcast_to(np.uint8(0), (3000, 64, 64, 3)), rows % 2)
    split = Split(rows[:300], rows[:0], rows[300:], rows[:0])
    data = Data(Dataset(examples, examples, ("a", "b")), split, rows, rows, None, EMPTY)
    chosen = auto_config.choose(configuration.freeze(flags.load_config(f"custom:{choices}")), data)
    names = "model", "teacher.model", "train.epochs", "train.unlabeled_share"
    assert tuple(chosen.get(name, "") for name in names) == expected


def choose_for_photographs(num_images, keys=(), choices="pretrained"):
    rows = np.arange(num_images)
    examples = Examples(np.broadcast_to(np.uint8(0), (num_images, 64, 64, 3)), rows % 2)
    split = Split(rows[:16], rows[16:20], rows[20:], rows[:0])
    data = Data(Dataset(examples, examples, ("a", "b")), split, rows, rows, None, EMPTY)
    given = flags.load_config(f"custom:{choices}")
    configuration.update(given, {"precision": "float32", **dict(keys)})
    return auto_config.choose(configuration.freeze(given), data)


@pytest.mark.parametrize(
    ("num_images", "keys", "expected"),
    [
        (50, {}, 3200),
        (400, {}, 6600),
        (3000, {}, 4000),
        (9000, {}, 0),
        (400, {"precision": "bfloat16"}, 12_900),
        (400, {"train.epochs": 24}, 400),
        (400, {"train.epochs": 16}, 0),
        (400, {"train.minutes": 40 / jax.device_count()}, 3100),
        (400, {"method": "trades"}, 0),
        (400, {"method": "rst"}, 0),
        (400, {"data.pseudo_labels": "labels.npz"}, 0),
        (400, {"data.num_views": 5}, 5),
    ],
)
def test_fewer_images_and_more_time_give_more_views(num_images, keys, expected):
    assert choose_for_photographs(num_images, keys)["data.num_views"] == expected


def test_views_lengthen_a_run_on_few_images_but_add_no_validations():
    without, chosen = (
        choose_for_photographs(400, {"data.num_views": 0}),
        choose_for_photographs(400),
    )
    assert (without["train.epochs"], chosen["train.epochs"]) == (150, 282)
    assert chosen["train.validate_every"] == 94


def test_an_earlier_epoch_must_lead_by_more_on_fewer_validation_images():
    margins = [choose_for_photographs(size)["train.later_margin"] for size in (320, 5680)]
    assert margins == [10, 2.5]
