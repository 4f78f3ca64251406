"""A command deletes or replaces only its own files, and shows no stale figure."""

import csv
import json
import shutil
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.flax
import safetensors.numpy

import wscat_jax
from launch import main
from tests.external.test_external_model import _by_level, write_levels
from tests.external.test_guesses import audit
from tests.support import read_results, read_settings
from tests.sweeps.test_sweeps import pretend
from wscat_jax.models import model_file, tensor_files
from wscat_jax.report import page, radii
from wscat_jax.sweeps import runner, summary_files
from wscat_jax.utils.errors import UserError

QUICK = "--config.eval.theory=false"


def contents(folder):
    """Returns the bytes of every file below the folder, by its path."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_changed_model_removes_only_this_runs_own_results(finished, unbroken, no_report):
    main.run(["evaluate", f"--workdir={finished}", "--epsilon=0.2", QUICK])
    own = finished / "epsilon-0.2"
    others = [shutil.copytree(unbroken, finished / name) for name in ("epsilon-4", "test-2")]
    others.append(shutil.copytree(own, finished / "epsilon-0.2-before"))
    others.append(shutil.copytree(own, finished / "epsilon-0.3"))
    (others[-1] / "results.json").write_text("{")
    (finished / "test-notes.txt").write_text("mine")
    before = list(map(contents, others))
    model = wscat_jax.load(finished)
    model.variables["params"]["fc"]["bias"] += np.arange(10)
    (finished / "model.safetensors").write_bytes(model_file.to_bytes(model))
    main.run(["evaluate", f"--workdir={finished}", QUICK])
    assert not (own / "results.json").exists()
    assert list(map(contents, others)) == before


@pytest.mark.parametrize("name", ["config.json", "report.html", "results.json"])
def test_results_are_not_written_over_other_files(name, finished):
    (finished / "epsilon-0.2").mkdir()
    (finished / "epsilon-0.2" / name).write_text('{"mine": 1}')
    before = contents(finished)
    with pytest.raises(UserError, match=r"another run|did not write"):
        main.run(["evaluate", f"--workdir={finished}", "--epsilon=0.1,0.2"])
    assert contents(finished) == before


@pytest.mark.parametrize("version", [2, 3, 4])
def test_results_of_a_newer_format_are_neither_read_nor_replaced(version, finished):
    newer = json.dumps(read_results(finished) | {"format_version": version})
    (finished / "results.json").write_text(newer)
    for command in (["tables", str(finished)], ["evaluate", f"--workdir={finished}"]):
        with pytest.raises(UserError, match=f"version {version}, and this release reads up to 1"):
            main.run(command)
    assert (finished / "results.json").read_text() == newer


def test_nobody_is_told_to_delete_a_file_of_their_own(finished, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    safetensors.flax.save_file(
        {"x": jnp.ones(2, jnp.float8_e4m3fn)}, tmp_path / "model.safetensors"
    )
    assert tensor_files.read(tmp_path / "model.safetensors")["x"].tolist() == [1, 1]
    (finished / "theirs").mkdir()
    for folder in (tmp_path, finished / "theirs"):
        (folder / "model.safetensors").write_text("cut short")
        with pytest.raises(UserError, match="Cannot read") as refusal:
            tensor_files.read(folder / "model.safetensors")
        assert "Delete" not in str(refusal.value)


def test_an_export_replaces_neither_an_edit_nor_a_run(unbroken, finished, tmp_path):
    command, out = ["export", f"--workdir={unbroken}", "--format=pytorch"], tmp_path / "out"
    main.run([*command, f"--out={out}"])
    with (out / "model.py").open("a") as file:
        file.write("# My edit.\n")
    main.run([*command, f"--out={tmp_path / 'tuned'}"])
    weights = tmp_path / "tuned/model.safetensors"
    tuned = {name: 2 * tensor for name, tensor in tensor_files.read(weights).items()}
    weights.write_bytes(safetensors.numpy.save(tuned, tensor_files.read_metadata(weights)))
    (finished / "model.safetensors").unlink()
    for folder, cause in (
        (out, "has been edited"),
        (weights.parent, "has been edited"),
        (finished, "work directory of a run"),
    ):
        before = contents(folder)
        with pytest.raises(UserError, match=cause):
            main.run([*command, f"--out={folder}"])
        assert contents(folder) == before


@pytest.mark.parametrize(
    "command",
    [
        "export --workdir={run} --format=safetensors --out={out}",
        "evaluate --workdir={run} --save-adversarial={out}",
        "compare {run} {run} --out={out}",
    ],
)
def test_an_output_replaces_only_an_earlier_one_of_its_kind(command, finished, tmp_path):
    out = tmp_path / "out.npz"
    arguments = command.format(run=finished, out=out).split()
    main.run(arguments)
    main.run(arguments)
    np.savez(out, mine=np.ones(3))
    with pytest.raises(UserError, match="no earlier output of this kind"):
        main.run(arguments)
    assert list(np.load(out)) == ["mine"]


@pytest.fixture
def sweep(unbroken, tiny_flags, tmp_path, monkeypatch):
    """Runs a sweep whose runs are copies, and returns the rows of its sweep.csv."""
    monkeypatch.setattr(
        runner, "train_and_evaluate", lambda settings, root, **_: pretend(unbroken, root, settings)
    )

    def rows(*flags):
        main.run(["sweep", f"--workdir={tmp_path}", *tiny_flags, *flags])
        return list(csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines()))

    return rows


def test_a_sweeps_summary_covers_the_runs_of_other_commands(sweep):
    sweep("--seeds=1,2,3", "--grid=train.beta=0")
    assert [row["Runs"] for row in sweep("--seeds=2", "--grid=train.beta=0")] == ["3"]
    rows = sweep("--seeds=2", "--grid=train.beta=1")
    assert {row["train.beta"]: row["Runs"] for row in rows} == {"0.0": "3", "1.0": "1"}


def test_a_config_of_a_sweep_may_be_a_link_to_another_disk(sweep, tmp_path, tmp_path_factory):
    (tmp_path / "train.beta=0").symlink_to(tmp_path_factory.mktemp("scratch"))
    assert [row["Runs"] for row in sweep("--seeds=1", "--grid=train.beta=0")] == ["1"]


def test_a_job_reads_the_runs_only_once_it_is_its_turn(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(summary_files.comparison, "render", lambda parts: "")
    settings = read_settings(unbroken)
    pretend(unbroken, tmp_path / "seed1", settings)
    arguments = {"root": tmp_path, "own": [tmp_path / "seed1"]}
    job = threading.Thread(target=summary_files.write, kwargs=arguments)
    with summary_files._turn(tmp_path):
        job.start()
        job.join(0.5)
        pretend(unbroken, tmp_path / "seed2", settings.updated({"seed": 2}))
    job.join()
    assert "2 runs" in (tmp_path / "sweep.csv").read_text()


def test_files_of_one_name_are_two_configs_of_a_sweep(sweep, tmp_path):
    rows = sweep("--seeds=1", "--grid=data.pseudo_labels=/b/labels.npz,/a/labels.npz")
    assert [row["data.pseudo_labels"] for row in rows] == ["labels.npz (2)", "labels.npz (1)"]
    html = (tmp_path / "sweep.html").read_text()
    assert "pseudo_labels=labels.npz (1)" in html and "pseudo_labels=labels.npz (2)" in html
    assert "/a/" not in html


@pytest.mark.parametrize("name", ["sweep.csv", "sweep.html"])
def test_a_sweep_keeps_a_users_file_of_its_own_name(name, sweep, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="No sweep wrote"):
        sweep("--seeds=1")
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


@pytest.fixture
def audited(tmp_path, monkeypatch):
    """The data of an audit at two radii, whose results lie beside it."""
    monkeypatch.setattr(page, "render", lambda *args: "")
    monkeypatch.setattr(radii, "render", lambda *args: "")
    data = write_levels(tmp_path / "images/test")
    audit(_by_level, data, "--epsilon=0.001,0.002")
    assert len(figures(data)) == 3
    return data


def figures(data):
    """Returns the relative paths of the results and curves that the audit of `data` has stored."""
    paths = [*data.parent.glob("audit/**/results.json"), *data.parent.glob("audit/*.csv")]
    return [str(path.relative_to(data.parent / "audit")) for path in paths]


def test_an_audit_on_new_test_images_leaves_no_figure_of_the_old_ones(audited):
    write_levels(audited / "test", count=6)
    assert audit(_by_level, audited)["num_images"]["natural"] == 72
    assert figures(audited) == ["results.json"]


@pytest.mark.parametrize(
    "changed",
    [lambda x: _by_level(x - x.mean() + 0.5), lambda x: _by_level(jnp.round(255 * x) / 255)],
)
def test_a_changed_model_that_is_refused_leaves_no_figure(changed, audited):
    with pytest.raises(UserError, match=r"its batch|no gradient"):
        audit(changed, audited, "--config.data.resize=own")
    assert figures(audited) == []
    assert (audited.parent / "audit/evaluation.npz").exists()


def test_a_mistake_in_a_command_removes_no_figure(audited):
    for flag in ("--config.data.classes=a,b", "--config.data.path=nowhere"):
        with pytest.raises(UserError):
            audit(_by_level, audited, flag)
    with pytest.raises(UserError, match="returns a str"):
        audit("no model", audited)
    assert len(figures(audited)) == 3
