"""Splits that a table's column gives, and folders that only look like splits or like classes."""

import pytest

from tests.support import write_folders
from wscat_jax.data import label_record, layout
from wscat_jax.data.prepared import prepare
from wscat_jax.data.sources import DataContext, LoadMode
from wscat_jax.settings import DataSettings
from wscat_jax.utils.errors import UserError

SPLITS = ["train"] * 12 + ["val"] * 4 + ["test"] * 4
TEST_NAMES = [f"x/{number:04}.png" for number in range(16, 20)]


def load(root, lines, load_mode=LoadMode.TRAIN, **context):
    (root / "labels.csv").write_text("\n".join(lines))
    settings = DataSettings(path=str(root), labels=str(root / "labels.csv"))
    return prepare(settings, 1, load_mode=load_mode, context=DataContext(**context))


def table(splits, header="path,label,split", folder="x"):
    rows = [f"{folder}/{n:04}.png,{'ab'[n % 2]},{split}" for n, split in enumerate(splits)]
    return [header, *rows]


def by_folder(root, labels):
    write_folders(root, dict.fromkeys(labels, 10))
    rows = [f"{name}/{n:04}.png,{label}" for name, label in labels.items() for n in range(10)]
    return ["path,label", *rows]


@pytest.fixture
def root(tmp_path):
    return write_folders(tmp_path, {"x": 20})


@pytest.mark.parametrize(
    "lines",
    [
        table(SPLITS),
        table(SPLITS, "path,label,Data set"),
        table(["Training"] * 12 + ["VALID"] * 4 + ["test_set"] * 4, "path,label,Split"),
    ],
)
def test_the_column_gives_the_split(lines, root):
    data = load(root, lines)
    assert (len(data.split.labeled), len(data.split.validation)) == (12, 4)
    for load_mode in LoadMode:
        assert sorted(load(root, lines, load_mode).test_names(20)) == TEST_NAMES


def test_the_column_holds_images_out_of_a_train_folder_and_puts_none_back(tmp_path):
    write_folders(tmp_path / "one", {"train": 20})
    assert len(load(tmp_path / "one", table(SPLITS, folder="train")).dataset.test.labels) == 4
    write_folders(tmp_path / "two", {"test": 20})
    with pytest.raises(UserError, match="row 2 gives the split 'train' to an image in test/"):
        load(tmp_path / "two", table(SPLITS, folder="test"))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (table([*SPLITS[:19], "holdout"]), "row 21 gives the unknown split 'holdout'"),
        (table(["train", "holdout"] * 10, "path,label,partition"), "unknown split 'holdout'"),
        (table(["Training", "PublicTest"] * 10, "path,label,x"), "unknown split 'PublicTest'"),
        (table([False, True] * 10, "path,label,is_valid"), "unknown split 'False'"),
        (table([0, 1] * 10), "row 2 gives the unknown split '0'"),
        (table([*SPLITS[:19], ""]), "row 21 gives no split"),
        ([*table(SPLITS), "x/0000.png,a,test"], "give x/0000.png different splits"),
    ],
)
def test_an_unclear_split_is_refused(lines, message, root):
    with pytest.raises(UserError, match=message):
        load(root, lines)


@pytest.mark.parametrize(
    "lines", [table([""] * 20), table(["test", *[""] * 19], "path,label,note")]
)
def test_other_columns_give_no_split(lines, root):
    assert load(root, lines).is_test_held_out


def test_a_later_run_inherits_the_splits_with_the_labels(root):
    first = load(root, table(SPLITS))
    record = label_record.from_manifest(first.dataset.manifest)
    later = load(root, ["path,label", "x/0016.png,a"], labels=record)
    assert (later.fingerprint, later.test_fingerprint) == (
        first.fingerprint,
        first.test_fingerprint,
    )


@pytest.mark.parametrize(
    "labels",
    [
        {"control": "control", "placebo": "placebo", "test": "test"},
        {"control": "0", "placebo": "1", "Test": "2"},
        {"bus": "bus", "car": "car", "train": "train"},
    ],
)
def test_a_class_may_be_named_like_a_split(labels, tmp_path):
    lines = by_folder(tmp_path, labels)
    audited, trained = load(tmp_path, lines, LoadMode.TEST), load(tmp_path, lines)
    audited.check_testable(is_external=True)
    assert audited.class_names == trained.class_names == tuple(labels.values())
    assert (len(audited.split.test), len(trained.split.test)) == (30, 6)


def test_a_test_folder_with_one_of_the_classes_is_still_a_split(tmp_path):
    lines = by_folder(tmp_path, {"cats": "cat", "dogs": "dog", "test": "dog"})
    assert {name[:5] for name in load(tmp_path, lines).test_names(30)} == {"test/"}


@pytest.mark.parametrize("load_mode", [LoadMode.TEST, LoadMode.KNOWN_CLASSES])
@pytest.mark.parametrize(
    "splits",
    [("training_set", "test_set"), ("a", "b"), ("training_set/training_set", "test_set/test_set")],
)
def test_folders_that_may_be_splits_are_not_taken_for_classes(splits, load_mode, tmp_path):
    write_folders(tmp_path, {f"{split}/{name}": 3 for split in splits for name in ("cats", "dogs")})
    with pytest.raises(UserError, match="may be splits or classes"):
        prepare(DataSettings(path=str(tmp_path)), 1, load_mode=load_mode)


@pytest.mark.parametrize("splits", [("training_set", "test_set"), ("all/train", "all/val")])
def test_a_table_does_not_pool_folders_that_look_like_splits(splits, tmp_path):
    folders = {f"{split}/{name}": name for split in splits for name in ("cats", "dogs")}
    with pytest.raises(UserError, match="look like splits"):
        load(tmp_path, by_folder(tmp_path, folders), LoadMode.TEST)


def test_folders_that_a_model_names_as_classes_are_no_splits(tmp_path):
    write_folders(tmp_path, {f"{name}/{time}": 2 for name in ("Cat", "dog") for time in "ab"})
    context = DataContext(class_names=("cat", "dog"))
    data = prepare(DataSettings(path=str(tmp_path)), 1, load_mode=LoadMode.TEST, context=context)
    assert (data.class_names, len(data.split.test)) == (("Cat", "dog"), 8)


def test_a_folder_that_is_named_for_training_too_is_not_held_out():
    assert list(map(layout.likely_split, ["val_train", "seg_test", "cats"])) == [
        "train",
        "test",
        "",
    ]
