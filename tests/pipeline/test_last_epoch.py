"""The model of a run's last epoch is kept, evaluated and exported apart from the best one."""

import csv
import io
import shutil

import pytest
from safetensors.numpy import load_file

import wscat_jax
from launch import main
from tests.support import assert_trees_equal, epochs, read_results
from wscat_jax.pipeline import stages
from wscat_jax.training import devices
from wscat_jax.utils.errors import UserError


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


def table(*arguments):
    text = main.run(["tables", "--format=csv", *map(str, arguments)])
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.slow
@pytest.mark.parametrize("slow_average", [0, 0.9])
def test_the_last_epoch_is_the_network_that_was_validated_last(
    slow_average, unbroken, tiny_flags, tmp_path, monkeypatch, no_evaluation
):
    validated = []

    def validate(classifier, examples, **options):
        """Prefers an earlier epoch to a later one, and the slow average to the other."""
        validated.append(devices.to_host(classifier.variables))
        epoch, is_slow = divmod(len(validated) - 1, 2 if slow_average else 1)
        return {"val_natural": 50.0 - epoch, "val_cw": 30.0 - 2 * epoch + is_slow}

    monkeypatch.setattr(stages, "validate", validate)
    flags = [*tiny_flags, f"--config.data.pseudo_labels={unbroken}/pseudo_labels.npz"]
    flags += [f"--config.train.slow_average={slow_average}"]
    main.run(["train", f"--workdir={tmp_path}", *flags])
    best = validated[1 if slow_average else 0]
    assert_trees_equal(wscat_jax.load(tmp_path).variables, best)
    assert_trees_equal(wscat_jax.load(tmp_path / "last-epoch").variables, validated[-1])

    out = tmp_path / "last.safetensors"
    command = ["export", f"--workdir={tmp_path}", "--format=safetensors"]
    main.run([*command, "--last-epoch", f"--out={out}"])
    assert_trees_equal(load_file(out), load_file(tmp_path / "last-epoch/model.safetensors"))


def test_its_results_lie_apart_and_say_what_they_are(finished):
    with pytest.raises(UserError, match=r"has no results .* --last-epoch` first"):
        table(finished, "--last-epoch")
    before = contents(finished)
    printed = main.run(["evaluate", f"--workdir={finished}", "--last-epoch"])
    assert contents(finished) == before
    last = finished / "last-epoch"
    for text in (printed, (last / "report.html").read_text()):
        assert "This is the model of the last epoch, 3." in text
    assert "last_epoch" not in read_results(finished)
    assert read_results(last)["last_epoch"] == 3
    assert read_results(last)["validation_accuracy"] == epochs(finished)[-1]["val_natural"]

    assert ["Checkpoint" in row for row in table(finished)] == [False]
    assert [row["Checkpoint"] for row in table(finished, "--last-epoch")] == ["last"]
    both = table(finished, last)
    assert [(row["Checkpoint"], row["Runs"]) for row in both] == [("", "1"), ("last", "1")]


@pytest.mark.slow
def test_it_is_attacked_at_another_radius_and_compared(finished, tmp_path, no_report):
    main.run(["evaluate", f"--workdir={finished}", "--last-epoch"])
    main.run(["evaluate", f"--workdir={finished}", "--last-epoch", "--epsilon=0.1"])
    assert read_results(finished / "last-epoch/epsilon-0.1")["last_epoch"] == 3
    assert not (finished / "epsilon-0.1").exists()
    compare = ["compare", f"--out={tmp_path / 'page.html'}", str(finished)]
    printed = main.run([*compare, str(finished / "last-epoch")])
    assert "checkpoint (best and last)" in " ".join(printed.split())
    assert "(last epoch)" in main.run([*compare, str(finished), "--last-epoch", "--epsilon=0.1"])


def test_a_run_without_it_gets_it_from_its_checkpoint(finished, unbroken, no_evaluation):
    shutil.rmtree(finished / "last-epoch")
    with pytest.raises(UserError, match=r"no model of its last epoch\. Move \S*model.safetensors"):
        wscat_jax.load(finished / "last-epoch")
    (finished / "model.safetensors").unlink()
    main.run(["train", f"--workdir={finished}"])
    for folder in ("", "last-epoch"):
        assert_trees_equal(wscat_jax.load(finished / folder), wscat_jax.load(unbroken / folder))

    shutil.rmtree(finished / "last-epoch")
    shutil.rmtree(finished / "checkpoints")
    with pytest.raises(UserError, match=r"no model of its last epoch\.$"):
        wscat_jax.load(finished / "last-epoch")


def test_its_results_go_when_the_run_is_trained_again(finished, no_evaluation):
    shutil.copy(finished / "results.json", finished / "last-epoch")
    (finished / "model.safetensors").unlink()
    main.run(["train", f"--workdir={finished}"])
    assert not (finished / "last-epoch/results.json").exists()


def test_another_run_of_that_name_is_left_alone(finished, unbroken, no_evaluation, caplog):
    shutil.rmtree(finished / "last-epoch")
    other = shutil.copytree(unbroken, finished / "last-epoch")
    before = contents(other)
    (finished / "model.safetensors").unlink()
    main.run(["train", f"--workdir={finished}"])
    assert contents(other) == before
    assert "The last epoch is not kept" in caplog.text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --workdir={}/last-epoch", "nothing trains there"),
        ("evaluate --workdir={} --last-epoch --checkpoint=a.pt", "not allowed with"),
        (
            "export --workdir={0} --format=safetensors --out={0}/last-epoch/model.safetensors",
            "one of the run's own files",
        ),
    ],
)
def test_nothing_else_is_written_in_its_place(command, message, finished):
    before = contents(finished / "last-epoch")
    with pytest.raises(UserError, match=message):
        main.run(command.format(finished).split())
    assert contents(finished / "last-epoch") == before
