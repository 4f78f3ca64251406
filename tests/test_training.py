"""Whole runs: resuming, refusing, and what they leave behind."""

import os
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import wscat_jax
from launch import main
from tests.support import ROOT, assert_trees_equal, digits_arrays, read_results, signal_at
from wscat_jax import config as configuration
from wscat_jax import experiment, files, metrics, nrf, prepare, stages, steps, train
from wscat_jax.utils.errors import Interrupted, UserError
from wscat_jax.evaluate import Evaluator
from wscat_jax.models import state_dict
from wscat_jax.workdir import Workdir

pytestmark = pytest.mark.xdist_group("runs")

# Runs the command line, and kills it for good as soon as one chosen save has begun.
KILLED_WHILE_SAVING = """
import os, signal, sys
from launch import main
from wscat_jax import checkpoints, train

def save(self, step, arrays, record, save=checkpoints.Checkpoints.save):
    save(self, step, arrays, record)
    if f"{record['history'][0]['stage']} {step}" == sys.argv[1]:
        os.kill(os.getpid(), signal.SIGKILL)

checkpoints.Checkpoints.save, train.SHORTEST_SAVE_GAP, train.MOST_SAVING_SHARE = save, 0, 1e9
main.main(sys.argv[2:])
"""
WITHOUT_EVALUATION = """
import sys
from launch import main
from wscat_jax import experiment

experiment._assess = lambda *args: sys.exit(0)
sys.exit(main.main())
"""


def epochs(workdir):
    return [epoch | {"seconds": None} for epoch in metrics.read(workdir / "metrics.jsonl")]


def contents(workdir):
    return {path: path.read_bytes() for path in workdir.rglob("[!.]*") if path.is_file()}


def assert_same_run(workdir, unbroken):
    assert_trees_equal(*(load_file(run / "model.safetensors") for run in (workdir, unbroken)))
    assert epochs(workdir) == epochs(unbroken)
    assert read_results(workdir)["accuracy"] == read_results(unbroken)["accuracy"]


def test_a_run_leaves_its_files(unbroken):
    assert [(e["stage"], e["step"]) for e in epochs(unbroken)] == [
        (stage, step) for stage in ("teacher", "student") for step in (8, 16, 24)
    ]
    results = read_results(unbroken)
    assert results["num_images"] == {"natural": 101, "pgd": 101, "cw": 101}
    # So few steps teach little, but both stages must learn, and beat the 10% of a guess.
    losses = [epoch["loss"] for epoch in epochs(unbroken)]
    assert losses[0] > losses[2]
    assert losses[3] > losses[5]
    assert results["pseudo_label_accuracy"] > 30
    assert results["interval"]["natural"][0] > 10
    assert results["train_seconds"] > metrics.read(unbroken / "metrics.jsonl")[-1]["seconds"]
    assert len(files.read_arrays(unbroken / "pseudo_labels.npz")["labels"]) == 256 - 80
    events = sorted(path.parent.name for path in unbroken.glob("tensorboard/*/events.*"))
    assert events == ["student", "teacher"]


def test_the_saved_model_is_the_best_epoch_and_gives_the_logged_figures(unbroken):
    history = [epoch for epoch in epochs(unbroken) if epoch["stage"] == "student"]
    best = history[read_results(unbroken)["best_epoch"] - 1]
    assert best["val_cw"] == max(epoch["val_cw"] for epoch in history)
    config = experiment.stored_config(unbroken)
    data = prepare.load_data(config)
    classifier = state_dict.load_classifier(unbroken / "model.safetensors")
    validation = data.dataset.train.take(data.split.validation)
    seed = stages.stage_seed(config, "student")
    judged = Evaluator(classifier, validation, epsilon=config.epsilon, seed=seed, batch_size=32)
    assert 100 * judged.natural().mean() == best["val_natural"]
    assert 100 * judged.robust("cw").mean() == best["val_cw"]


def test_an_earlier_epoch_stays_the_best_across_a_resume(tiny_flags, tmp_path, monkeypatch):
    command = ["train", f"--workdir={tmp_path}", *tiny_flags, "--config.method=wscat_sup"]
    validated, marks = [], [10.0, 30.0, 20.0]

    def validate(stage, classifier):
        validated.append(steps.to_host(classifier))
        return {"val_natural": 50.0, "val_cw": marks[len(validated) - 1]}

    monkeypatch.setattr(train, "_validate", validate)
    monkeypatch.setattr(experiment, "_assess", lambda *args: None)
    signal_at(monkeypatch, signal.SIGTERM, 19)
    with pytest.raises(Interrupted):
        main.run(command)
    main.run(command)
    assert files.read_json(tmp_path / "training.json")["best_epoch"] == 2
    assert_trees_equal(wscat_jax.load(tmp_path).variables, validated[1].variables)


