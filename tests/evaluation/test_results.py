import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import wscat_jax
from launch import main
from tests.support import assert_same_run, digits_arrays, read_results
from wscat_jax import report
from wscat_jax.evaluation import columns, theory
from wscat_jax.utils.pixels import to_float


def test_evaluating_again_gives_the_same_figures_and_leaves_the_model(finished, unbroken):
    (finished / "evaluation.npz").unlink()
    main.run(["evaluate", f"--workdir={finished}"])
    assert read_results(finished) == read_results(unbroken)
    assert_same_run(finished, unbroken)


def test_the_full_evaluation(finished, one_device):
    flags = ["--config.eval.attacks=fgsm,pgd,cw,autoattack,nrf", "--config.eval.num_slow_images=6"]
    printed = main.run(["evaluate", f"--workdir={finished}", *flags])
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
