"""A user's own network, from training to ONNX."""

import shutil
import signal
from functools import partial

import jax
import numpy as np
import pytest
from PIL import Image

import wscat_jax
from launch import main
from tests import networks
from tests.support import (
    assert_onnx_matches,
    assert_trees_equal,
    digits_arrays,
    read_results,
    read_settings,
    signal_at,
)
from wscat_jax.inference import export
from wscat_jax.utils.errors import Interrupted, UserError
from wscat_jax.utils.pixels import to_float

pytestmark = pytest.mark.xdist_group("onnx")  # Each worker takes seconds to import the converter.

NAME = "tests.networks:Convolutional"
FLAG = f"--config.model={NAME}"


@pytest.fixture(scope="module")
def flags(tiny_flags):
    """Its 256 features are not pooled, and overshoot at the usual learning rate."""
    rates = [f"--config.{stage}.learning_rate=0.03" for stage in ("teacher", "train")]
    return [*tiny_flags, FLAG, *rates, "--config.teacher.epochs=6", "--config.train.epochs=6"]


@pytest.fixture(scope="module")
def own_run(once, flags):
    return once("own", lambda path: main.run(["train", f"--workdir={path}", *flags]))


def test_it_learns_as_teacher_and_as_student_and_is_attacked(own_run):
    results = read_results(own_run)
    assert results["model"] == NAME
    assert results["pseudo_label_accuracy"] > 30
    assert 20 < results["accuracy"]["pgd"] < results["accuracy"]["natural"]


@pytest.mark.usefixtures("no_evaluation")
def test_it_resumes_exactly_once_it_is_named(own_run, flags, tmp_path, monkeypatch):
    command = ["train", f"--workdir={tmp_path}"]
    for step in (29, 27):  # One stop in each stage.
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            signal_at(patch, signal.SIGTERM, step)
            main.run([*command, *flags])
    with pytest.raises(UserError, match=f"add {FLAG} or"):
        main.run(command)
    main.run([*command, FLAG])
    assert_trees_equal(*(wscat_jax.load(root, model=NAME) for root in (tmp_path, own_run)))


def test_an_edited_network_is_measured_again(own_run, tmp_path, monkeypatch, no_report):
    run, original = shutil.copytree(own_run, tmp_path / "run"), networks.Convolutional

    class Inverting(original):
        def __call__(self, images, train):
            return super().__call__(-images, train)

    monkeypatch.setattr(networks, "Convolutional", Inverting)
    main.run(["evaluate", f"--workdir={run}", FLAG, "--config.eval.theory=false"])
    before, after = (read_results(root)["accuracy"] for root in (own_run, run))
    assert after["pgd"] <= after["natural"] < before["pgd"] / 2


def test_it_predicts_and_exports(own_run, tmp_path):
    model, pixels = wscat_jax.load(own_run, model=NAME), digits_arrays()["x_test"][:1]
    Image.fromarray(pixels[0, ..., 0]).save(tmp_path / "a.png")
    printed = main.run(["predict", f"--workdir={own_run}", FLAG, str(tmp_path / "a.png")])
    shares = np.array(jax.nn.softmax(jax.jit(model)(to_float(pixels))))
    label, confidence = printed.split(",")[-2:]
    assert [int(label), float(confidence)] == pytest.approx(
        [shares.argmax(), shares.max()], abs=1e-4
    )
    out = tmp_path / "model.onnx"
    main.run(["export", f"--workdir={own_run}", FLAG, "--format=onnx", f"--out={out}"])
    assert_onnx_matches(out, model)


@pytest.mark.slow
def test_fit_takes_a_factory_with_no_batch_norm(unbroken, tmp_path, monkeypatch, caplog):
    settings = read_settings(unbroken).values() | {
        "model": None,
        "eval.attacks": "pgd,nrf",
    }
    fit = partial(wscat_jax.fit, **digits_arrays(), workdir=tmp_path, settings=settings)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        signal_at(patch, signal.SIGTERM, 13)
        fit(model=lambda num_classes: networks.Plain(num_classes))
    model = fit(model=lambda num_classes: networks.Plain(num_classes))
    assert "NRF is left out" in caplog.text
    assert read_results(tmp_path)["interval"]["pgd"][0] > 10  # A guess gets 10%.
    assert_onnx_matches(export.to_onnx(model), model)

    moved = wscat_jax.load(tmp_path, model="tests.networks:plain")
    assert "Be sure that tests.networks:plain is the same" in caplog.text
    assert_trees_equal(moved.variables, model.variables)
    with pytest.raises(UserError, match=r"not the network that was trained: params/hidden/bias"):
        wscat_jax.load(tmp_path, model=partial(networks.Plain, width=8))
    with pytest.raises(UserError, match=r"is tiny-silu, not tests\.networks:plain"):
        wscat_jax.load(unbroken, model=networks.plain)
