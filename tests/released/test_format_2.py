"""The runs of format 2, and their rules for data. `write_samples.py` describes the sample."""

import shutil
from pathlib import Path

import pytest

from launch import main
from tests.released.samples import (
    assert_evaluates_to_its_figures,
    assert_resumes,
    contents,
    unpack_small,
)
from tests.support import read_results, read_settings
from wscat_jax.pipeline import resolve


@pytest.fixture(autouse=True)
def _sample(tmp_path, monkeypatch):
    unpack_small("1056fe9", tmp_path, monkeypatch)


def test_reading_it_writes_nothing():
    before = contents("finished")
    assert "69.72" in main.run(["tables", "finished"])
    assert "L2" in main.run(["tables", "finished/epsilon-0.25-l2"])
    assert "Natural" in main.run(["compare", "finished", "finished"])
    assert contents("finished") == before


@pytest.mark.slow
@pytest.mark.usefixtures("one_device", "no_report", "optimized")
@pytest.mark.parametrize("name", ["finished", "finetuned"])
def test_it_is_evaluated_to_its_figures(name):
    assert_evaluates_to_its_figures(Path(name))


def test_its_run_trains_on_what_it_began_with_and_is_tested_on_the_rest():
    def load():
        return resolve.for_training(read_settings(Path("stopped")), Path("stopped")).data

    before = load()
    shutil.copy("photos/train/red/red-0.jpg", "photos/test/red/copy.jpg")
    after = load()
    assert after.left_out == {"test": 1}
    assert sorted(after.test_names(1000)) == sorted(before.test_names(1000))
    assert after.split.labeled.tolist() == before.split.labeled.tolist()


def test_its_finetuned_model_predicts_without_the_encoders_folder():
    Path("vit").rename("gone")
    rows = main.run(["predict", "--workdir=finetuned", "photos/test"]).splitlines()[1:]
    right = []
    for row in rows:
        path, label, _ = row.split(",")
        right.append(Path(path).parent.name == label)
    natural = read_results(Path("finetuned"))["accuracy"]["natural"]
    assert 100 * sum(right) / len(right) == pytest.approx(natural)


@pytest.mark.slow
@pytest.mark.usefixtures("one_device", "no_evaluation", "optimized")
def test_its_stopped_run_resumes():
    assert_resumes(Path("stopped"), Path("finetuned"), rtol=2e-2)
