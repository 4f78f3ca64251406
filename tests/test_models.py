import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support import assert_trees_equal
from wscat_jax import models
from wscat_jax.utils.errors import UserError
from wscat_jax.models import conv, state_dict

IMAGES = np.zeros((2, 32, 32, 3), np.float32)


def network(architecture, **options):
    return models.Network(architecture, 10, (0.5,) * 3, (0.25,) * 3, **options)


@pytest.fixture
def weights(shared):
    return load_file(shared / "reference/wrn-10-1.safetensors")


@pytest.mark.parametrize(
    ("architecture", "count", "features"),
    [
        ("wrn-28-10", 36_479_194, 640),
        ("resnet-18", 11_173_962, 512),
        ("resnet-34", 21_282_122, 512),
        ("resnet-50", 23_520_842, 2048),
        ("resnet-152", 58_156_618, 2048),
    ],
)
def test_sizes(architecture, count, features):
    init = network(architecture).init_with_output
    outputs, variables = jax.eval_shape(init, jax.random.key(0), IMAGES)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == count
    assert [output.shape for output in outputs] == [(2, 10), (2, features)]


def test_bfloat16_convolves_in_bfloat16_and_keeps_the_rest_float32(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    half = network("wrn-10-1", dtype=jnp.bfloat16)
    traced = jax.make_jaxpr(lambda key: half.init_with_output(key, IMAGES, train=True))
    jaxpr = traced(jax.random.key(0))
    convs = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "conv_general_dilated"]
    assert len(convs) == 9
    assert {var.aval.dtype.name for eqn in convs for var in eqn.invars} == {"bfloat16"}
    assert {aval.dtype.name for aval in jaxpr.out_avals} == {"float32"}


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("size", "shape", "outputs"),
    [
        (1, (5, 6, 3), 5),
        (3, (1, 1, 3), 5),
        (3, (2, 2, 3), 5),
        (3, (3, 4, 3), 16),
        (3, (7, 6, 16), 16),
        (3, (6, 7, 16), 16),
        (3, (8, 8, 3), 16),
    ],
)
def test_the_cpus_convolution_equals_the_plain_one(size, shape, outputs, stride):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(2, *shape)).astype(np.float32)
    kernel = rng.normal(size=(size, size, shape[-1], outputs)).astype(np.float32) / 4

    def measure(function):
        outputs, pull = jax.vjp(lambda *args: function(*args, stride), inputs, kernel)
        return outputs, *pull(jnp.cos(outputs))

    ours, plain = jax.jit(lambda: (measure(conv.conv), measure(conv.plain_conv)))()
    for actual, expected in zip(ours, plain, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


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
    path.write_bytes(state_dict.to_safetensors(reference_model))
    assert_trees_equal(load_file(path), {k: v for k, v in weights.items() if "tracked" not in k})
    assert_trees_equal(state_dict.load_classifier(path), reference_model)