def test_killed_while_saving_in_both_stages_it_ends_as_the_unbroken_run(
    unbroken, tiny_flags, tmp_path
):
    command = ["train", f"--workdir={tmp_path}", *tiny_flags]
    for moment in ("teacher 16", "student 16"):
        script = [sys.executable, "-c", KILLED_WHILE_SAVING, moment, *command]
        killed = subprocess.run(script, cwd=ROOT, capture_output=True, text=True)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert "Resuming the teacher" in killed.stderr
    main.run(command)
    assert_same_run(tmp_path, unbroken)


def test_signals_save_first_in_the_middle_of_an_epoch(unbroken, tiny_flags, tmp_path, monkeypatch):
    command = ["train", f"--workdir={tmp_path}", *tiny_flags]
    for number, stage, step in ((signal.SIGINT, "teacher", 13), (signal.SIGTERM, "student", 11)):
        with monkeypatch.context() as patch, pytest.raises(Interrupted) as stop:
            signal_at(patch, number, step)
            main.run(command)
        assert stop.value.signal_number == number
        assert os.listdir(tmp_path / "checkpoints" / stage) == [str(step)]  # noqa: PTH208
    main.run(["train", f"--workdir={tmp_path}"])
    assert_same_run(tmp_path, unbroken)


def test_saved_on_four_devices_it_continues_on_one(tiny_flags, tmp_path, monkeypatch):
    command = ["train", f"--workdir={tmp_path}", *tiny_flags, "--config.method=mean_teacher"]
    signal_at(monkeypatch, signal.SIGTERM, 12)
    with pytest.raises(Interrupted):
        main.run(command)
    resumed = subprocess.run(
        [sys.executable, "-c", WITHOUT_EVALUATION, *command],
        cwd=ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
        capture_output=True,
        text=True,
    )
    assert resumed.returncode == 0, resumed.stderr
    assert "Resuming the student at step 12" in resumed.stderr
    assert files.read_json(tmp_path / "training.json")["device"] == "1 x cpu"
    assert [epoch["step"] for epoch in epochs(tmp_path)] == [8, 16, 24]


def test_hidden_labels_and_test_images_change_no_weight(
    unbroken, tiny_flags, tmp_path, monkeypatch
):
    def scrambled(config, dataset, load_data=prepare.load_data):
        data = load_data(config)
        data.dataset.train.labels[data.split.unlabeled] = 7
        data.dataset.test.images[:] = 0
        return data

    monkeypatch.setattr(prepare, "load_data", scrambled)
    monkeypatch.setattr(experiment, "_assess", lambda *args: None)
    main.run(["train", f"--workdir={tmp_path}", *tiny_flags])
    assert_trees_equal(*(load_file(run / "model.safetensors") for run in (tmp_path, unbroken)))


def test_fit_gives_arrays_the_run_of_the_command_line(unbroken, tmp_path):
    settings = configuration.flatten(experiment.stored_config(unbroken))
    arrays, names = digits_arrays(), tuple("abcdefghij")
    arrays["x_train"] = arrays["x_train"][..., 0] / 255
    model = wscat_jax.fit(**arrays, workdir=tmp_path, class_names=names, settings=settings)
    assert (model.class_names, model.image_shape) == (names, (8, 8, 1))
    assert_same_run(tmp_path, unbroken)
    stored = prepare.load_data(experiment.stored_config(tmp_path))
    assert stored.fingerprint() == files.read_json(unbroken / "config.json")["data"]
    assert stored.class_names == names
    with pytest.raises(UserError, match=r"train\.epochs is '3', but must be of type int"):
        wscat_jax.fit(**arrays, workdir=tmp_path, settings={"train.epochs": "3"})


def test_own_pseudo_labels_replace_the_teacher(unbroken, tiny_flags, tmp_path, monkeypatch):
    monkeypatch.setattr(experiment, "_assess", lambda *args: None)
    own = [f"--config.data.pseudo_labels={unbroken}/pseudo_labels.npz"]
    main.run(["train", f"--workdir={tmp_path}", *tiny_flags, *own])
    assert epochs(tmp_path) == epochs(unbroken)[3:]
    assert_trees_equal(wscat_jax.load(tmp_path), wscat_jax.load(unbroken))


def test_a_nan_loss_stops_and_keeps_the_last_good_checkpoint(tiny_flags, tmp_path, monkeypatch):
    def poisoned(recipe, compile_train_step=steps.compile_train_step):
        step = compile_train_step(recipe)

        def call(state, *args):
            if state.step == 10:
                params = jax.tree.map(lambda p: p * np.nan, steps.to_host(state.params))
                state = state._replace(params=steps.replicate(params))
            return step(state, *args)

        return call

    monkeypatch.setattr(steps, "compile_train_step", poisoned)
    with pytest.raises(UserError, match=r"NaN or infinite at step 11.*step 8 is kept"):
        main.run(["train", f"--workdir={tmp_path}", *tiny_flags])
    assert [path.name for path in (tmp_path / "checkpoints/teacher").iterdir()] == ["8"]


