"""The labelling loop. The runs are registered and not trained, since labels are the subject."""

import csv
import shutil

import pytest

from launch import flags
from tests.support import write_folders
from wscat_jax import config
from wscat_jax.pipeline import resolve
from wscat_jax.utils import files


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counts = {"train/a": 5, "train/b": 5, "unlabeled": 20, "test/a": 1, "test/b": 1}
    return write_folders(tmp_path / "images", counts)


def begin(name, rows="", start_from="", table=None):
    if rows:
        files.user_path(table := f"{name}.csv").write_text(f"path,label\n{rows}")
    keys = {"data.path": "images", "data.labels": table or "", "train.start_from": start_from}
    run = resolve.for_training(
        config.freeze(config.update(flags.load_config("custom"), keys)), files.run_path(name)
    )
    with run.lock():
        run.register()
        run.save_labels()
    return run


def classes(run):
    dataset = run.data.dataset
    pairs = zip(dataset.file_names, dataset.train.labels, strict=False)
    return {name: dataset.class_names[label] for name, label in pairs if label >= 0}


def rows(numbers, label):
    return "".join(f"unlabeled/{number:04}.png,{label}\n" for number in numbers)


def test_labels_accumulate_and_are_counted_by_their_source(tmp_path):
    begin("one", rows(range(4), "a"))
    begin("two", rows(range(4, 7), "b") + rows(range(4), ""), "one")
    third = begin("three", rows([0, 7, 8], "a"), "two")
    assert len(classes(third)) == 10 + 4 + 3 + 2
    assert third.data.label_sources == {
        "class folders": 12,
        **{str(tmp_path / f"{name}.csv"): n for name, n in (("one", 4), ("two", 3), ("three", 2))},
    }
    assert "Labels: 21, of which 12 from class folders, 4 from" in third.data.describe()
    for name in ("one", "two"):
        shutil.rmtree(name)
    assert classes(begin("three", start_from="two", table="three.csv")) == classes(third)


def test_a_correction_lasts_and_the_whole_table_can_be_taken_away():
    begin("one", rows([0], "a") + "train/b/0004.png,")
    begin("two", rows([0], "b") + "train/a/0001.png,b", "one")
    third = classes(begin("three", start_from="two"))
    assert third["unlabeled/0000.png"] == third["train/a/0001.png"] == "b"
    assert "train/b/0004.png" not in third
    assert classes(begin("afresh", table="three/all_labels.csv")) == third
    with files.user_path("three/all_labels.csv").open(encoding="utf-8-sig") as table:
        assert next(csv.DictReader(table)) == {
            "path": "test/a/0000.png",
            "label": "a",
            "source": "class folders",
        }


def test_a_label_follows_its_image_and_never_its_name(root, caplog):
    begin("one", rows(range(3), "a"))
    (root / "unlabeled/0000.png").rename(root / "unlabeled/moved.png")
    (root / "unlabeled/0001.png").rename(root / "train/b/moved.png")
    (root / "unlabeled/0009.png").replace(root / "unlabeled/0002.png")
    second = classes(begin("two", start_from="one"))
    assert (second["unlabeled/moved.png"], second["train/b/moved.png"]) == ("a", "b")
    assert len(second) == 12
    assert "1 labels of the earlier run are left out" in caplog.text


def test_a_run_of_format_1_hands_on_its_table(caplog):
    first = begin("one", rows(range(4), "a"))
    first.workdir.label_record.unlink()
    files.write_json(first.workdir.config, first.config._asdict())
    assert len(classes(begin("two", rows([5], "b"), "one"))) == 15
    files.user_path("one.csv").unlink()
    assert len(classes(begin("three", rows([5], "b"), "one"))) == 11
    assert "earlier run's table are left out" in caplog.text
