"""What the release at commit e785177 stored. `../shared/README.md` describes its samples."""

import csv
import io
import json
import shutil
import tarfile

import numpy as np
import pytest

from launch import main
from tests.support import epochs, read_results, read_settings
from wscat_jax.data.prepared import prepare
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir


@pytest.fixture
def samples(shared, tmp_path, monkeypatch):
    with tarfile.open(shared / "released/e785177.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def pgd_column(*directories):
    rows = csv.DictReader(io.StringIO(main.run(["tables", "--format=csv", *directories])))
    return [(row["Runs"], float(row["PGD"])) for row in rows]


def test_its_results_are_tabulated_and_a_copy_counts_once(samples):
    shutil.copytree("finished", "copy")
    other = round(read_results(samples / "finished/epsilon-0.1")["accuracy"]["pgd"], 2)
    assert pgd_column("finished", "copy", "copy/epsilon-0.1") == [("1", 69.72), ("1", other)]
    retrained = read_results(samples / "copy") | {"train_seconds": 1.0}
    files.write_json(samples / "copy/results.json", retrained)
    with pytest.raises(UserError, match="are of different models"):
        pgd_column("copy/epsilon-0.1")


@pytest.mark.usefixtures("one_device", "no_report", "optimized")
@pytest.mark.slow
def test_it_is_evaluated_to_its_figures_and_keeps_its_other_radius(samples):
    before, other = read_results(samples / "finished"), pgd_column("finished/epsilon-0.1")
    main.run(["evaluate", "--workdir=finished"])
    after = read_results(samples / "finished")
    assert set(after) >= set(before)
    rounded = {"by_confidence", "nrf_distance", "theory"}  # Each processor rounds these otherwise.
    assert {key for key in before if after[key] != before[key]} - rounded == {
        "eval",
        "interval",
        "same_images",
        "worst_case",
        "verdict",
    } & set(before)
    assert after["interval"] | {"mean": None} == before["interval"] | {"mean": None}
    assert after["nrf_distance"] == pytest.approx(before["nrf_distance"], rel=0.05)
    assert after["theory"]["rho"] == pytest.approx(before["theory"]["rho"], rel=1e-3)
    assert after["by_confidence"]["accuracy"] == before["by_confidence"]["accuracy"]
    assert pgd_column("finished/epsilon-0.1") == other


@pytest.mark.usefixtures("one_device", "no_evaluation", "optimized")
@pytest.mark.slow
def test_its_stopped_run_resumes(samples):
    keys = "data.path=photos model=photo-10-1 train.epochs=40 eval.attacks=pgd"
    flags = [f"--config.{key}" for key in keys.split()]
    main.run(["train", "--config=custom:pretrained", "--workdir=stopped", *flags])
    assert epochs(samples / "stopped")[-1]["loss"] == pytest.approx(1.049, abs=0.05)


def test_its_training_images_are_taken_from_its_data_while_that_is_unchanged(samples):
    workdir = Workdir(samples / "finished")
    data, seen = prepare(read_settings(workdir.root).data, 1), open_run(workdir).seen_images()
    assert not seen.warnings
    assert np.isin(data.seen_images.hashes, seen.hashes).all()
    files.write_json(workdir.config, files.read_json(workdir.config) | {"data": "other images"})
    assert "not all on record" in open_run(workdir).seen_images().warnings[0]


@pytest.mark.parametrize(("model", "optimizer"), [("my:net", "muon_conv"), ("photo-10-1", "muon")])
def test_a_users_network_keeps_the_muon_that_it_began_with(model, optimizer, samples):
    stored = files.read_json(samples / "stopped/config.json")
    stored["config"]["model"] = model
    (samples / "stopped/config.json").write_text(json.dumps(stored))
    assert read_settings(samples / "stopped").train.optimizer == optimizer
