import argparse
import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.models import torch_networks
from tests.support import REFERENCE, assert_trees_equal
from wscat_jax import models
from wscat_jax.models import model_file, state_dict, torch_import
from wscat_jax.models.classifier import variable_shapes
from wscat_jax.utils.errors import UserError


@pytest.fixture
def weights():
    return load_file(REFERENCE / "wrn-10-1.safetensors")


def test_the_reference_model_gives_the_reference_logits(reference_model, cifar_test):
    expected = np.load(REFERENCE / "autoattack.npz")["logits"]
    np.testing.assert_allclose(jax.jit(reference_model)(cifar_test[0]), expected, atol=1e-4)


def test_wrapped_state_dicts_load(weights, reference_model):
    wrapped = {"epoch": 3, "model_state_dict": {f"module.0.{k}": v for k, v in weights.items()}}
    assert_trees_equal(models.load_wide_resnet(wrapped), reference_model)


def test_files_of_torch_save_load(weights, reference_model, tmp_path):
    torch = pytest.importorskip("torch")
    tensors = {f"module.{name}": torch.tensor(value) for name, value in weights.items()}
    tensors["module.fc.weight"] = torch.nn.Parameter(tensors["module.fc.weight"])
    beside = {"best": np.float64(0.5), "args": argparse.Namespace(lr=0.1)}
    torch.save({"model_state_dict": tensors, **beside}, tmp_path / "weights.pt")
    assert_trees_equal(models.load_wide_resnet(tmp_path / "weights.pt"), reference_model)
    torch.save({"model_state_dict": tensors, "code": re.compile}, tmp_path / "weights.pt")
    with pytest.raises(UserError, match=r"could run code.*state_dict\(\) again"):
        models.load_wide_resnet(tmp_path / "weights.pt")


def test_of_the_authors_two_networks_the_average_is_read(weights, reference_model):
    other = {name: 2 * value for name, value in weights.items()}
    with pytest.warns(UserWarning, match="model_state_dict are used, and not unaveraged_model"):
        model = models.load_wide_resnet(
            {"unaveraged_model_state_dict": other, "model_state_dict": weights}
        )
    assert_trees_equal(model, reference_model)
    with pytest.raises(UserError, match="found 2, among ema/block3"):
        models.load_wide_resnet({"ema": other, "net": weights})


@pytest.mark.parametrize(
    ("prefix", "mean", "std"), [("", "mu", "sigma"), ("model.", "normalize.mean", "normalize.std")]
)
def test_a_normalisation_in_the_file_holds(prefix, mean, std, weights):
    held = {prefix + name: value for name, value in weights.items()}
    held |= {mean: np.reshape([0.5, 0.25, 0], (1, 3, 1, 1)), std: np.array([2.0])}
    network = models.load_wide_resnet(held).network
    assert (network.mean, network.std) == ((0.5, 0.25, 0), (2, 2, 2))
    with pytest.warns(UserWarning, match="holds its own std"):
        assert models.load_wide_resnet(held, std=(1, 1, 1)).network == network


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"conv1.bias": np.ones(16)}, r"no place for conv1\.bias"),
        ({"temperature": np.array(2.0)}, "no place for temperature"),
        ({"mu": np.zeros(3)}, "no place for mu"),
        ({"mu": np.zeros(3), "sigma": np.zeros(3)}, "cannot normalise"),
        ({"fc.bias": np.full(10, np.nan)}, r"NaN or infinite values, in fc\.bias"),
        ({"bn1.running_var": -np.ones(64)}, "negative variances"),
        ({"bn1.running_var": None}, r"lack 'bn1\.running_var'"),
        ({"conv1.weight": np.zeros((16, 1, 3, 3))}, r"conv1\.weight has shape"),
        ({"block3.layer.0.conv1.weight": None}, "one WideResNet"),
    ],
)
def test_every_tensor_is_accounted_for(change, message, weights):
    with pytest.raises(UserError, match=message):
        models.load_wide_resnet(weights | change)


