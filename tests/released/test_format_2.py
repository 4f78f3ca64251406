"""What the release at commit 1056fe9 stored. `../shared/README.md` describes its samples."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from launch import main
from tests.support import epochs, read_results, read_settings
from wscat_jax.pipeline import resolve
from wscat_jax.utils.errors import UserError


@pytest.fixture(autouse=True)
def _samples(shared, tmp_path, monkeypatch):
    with tarfile.open(shared / "released/1056fe9.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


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
    before = read_results(Path(name))
    main.run(["evaluate", f"--workdir={name}"])
    after = read_results(Path(name))
    for key in ("accuracy", "num_images", "label_sources", "train_seconds"):
        assert after.get(key) == before.get(key)


def test_a_figure_that_its_warning_shows_to_be_false_is_not_shown():
    path = Path("finished/results.json")
    warning = "7 of the 360 test images are also among the training images of this model."
    path.write_text(json.dumps(json.loads(path.read_text()) | {"warnings": [warning]}))
    printed = main.run(["tables", "finished"])
    assert warning in printed
    assert "69.72" not in printed
    with pytest.raises(UserError, match="are false"):
        main.run(["compare", "finished", "finished"])


def test_its_run_trains_on_what_it_began_with_and_is_tested_on_the_rest():
    def load():
        return resolve.for_training(read_settings(Path("stopped")), Path("stopped")).data

    before, copied = load(), next(Path("photos/train/hat").iterdir())
    shutil.copy(copied, "photos/test/hat")
    after = load()
    assert after.left_out == {"test": 1}
    assert sorted(after.test_names(1000)) == sorted(before.test_names(1000))
    assert after.split.labeled.tolist() == before.split.labeled.tolist()


def test_its_finetuned_model_predicts_without_the_encoders_folder():
    Path("vit").rename("gone")
    rows = main.run(["predict", "--workdir=finetuned", "photos/test"]).splitlines()[1:]
    right = [Path(path).parent.name == label for path, label, _ in (r.split(",") for r in rows)]
    natural = read_results(Path("finetuned"))["accuracy"]["natural"]
    assert 100 * sum(right) / len(right) == pytest.approx(natural)


@pytest.mark.slow
@pytest.mark.usefixtures("one_device", "no_evaluation", "optimized")
def test_its_stopped_run_resumes():
    main.run(["train", "--workdir=stopped"])
    last = epochs(Path("stopped"))[-1]
    assert (last["epoch"], last["loss"]) == (400, pytest.approx(1.108, abs=0.05))
