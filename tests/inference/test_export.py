import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import onnxruntime
import pytest
import safetensors.numpy

import wscat_jax
from launch import main
from tests.support import (
    FOLDER_CLASSES,
    FOLDER_FLAGS,
    assert_onnx_matches,
    assert_trees_equal,
)
from wscat_jax import models
from wscat_jax.inference import export
from wscat_jax.models.classifier import build_network, init_variables
from wscat_jax.utils import plugins
from wscat_jax.utils.errors import UserError

pytestmark = pytest.mark.xdist_group("onnx")  # Each worker takes seconds to import the converter.


def test_safetensors_carries_all_that_is_needed(folder_run, tmp_path):
    out, model = tmp_path / "out.safetensors", wscat_jax.load(folder_run)
    main.run(["export", f"--workdir={folder_run}", "--format=safetensors", f"--out={out}"])
    with safetensors.safe_open(out, "numpy") as file:
        stored = file.metadata()
        assert file.get_tensor("block2.layer.0.conv1.weight").shape == (32, 16, 3, 3)
    mean, std, names, shape = (
        json.loads(stored[k]) for k in ("mean", "std", "class_names", "image_shape")
    )
    assert (names, shape) == (sorted(FOLDER_CLASSES), [8, 8, 1])
    assert stored["normalization"] == "by_caller"
    assert "Subtract mean and divide by std" in stored["preprocessing"]
    again = models.load_wide_resnet(out, mean=mean, std=std)
    assert again.network == model.network
    assert_trees_equal(again.variables, model.variables)


def test_the_example_goes_from_folders_to_onnx(example, folder_run, images, tmp_path):
    workdir, photo = shutil.copytree(folder_run, tmp_path / "run"), images / "unlabeled/b/0000.png"
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for folder in example("folders_to_onnx.py"):
        command = [sys.executable, folder / "folders_to_onnx.py", images, workdir, photo]
        done = subprocess.run([*command, *FOLDER_FLAGS], env=env, capture_output=True, text=True)
        assert done.stdout.splitlines()[-1:] == [FOLDER_CLASSES[1]], done.stderr
        assert_onnx_matches(workdir / "model.onnx", wscat_jax.load(folder_run))


@pytest.mark.slow
def test_onnx_of_a_colour_model_on_images_that_are_not_square(reference_model):
    model = reference_model.replace(image_shape=(20, 27, 3))
    assert_onnx_matches(export.to_onnx(model), model)


def test_onnx_of_max_pools_on_odd_sides():
    network = models.Network("convnet-silu", 3, (0.4, 0.5, 0.6), (0.2,) * 3)
    variables = init_variables(network, jax.random.key(0))
    model = models.Classifier(network, variables, tuple("abc"), (10, 13, 3))
    assert_onnx_matches(export.to_onnx(model), model)


def test_onnx_of_a_network_for_photographs_states_its_whole_preprocessing():
    network = models.Network("photo-10-1", 3, (0.4, 0.5, 0.6), (0.2,) * 3)
    variables = init_variables(network, jax.random.key(0))
    model = models.Classifier(network, variables, tuple("abc"), (20, 27, 3))
    content = export.to_onnx(model)
    assert_onnx_matches(content, model)
    stated = onnxruntime.InferenceSession(content).get_modelmeta().custom_metadata_map
    assert (stated["normalization"], json.loads(stated["mean"])) == ("in_graph", [0.4, 0.5, 0.6])
    steps = "upright.*white.*RGB.*height 20 and width 27.*bicubic.*255.*Do not apply mean and std"
    assert re.search(steps, stated["preprocessing"])


def own_classifier(name):
    with plugins.scope():
        plugins.trust([name])
        network = build_network(name, 3, ((0.5,), (0.2,)), (9, 8, 1))
    variables = init_variables(network, jax.random.key(0))
    return models.Classifier(network, variables, tuple("abc"), (9, 8, 1))


def test_onnx_of_a_users_network_with_pools_norms_and_attention():
    model = own_classifier("tests.networks:Varied")
    assert_onnx_matches(export.to_onnx(model), model)


def test_a_conversion_that_changes_the_logits_is_refused(monkeypatch):
    model = own_classifier("tests.networks:plain")
    sound = export.portable(model)
    monkeypatch.setattr(export, "portable", lambda _: lambda images: 2 * sound(images))
    with pytest.raises(UserError, match=r"Cannot convert tests\.networks:plain .* other logits"):
        export.to_onnx(model)
