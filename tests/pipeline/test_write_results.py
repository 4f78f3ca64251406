import re
import shutil
from unittest import mock

import jax
import numpy as np
import pytest

import wscat_jax
from launch import main
from tests.support import assert_in_box, assert_same_run, digits_arrays, read_results
from wscat_jax import attacks, losses
from wscat_jax.attacks.registry import ATTACKS, Attack
from wscat_jax.evaluation import theory
from wscat_jax.models import model_file
from wscat_jax.report import page
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.pixels import to_float


def test_evaluating_again_gives_the_same_figures_and_leaves_the_model(finished, unbroken):
    (finished / "evaluation.npz").unlink()
    main.run(["evaluate", f"--workdir={finished}"])
    assert read_results(finished) == read_results(unbroken)
    assert_same_run(finished, unbroken)


@pytest.mark.slow
def test_the_full_evaluation(finished, one_device, tmp_path):
    flags = ["--config.eval.attacks=fgsm,pgd,cw,autoattack,nrf", "--config.eval.num_slow_images=6"]
    saving = f"--save-adversarial={tmp_path / 'images.npz'}"
    printed = main.run(["evaluate", f"--workdir={finished}", *flags, saving])
    results = read_results(finished)
    slow = dict.fromkeys(["autoattack", "mean", "nrf"], 6)
    assert results["num_images"] == dict.fromkeys(["natural", "fgsm", "pgd", "cw"], 101) | slow
    stages = list(results["autoattack_stages"].values())
    assert stages[3] == results["accuracy"]["autoattack"]
    assert f"{results['accuracy']['mean']:.2f}" in printed
    estimates = results["theory"]
    assert 0 < estimates["theorem_1_gap"] <= estimates["theorem_1_limit"]
    assert estimates["gamma"] < estimates["gamma_bound"]
    saved, arrays = np.load(tmp_path / "images.npz"), digits_arrays()
    np.testing.assert_array_equal(saved["clean"], to_float(arrays["x_test"][saved["rows"]]))
    model, clean, labels = wscat_jax.load(finished), saved["clean"], saved["labels"]
    points = attacks.apgd_ce(jax.random.key(0), model, clean[:6], labels[:6], epsilon=0.05)
    assert stages[0] == pytest.approx(100 * np.mean(model(points).argmax(1) == labels[:6]))
    # The estimate seeks the largest shift, so it exceeds the one that PGD causes in passing.
    (logits, z), (_, z_adv) = (model.logits_and_features(x[:16]) for x in (clean, saved["pgd"]))
    shift = losses.contrastive_shift(z, z_adv, logits.argmax(1), temperature=0.07)
    assert np.abs(shift).mean() < estimates["gamma"]
    for name in ("fgsm", "pgd", "cw", "autoattack"):
        size = results["num_images"][name]
        assert_in_box(saved[name], saved["clean"][:size], 0.05)
        correct = jax.jit(model)(saved[name]).argmax(1) == saved["labels"][:size]
        np.testing.assert_array_equal(correct, saved[f"{name}_correct"])
        assert 100 * correct.mean() == pytest.approx(results["accuracy"][name])


def test_a_stopped_autoattack_leaves_its_figure_on_the_images_that_are_done(
    finished, one_device, monkeypatch
):
    def run(batcher, batch, on_progress):
        if partial.exists() and stops:
            raise KeyboardInterrupt
        return batch.images, batch.labels != 3

    for member in ATTACKS["autoattack"].members:
        monkeypatch.setitem(ATTACKS, member, Attack(run=run, slow=True))
    monkeypatch.setattr(page, "render", lambda *args: "")
    partial, before, stops = finished / "partial_results.json", read_results(finished), True
    command = ["evaluate", f"--workdir={finished}", "--config.eval.attacks=autoattack"]
    command += ["--config.eval.batch_size=8", "--config.eval.num_slow_images=0"]
    with pytest.raises(KeyboardInterrupt):
        main.run(command)
    assert read_results(finished) == before
    so_far, stops = files.read_json(partial), False
    done = so_far["num_images"]["autoattack"]
    assert 16 <= done < 101
    main.run([*command, f"--config.eval.num_slow_images={done}"])
    assert read_results(finished)["accuracy"]["autoattack"] == so_far["accuracy"]["autoattack"]
    assert not partial.exists()