def test_what_cannot_change_the_logits_may_be_there_or_not(weights, reference_model):
    harmless = {"conv1.bias": np.zeros(16), "n_averaged": np.array(7), "sub_block1.x": np.ones(3)}
    with pytest.warns(UserWarning, match="sub_block1 is left out"):
        assert_trees_equal(models.load_wide_resnet(weights | harmless), reference_model)
    del weights["fc.bias"]
    assert not models.load_wide_resnet(weights).variables["params"]["fc"]["bias"].any()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
def test_tensors_of_other_types(dtype, weights, tmp_path):
    save_file({k: v.astype(dtype) for k, v in weights.items()}, tmp_path / "a.safetensors")
    read = state_dict.to_state_dict(models.load_wide_resnet(tmp_path / "a.safetensors").variables)
    assert_trees_equal(read, {k: weights[k].astype(dtype).astype(np.float32) for k in read})


@pytest.mark.parametrize("name", ["wrn-10-1-silu", "photo-10-1", "patch2-10-1", "resnet-18"])
def test_our_own_export_is_the_exported_model(name, tmp_path):
    network = models.Network(name, 2, (0.1,), (0.7,))
    variables = jax.tree.map(lambda like: np.ones(like.shape, np.float32), variable_shapes(network))
    exported = models.Classifier(network, variables, ("cat", "dog"), (8, 8, 1))
    (tmp_path / "a.safetensors").write_bytes(model_file.to_bytes(exported))
    assert_trees_equal(models.load_wide_resnet(tmp_path / "a.safetensors"), exported)


def test_a_classifier_takes_uint8_and_names_other_mistakes(reference_model, cifar_test):
    images = cifar_test[0][:4]
    pixels, model = np.rint(255 * images).astype(np.uint8), jax.jit(reference_model)
    np.testing.assert_allclose(model(pixels), model(images), atol=1e-5)
    with pytest.raises(ValueError, match=r"floats in \[0, 1\] or uint8"):
        model(pixels.astype(np.int32))
    with pytest.raises(ValueError, match="channels last"):
        model(images.transpose(0, 3, 1, 2))
    with pytest.warns(UserWarning, match=r"span \[0, 255\]"):
        jax.eval_shape(lambda: reference_model(255 * images))
    with pytest.warns(UserWarning, match=r"images of \(8, 8\) pixels"):
        jax.eval_shape(dataclasses.replace(reference_model, image_shape=(8, 8, 3)), images)


def test_the_model_file_is_a_pytorch_state_dict(weights, reference_model, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(model_file.to_bytes(reference_model))
    assert_trees_equal(load_file(path), {k: v for k, v in weights.items() if "tracked" not in k})
    assert_trees_equal(model_file.read(path), reference_model)


@pytest.mark.parametrize("title", torch_networks.NETWORKS)
def test_the_fields_networks_give_pytorchs_logits(title):
    logits, shapes = json.loads(torch_networks.STORED.read_text())[title]
    weights = {name: torch_networks.draw(name, shape) for name, shape in shapes.items()}
    name = title.split()[0]
    model = models.load_wide_resnet(weights, architecture=name if "wrapped" in title else None)
    assert model.network.architecture == name
    ours = jax.jit(models.Classifier.__call__)(model, torch_networks.IMAGES)
    np.testing.assert_allclose(ours, logits, atol=1e-4)


def test_an_assumed_normalisation_is_said_and_a_stated_one_holds():
    _, shapes = json.loads(torch_networks.STORED.read_text())["dmwrn-16-2-silu without"]
    weights = {name: torch_networks.draw(name, shape) for name, shape in shapes.items()}
    with pytest.warns(UserWarning, match=r"are assumed\. RobustBench's .* a mean of 0"):
        assumed = models.load_wide_resnet(weights).network
    assert (assumed.mean, assumed.std) == torch_import.DEEPMIND_NORMALISATION[10]
    mean, std = torch_import.CIFAR10
    stated = models.load_wide_resnet(weights, mean=mean, std=std).network
    assert (stated.mean, stated.std) == (mean, std) != (assumed.mean, assumed.std)
