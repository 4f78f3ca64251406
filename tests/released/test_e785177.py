"""The runs of the second release of format 1. `write_samples.py` describes its sample."""

import csv
import io
import json
import shutil

import numpy as np
import pytest

from launch import main
from tests.released.samples import assert_resumes, unpack_small
from tests.released.write_samples import COMMON_KEYS, PRETRAINED_KEYS
from tests.support import read_results, read_settings
from wscat_jax.data.prepared import prepare
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir


@pytest.fixture
def samples(tmp_path, monkeypatch):
    """The folder of the unpacked sample, which is also the current directory."""
    unpack_small("e785177", tmp_path, monkeypatch)
    return tmp_path


def pgd_column(*directories):
    """Returns the number of runs and the PGD accuracy in each row of these directories' table."""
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
    before = read_results(samples / "finished")
    other = pgd_column("finished/epsilon-0.1")
    main.run(["evaluate", "--workdir=finished"])
    after = read_results(samples / "finished")
    assert set(after) >= set(before)
    del after["per_class"]["robust"]  # That release had no such entry.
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
    assert not open_run(Workdir(samples / "finished")).results().warnings  # The note has gone.


@pytest.mark.usefixtures("one_device", "no_evaluation", "optimized")
@pytest.mark.slow
def test_its_stopped_run_resumes_with_its_command(samples):
    flags = [f"--config.{key}={value}" for key, value in (COMMON_KEYS | PRETRAINED_KEYS).items()]
    flags.append("--config=custom:pretrained")
    assert_resumes(samples / "stopped", samples / "pretrained", *flags, rtol=2e-2)


def test_its_training_images_are_taken_from_its_data_while_that_is_unchanged(samples):
    workdir = Workdir(samples / "finished")
    data = prepare(read_settings(workdir.root).data, 1)
    seen = open_run(workdir).seen_images()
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
