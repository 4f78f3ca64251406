import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support import assert_trees_equal
from wscat_jax import models
from wscat_jax.models import model_file
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.plugins import Plugins


@pytest.fixture
def weights(shared):
    return load_file(shared / "reference/wrn-10-1.safetensors")


def test_the_reference_model_gives_the_reference_logits(shared, reference_model, cifar_test):
    expected = np.load(shared / "reference/autoattack.npz")["logits"]
    np.testing.assert_allclose(jax.jit(reference_model)(cifar_test[0]), expected, atol=1e-4)


def test_wrapped_state_dicts_load(weights, reference_model):
    wrapped = {"epoch": 3, "model_state_dict": {f"module.0.{k}": v for k, v in weights.items()}}
    assert_trees_equal(models.load_wide_resnet(wrapped), reference_model)


def test_files_of_torch_save_load(weights, reference_model, tmp_path):
    torch = pytest.importorskip("torch")
    tensors = {f"module.{name}": torch.tensor(value) for name, value in weights.items()}
    torch.save({"model_state_dict": tensors}, tmp_path / "weights.pt")
    assert_trees_equal(models.load_wide_resnet(tmp_path / "weights.pt"), reference_model)


def test_wrong_weights_are_named(weights):
    with pytest.raises(UserError, match="one WideResNet"):
        models.load_wide_resnet({"layer1.0.conv1.weight": np.zeros(3)})
    with pytest.raises(UserError, match=r"conv1\.weight has shape"):
        models.load_wide_resnet(weights, mean=[0.5], std=[0.5])
    del weights["bn1.running_var"]
    with pytest.raises(UserError, match=r"lack 'bn1\.running_var'"):
        models.load_wide_resnet(weights)


def test_the_model_file_is_a_pytorch_state_dict(weights, reference_model, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(model_file.to_bytes(reference_model))
    assert_trees_equal(load_file(path), {k: v for k, v in weights.items() if "tracked" not in k})
    assert_trees_equal(model_file.read(path, Plugins()), reference_model)
