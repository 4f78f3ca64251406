import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import wscat_jax
from launch import main
from tests.support import assert_in_box, assert_same_run, digits_arrays, read_results
from wscat_jax import report
from wscat_jax.attacks import search
from wscat_jax.evaluation import columns, theory
from wscat_jax.evaluation.evaluator import Evaluator
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.pixels import to_float


def test_evaluating_again_gives_the_same_figures_and_leaves_the_model(finished, unbroken):
    (finished / "evaluation.npz").unlink()
    main.run(["evaluate", f"--workdir={finished}"])
    assert read_results(finished) == read_results(unbroken)
    assert_same_run(finished, unbroken)


def test_the_full_evaluation(finished, one_device, tmp_path):
    flags = ["--config.eval.attacks=fgsm,pgd,cw,autoattack,nrf", "--config.eval.num_slow_images=6"]
    saving = f"--save-adversarial={tmp_path / 'images.npz'}"
    printed = main.run(["evaluate", f"--workdir={finished}", *flags, saving])
    results = read_results(finished)
    slow = dict.fromkeys(["autoattack", "mean", "nrf"], 6)
    assert results["num_images"] == dict.fromkeys(["natural", "fgsm", "pgd", "cw"], 101) | slow
    stages = list(results["autoattack_stages"].values())
    assert stages == sorted(stages, reverse=True)
    assert stages[3] == results["accuracy"]["autoattack"]
    assert f"{results['accuracy']['mean']:.2f}" in printed
    estimates = results["theory"]
    assert 0 < estimates["theorem_1_gap"] <= estimates["theorem_1_limit"]
    assert 0 < estimates["gamma"] <= estimates["delta_max"]
    assert estimates["gamma"] < estimates["gamma_bound"]
    saved, arrays = np.load(tmp_path / "images.npz"), digits_arrays()
    np.testing.assert_array_equal(saved["clean"], to_float(arrays["x_test"][saved["rows"]]))
    for name in ("fgsm", "pgd", "cw", "autoattack"):
        size = results["num_images"][name]
        assert_in_box(saved[name], saved["clean"][:size], 0.05)
        correct = jax.jit(wscat_jax.load(finished))(saved[name]).argmax(1) == saved["labels"][:size]
        np.testing.assert_array_equal(correct, saved[f"{name}_correct"])
        assert 100 * correct.mean() == pytest.approx(results["accuracy"][name])


def test_a_stopped_autoattack_leaves_its_figure_on_the_images_that_are_done(
    finished, one_device, monkeypatch
):
    def run(member, batcher, problem, on_progress):
        if partial.exists() and stops:
            raise KeyboardInterrupt
        return problem.images, problem.labels != 3

    monkeypatch.setattr(search, "run", run)
    monkeypatch.setattr(report, "render", lambda *args: "")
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
    monkeypatch.setattr(report, "render", lambda *args: "")
    before = (finished / "evaluation.npz").stat().st_mtime_ns
    main.run(["evaluate", f"--workdir={finished}"])
    assert read_results(finished) == read_results(unbroken)
    assert (finished / "evaluation.npz").stat().st_mtime_ns == before
    main.run(["evaluate", f"--workdir={finished}", "--config.eval.num_report_images=8"])
    assert read_results(finished)["theory"] == {"rho": 1}


def test_a_new_attack_is_one_function_and_a_line(finished, monkeypatch):
    def invert(key, logits_fn, images, labels, *, epsilon):
        return images + jnp.clip(1 - 2 * images, -epsilon, epsilon)

    monkeypatch.setitem(columns.ATTACKS, "invert", columns.pure(invert))
    printed = main.run(["evaluate", f"--workdir={finished}", "--config.eval.attacks=invert"])
    arrays, model = digits_arrays(), jax.jit(wscat_jax.load(finished))
    images, labels = to_float(arrays["x_test"]), arrays["y_test"]
    views = images, invert(None, model, images, labels, epsilon=0.05)
    expected = 100 * np.all([model(x).argmax(axis=-1) == labels for x in views], axis=0).mean()
    assert re.search(f"invert +{expected:.2f}", printed)
    assert "invert" in (finished / "report.html").read_text()
    assert "invert" in main.run(["tables", str(finished)])


def test_an_image_that_autoattack_misses_and_pgd_breaks_is_not_robust(finished, monkeypatch):
    def blind(self, size):
        return dict.fromkeys(self._searches, self.natural()[:size])

    monkeypatch.setattr(Evaluator, "autoattack", blind)
    monkeypatch.setattr(report, "render", lambda *args: "")
    printed = main.run(
        [
            "evaluate",
            f"--workdir={finished}",
            "--config.eval.attacks=pgd,autoattack",
            "--config.eval.num_slow_images=0",
        ]
    )
    accuracy = read_results(finished)["accuracy"]
    assert accuracy["autoattack"] == accuracy["pgd"] < accuracy["natural"]
    assert f"the other attacks {accuracy['pgd']:.2f}" in printed


def test_another_epsilon_is_measured_and_leaves_the_runs_own_files(finished, monkeypatch):
    monkeypatch.setattr(report, "render", lambda *args: "")
    before = {path: path.read_bytes() for path in finished.glob("[!.]*.*")}
    printed = main.run(["evaluate", f"--workdir={finished}", "--epsilon=1/5"])
    assert {path: path.read_bytes() for path in before} == before
    own, other = read_results(finished), read_results(finished / "epsilon-0.2")
    assert other["accuracy"]["natural"] == own["accuracy"]["natural"]
    assert other["accuracy"]["pgd"] < own["accuracy"]["pgd"]
    assert re.search(rf"epsilon 0\.2,.*PGD +{other['accuracy']['pgd']:.2f}", printed, re.S)
    assert "1 run " in main.run(["tables", str(finished)])
    with pytest.raises(UserError, match="use evaluate --epsilon"):
        main.run(["evaluate", f"--workdir={finished}", "--config.epsilon=0.2"])

    stored = files.read_json(finished / "config.json")
    stored["config"]["epsilon"] = 0.2
    files.write_json(finished / "config.json", stored)
    main.run(["evaluate", f"--workdir={finished}"])
    assert read_results(finished)["accuracy"] == other["accuracy"]


def test_adversarial_images_never_replace_an_input_or_a_file_of_the_run(finished, tiny_flags):
    for target in (tiny_flags[-1].partition("=")[2], finished / "pseudo_labels.npz"):
        with pytest.raises(UserError, match="Give --save-adversarial another name"):
            main.run(["evaluate", f"--workdir={finished}", f"--save-adversarial={target}"])
