"""What the release at commit 1056fe9 stored. `../shared/README.md` describes its samples."""

import tarfile
from pathlib import Path

import pytest

from launch import main
from tests.support import epochs, read_results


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
    for key in ("accuracy", "num_images", "worst_case", "label_sources", "train_seconds"):
        assert after.get(key) == before.get(key)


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