def test_what_was_measured_is_not_measured_again(finished, unbroken, monkeypatch):
    monkeypatch.setattr(theory, "estimate", mock.Mock(return_value={"rho": 1}))
    monkeypatch.setattr(page, "render", lambda *args: "")
    before = (finished / "evaluation.npz").stat().st_mtime_ns
    main.run(["evaluate", f"--workdir={finished}"])
    assert read_results(finished) == read_results(unbroken)
    assert (finished / "evaluation.npz").stat().st_mtime_ns == before
    main.run(["evaluate", f"--workdir={finished}", "--config.eval.num_report_images=8"])
    assert read_results(finished)["theory"] == {"rho": 1}
    main.run(["evaluate", f"--workdir={finished}", "--config.eval.theory=false"])
    assert "theory" not in read_results(finished)


def test_another_epsilon_is_measured_and_leaves_the_runs_own_files(finished, monkeypatch):
    monkeypatch.setattr(page, "render", lambda *args: "")
    before = {path: path.read_bytes() for path in finished.glob("[!.]*.*")}
    printed = main.run(["evaluate", f"--workdir={finished}", "--epsilon=1/5"])
    assert {path: path.read_bytes() for path in before} == before
    own, other = read_results(finished), read_results(finished / "epsilon-0.2")
    assert other["accuracy"]["natural"] == own["accuracy"]["natural"]
    assert other["accuracy"]["pgd"] < own["accuracy"]["pgd"]
    assert re.search(rf"epsilon 0\.2,.*PGD +{other['accuracy']['pgd']:.2f}", printed, re.S)
    assert "1 run " in main.run(["tables", str(finished)])
    row = main.run(["tables", str(finished / "epsilon-0.2")])
    assert re.search(rf"1 run .* 0\.2 .* {other['accuracy']['pgd']:.2f}", row)
    with pytest.raises(UserError, match="use evaluate --epsilon"):
        main.run(["train", f"--workdir={finished}", "--config.epsilon=0.2"])
    assert main.run(["evaluate", f"--workdir={finished}", "--config.epsilon=0.2"]) == printed

    stored = files.read_json(finished / "config.json")
    stored["config"]["epsilon"] = 0.2
    files.write_json(finished / "config.json", stored)
    main.run(["evaluate", f"--workdir={finished}"])
    assert read_results(finished)["accuracy"] == other["accuracy"]


def test_another_models_results_at_another_epsilon_are_never_shown(finished, no_report):
    main.run(["evaluate", f"--workdir={finished}", "--epsilon=0.2", "--config.eval.theory=false"])
    folder = finished / "epsilon-0.2"
    outdated = shutil.copytree(folder, finished.parent / "outdated")
    model = wscat_jax.load(finished)
    model.variables["params"]["fc"]["bias"] += np.arange(10)
    (finished / "model.safetensors").write_bytes(model_file.to_bytes(model))
    main.run(["evaluate", f"--workdir={finished}"])
    assert [path.name for path in folder.iterdir()] == ["evaluation.npz"]
    shutil.copytree(outdated, folder, dirs_exist_ok=True)
    for command in (
        ["tables", str(folder)],
        ["compare", str(finished), str(finished), "--epsilon=0.2"],
    ):
        with pytest.raises(UserError, match="are of different models"):
            main.run(command)


def test_the_verdict_does_not_depend_on_the_learning_curves(finished, unbroken, no_report):
    (finished / "metrics.jsonl").unlink()
    main.run(["evaluate", f"--workdir={finished}"])
    assert read_results(finished) == read_results(unbroken)


def test_adversarial_images_never_replace_an_input_or_a_file_of_the_run(finished, tiny_flags):
    for target in (tiny_flags[-1].partition("=")[2], finished / "pseudo_labels.npz"):
        with pytest.raises(UserError, match="Give --save-adversarial another name"):
            main.run(["evaluate", f"--workdir={finished}", f"--save-adversarial={target}"])
