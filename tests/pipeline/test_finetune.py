import shutil
import signal

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import wscat_jax
from launch import flags, main
from tests.support import (
    assert_onnx_matches,
    assert_same_run,
    epochs,
    read_results,
    read_settings,
    signal_at,
    write_encoder,
    write_folders,
)
from wscat_jax import config, models
from wscat_jax.inference import export
from wscat_jax.models import hub, pretrained, vit
from wscat_jax.models.source import Source, parse
from wscat_jax.pipeline import auto_config
from wscat_jax.teachers import features
from wscat_jax.training import loop, optimizers
from wscat_jax.utils import files
from wscat_jax.utils.errors import Interrupted

pytestmark = pytest.mark.xdist_group("finetune")

KEYS = (
    "data.path=images model=vit teacher.model=vit data.image_size=16 train.epochs=4 "
    "data.num_views=40 train.learning_rate=0.003 eval.attacks=pgd,nrf "
    "eval.num_report_images=8 eval.num_images=6"
)
COMMAND = ["train", "--config=custom:finetune", *(f"--config.{key}" for key in KEYS.split())]


@pytest.fixture
def finetuned(once, monkeypatch):
    """The current folder. It holds grey images, a tiny ViT, and a run that names both."""

    def fill(root):
        for name, pixels in (("light", {"low": 130}), ("dark", {"high": 120})):
            counts = {f"train/{name}": 10, f"unlabeled/{name}": 22, f"test/{name}": 4}
            write_folders(root / "images", counts, **pixels)
        write_encoder(root / "vit", "vit.", model_type="vit", patch_size=8, num_hidden_layers=2)
        monkeypatch.chdir(root)
        main.run([*COMMAND, "--workdir=run"])

    monkeypatch.setattr(features, "SIDE", 16)
    monkeypatch.chdir(root := once("finetune", fill))
    return root


def test_it_learns_and_says_what_it_learnt_from(finetuned):
    results, history = read_results(finetuned / "run"), epochs(finetuned / "run")
    assert results["accuracy"]["natural"] == 100
    assert results["outside_data"] == results["model"] == "vit"
    assert (results["teacher_test_accuracy"], results["teacher_test_num_images"]) == (100, 8)
    assert (results["num_labeled"], results["num_unlabeled"], results["num_views"]) == (20, 44, 40)
    assert history[-1]["distillation"] < history[0]["distillation"]


def test_no_file_that_is_made_to_be_shared_holds_a_path(finetuned, tmp_path):
    run = shutil.copytree(finetuned / "run", tmp_path / "run")
    main.run(["export", f"--workdir={run}", "--format=onnx", f"--out={run / 'model.onnx'}"])
    for name in ("model.onnx", "model.safetensors", "report.html", "results.json"):
        assert str(finetuned).encode() not in (run / name).read_bytes()
    assert all(name.startswith("mean_pooled.") for name in load_file(run / "model.safetensors"))
    assert "0000.png" in (run / "report.html").read_text()
    main.run(["evaluate", f"--workdir={run}", "--config.eval.pictures=false"])
    assert ".png" not in (run / "report.html").read_text()
    assert not files.read_arrays(run / "outcomes.npz")["profile_pixels"].size


def test_it_resumes_exactly(finetuned, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        signal_at(patch, signal.SIGTERM, 11)
        main.run([*COMMAND, f"--workdir={tmp_path}"])
    main.run([*COMMAND, f"--workdir={tmp_path}"])
    assert_same_run(tmp_path, finetuned / "run")


def test_the_finished_model_needs_no_pretrained_files(finetuned, tmp_path, monkeypatch):
    monkeypatch.setattr(Source, "file", None)
    run = shutil.copytree(finetuned / "run", tmp_path / "run")
    table = main.run(["predict", f"--workdir={run}", "images/test/dark"])
    assert [line.split(",")[1] for line in table.splitlines()[1:]] == ["dark"] * 4
    model, images = wscat_jax.load(run), np.random.default_rng(0).random((2, 16, 16, 1), "f")
    export.export(model, "safetensors", tmp_path / "model.safetensors")
    exported = models.load_wide_resnet(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(jax.jit(exported)(images), jax.jit(model)(images))
    assert_onnx_matches(export.to_onnx(model), model)


def test_a_run_goes_on_with_more_patches_from_any_folder(finetuned, tmp_path, monkeypatch):
    class Started(Exception):
        pass

    def stop(stage, targets, duration):
        raise Started(stage.initial_variables["params"])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loop, "train", stop)
    monkeypatch.setattr(Source, "commit", lambda self: "abc123")
    changes = [f"--config.train.start_from={finetuned / 'run'}", "--config.data.image_size=24"]
    with pytest.raises(Started) as started:
        main.run(["train", *changes, "--workdir=more"])
    old, (new,) = wscat_jax.load(finetuned / "run").variables["params"], started.value.args
    assert new["embeddings.position_embeddings"].shape == (1, 1 + 3 * 3, 16)
    np.testing.assert_array_equal(new["fc"]["kernel"], old["fc"]["kernel"])
    name, stored = str(finetuned / "vit"), files.read_json(tmp_path / "more/config.json")
    assert read_settings(tmp_path / "more").teacher.model == name
    assert stored["revisions"] == {name: "abc123"}


def test_a_local_student_under_a_classifier_needs_no_download(finetuned, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "fetch", None)
    teacher = "--config.teacher.model=tests.pipeline.test_audit:by_brightness"
    main.run([*COMMAND, teacher, "--config.train.epochs=1", f"--workdir={tmp_path}"])
    assert read_settings(tmp_path).teacher.method == "classifier"
    assert epochs(tmp_path)[0]["distillation"] > 0


@pytest.mark.parametrize(
    ("backend", "minutes", "expected"),
    [("cpu", 0, (98, 8)), ("cpu", 13, (98, 8)), ("cpu", 12, (70, 8)), ("gpu", 1, (224, 0))],
)
def test_the_student_is_small_on_a_cpu_and_smaller_for_few_minutes_on_its_four_cores(
    backend, minutes, expected, tmp_path, monkeypatch
):
    (tmp_path / "config.json").write_text('{"model_type": "dinov2"}')
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    given = {"model": str(tmp_path), "train.minutes": minutes}
    keys = config.update(flags.load_config("custom:finetune"), given)
    chosen = auto_config.with_model_sizes(config.freeze(keys))
    assert (chosen.data.image_size, chosen.num_blocks) == expected


def test_the_learning_rate_falls_towards_the_first_block(tmp_path):
    name = str(write_encoder(tmp_path, num_hidden_layers=2))
    network, variables = pretrained.for_finetuning(parse(name), 2, (56, 56, 3), 0)
    ones = jax.tree.map(lambda _: 1.0, {"model": variables["params"], "heads": {"clean": 0}})
    rates, _ = optimizers.layerwise_rates(network).update(ones, ())
    layers = "fc", "layernorm", "encoder.layer.1.norm1", "encoder.layer.0.norm1"
    assert [rates["model"][layer]["bias"] for layer in layers] == [10, 1, 1, 0.9]
    assert rates["model"]["embeddings.cls_token"] == pytest.approx(0.81)
    assert rates["model"][vit.PATCH_PROJECTION]["bias"] == pytest.approx(0.3 * 0.81)
    assert rates["heads"]["clean"] == 10
