import importlib.util
import runpy

import jax
import numpy as np
import pytest

from launch import main
from tests.support import normal
from wscat_jax import attacks, models
from wscat_jax.inference.export import export
from wscat_jax.models.classifier import variable_shapes
from wscat_jax.models.vit import Vit, VitConfig
from wscat_jax.utils.errors import UserError

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
NORMALISATION = (0.3, 0.5, 0.4), (0.2, 0.3, 0.25)
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 2}


def exported(model, folder):
    export(model, "pytorch", folder)
    return runpy.run_path(str(folder / "model.py"))["load"]()


def assert_same_logits(network, images, folder):
    import torch

    def draw(path, leaf):
        values = normal(len(str(path)), *leaf.shape) / np.float32(np.prod(leaf.shape[:-1]) ** 0.5)
        return 0.5 + np.abs(values) if path[-1].key == "var" else values

    variables = jax.tree.map_with_path(draw, variable_shapes(network))
    model = models.Classifier(network, variables, tuple("abcd"))
    module, expected = exported(model, folder), jax.jit(lambda m, x: m(x))(model, images)
    logits = module(torch.tensor(images).permute(0, 3, 1, 2)).detach().numpy()
    assert np.ptp(expected, axis=0).max() > 1e-3 * np.abs(expected).max()
    np.testing.assert_allclose(logits, expected, atol=2e-5 * np.abs(expected).max())
    assert module.class_names == list("abcd")


@pytest.mark.parametrize(
    "name",
    [
        "wrn-16-1",
        "dmwrn-10-2-silu",
        "patch2-10-1-silu",
        "photo-10-1",
        "convnet-silu",
        pytest.param("resnet-18", marks=pytest.mark.slow),
        pytest.param("resnet-50-silu", marks=pytest.mark.slow),
    ],
)
def test_a_built_in_network_gives_our_logits(name, tmp_path):
    images = np.random.default_rng(0).random((3, 10, 14, 3), np.float32)
    assert_same_logits(models.Network(name, 4, *NORMALISATION), images, tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"global_pool": "avg", "image_size": 6},
        {"use_swiglu_ffn": True, "image_size": 10},
        {"model_type": "vit", "intermediate_size": 24, "qkv_bias": False, "image_size": 6},
    ],
)
def test_a_vit_gives_our_logits(options, tmp_path):
    images = np.random.default_rng(0).random((3, 6, 6, 3), np.float32)
    assert_same_logits(
        Vit("a/b", 4, *NORMALISATION, VitConfig(**SIZES | options)), images, tmp_path
    )


@pytest.mark.slow
def test_the_reference_autoattack_finds_our_survivors(
    reference_model, cifar_test, tmp_path, one_device, optimized
):
    import torch

    pyautoattack = pytest.importorskip("pyautoattack")
    images, labels = (array[:8] for array in cifar_test)
    module, inputs = exported(reference_model, tmp_path), torch.tensor(images).permute(0, 3, 1, 2)
    attack = pyautoattack.AutoAttack(module, eps=8 / 255, version="standard", seed=0, device="cpu")
    _, predictions = attack.run_standard_evaluation(
        inputs.contiguous(), torch.tensor(labels).long()
    )
    points = attacks.autoattack(jax.random.key(0), reference_model, images, labels, epsilon=8 / 255)
    ours = reference_model(points).argmax(axis=-1) == labels
    assert 0 < ours.sum() < 8
    np.testing.assert_array_equal(predictions.numpy() == labels, ours)


def test_no_other_models_files_are_overwritten(unbroken, tmp_path):
    command = ["export", f"--workdir={unbroken}", "--format=pytorch"]
    for _ in range(2):
        main.run([*command, f"--out={tmp_path / 'new'}"])
    assert {path.name for path in (tmp_path / "new").iterdir()} == {"model.py", "model.safetensors"}
    (tmp_path / "model.py").write_text("mine")
    for folder, cause in ((tmp_path, "another model's files"), (unbroken, "directory of a run")):
        with pytest.raises(UserError, match=cause):
            main.run([*command, f"--out={folder}"])