def test_another_config_other_data_or_a_live_run_are_refused(finished, tiny_flags, tmp_path):
    command, before = ["train", f"--workdir={finished}", *tiny_flags], contents(finished)
    with pytest.raises(UserError, match="seed is 1 there and 2 here"):
        main.run([*command, "--config.seed=2"])
    arrays = digits_arrays()
    np.savez(tmp_path / "other.npz", **arrays | {"x_train": 255 - arrays["x_train"]})
    with pytest.raises(UserError, match="training data differs"):
        main.run([*command, f"--config.data.path={tmp_path / 'other.npz'}"])
    with Workdir(finished).claim(), pytest.raises(UserError, match="in use by a live run"):
        main.run(command)
    assert contents(finished) == before


def test_somebody_elses_files_and_newer_formats_are_refused(finished, tiny_flags):
    (finished / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        main.run(["evaluate", f"--workdir={finished}"])
    (finished / "config.json").unlink()
    with pytest.raises(UserError, match=r"no config\.json"):
        main.run(["train", f"--workdir={finished}", *tiny_flags])


def test_evaluating_again_gives_the_same_figures_and_leaves_the_model(finished, unbroken):
    (finished / "evaluation.npz").unlink()
    main.run(["evaluate", f"--workdir={finished}"])
    assert read_results(finished) == read_results(unbroken)
    assert_same_run(finished, unbroken)


def test_the_full_evaluation(finished):
    flags = ["--config.eval.attacks=fgsm,pgd,cw,autoattack,nrf", "--config.eval.num_slow_images=6"]
    printed = main.run(["evaluate", f"--workdir={finished}", *flags])
    results = read_results(finished)
    slow = dict.fromkeys(["autoattack", "mean", "nrf"], 6)
    assert results["num_images"] == dict.fromkeys(["natural", "fgsm", "pgd", "cw"], 101) | slow
    stages = list(results["autoattack_stages"].values())
    assert stages == sorted(stages, reverse=True)
    assert stages[3] == results["accuracy"]["autoattack"]
    assert f"{results['accuracy']['mean']:.2f}" in printed
    theory = results["theory"]
    assert 0 < theory["theorem_1_gap"] <= theory["theorem_1_limit"]
    assert 0 < theory["gamma"] <= theory["delta_max"]
    assert theory["gamma"] < theory["gamma_bound"]


def test_nrf_finds_misclassified_images_from_pixels_at_zero_and_one(unbroken):
    classifier = state_dict.load_classifier(unbroken / "model.safetensors")
    arrays = digits_arrays()
    images, labels = arrays["x_test"][:6] / np.float32(255), arrays["y_test"][:6]
    assert (images.min(), images.max()) == (0, 1)
    points, distances = nrf.attack(jax.random.key(0), classifier, images, labels)
    found = np.isfinite(distances)
    assert np.any(found & (distances > 0))
    np.testing.assert_array_equal(jax.jit(classifier)(points).argmax(axis=-1) != labels, found)
    lengths = np.linalg.norm((points - images).reshape(6, -1), axis=1)
    np.testing.assert_allclose(lengths, np.where(found, distances, 0), rtol=1e-4)


def test_a_pytorch_checkpoint_is_audited_but_never_over_a_run(finished, tiny_flags, tmp_path):
    weights = shutil.copy(finished / "model.safetensors", tmp_path / "theirs.safetensors")
    command = ["evaluate", f"--checkpoint={weights}", *tiny_flags]
    main.run([*command, f"--workdir={tmp_path / 'audit'}"])
    audit = read_results(tmp_path / "audit")
    assert (audit["method"], audit["accuracy"]) == ("external", read_results(finished)["accuracy"])
    with pytest.raises(UserError, match="model came from elsewhere"):
        main.run([*command, f"--workdir={finished}"])


def test_reproduce_skips_finished_runs(unbroken, tiny_flags, tmp_path, monkeypatch):
    trained = []

    def pretend(config, directory):
        trained.append((config.method, config.seed))
        shutil.copytree(unbroken, directory, ignore=shutil.ignore_patterns("checkpoints"))
        stored = files.read_json(directory / "config.json")
        files.write_json(directory / "config.json", stored | {"config": config.to_dict()})

    monkeypatch.setattr(experiment, "train", pretend)
    command = ["reproduce", "digits", f"--workdir={tmp_path}", *tiny_flags[1:]]
    main.run([*command, "--seeds=1"])
    main.run([*command, "--seeds=1,2"])
    assert len(trained) == len(set(trained)) == 20
