import json
import socket
import subprocess
import sys

import huggingface_hub
import jax
import numpy as np
import pytest

from tests.conftest import HUB_CACHE
from tests.support import ROOT, write_encoder
from wscat_jax.models import dinov2, encoder
from wscat_jax.utils.errors import UserError


@pytest.mark.parametrize("side", [224, 112])
def test_the_small_model_gives_the_features_of_transformers(side, shared):
    name = "facebook/dinov2-small"
    weights = huggingface_hub.try_to_load_from_cache(name, "model.safetensors", HUB_CACHE)
    if not isinstance(weights, str):
        pytest.skip(f"needs its weights, which tests do not download: hf download {name}")
    model = encoder.load(weights.removesuffix("model.safetensors"))
    reference = np.load(shared / "reference/dinov2-small.npz")
    features = jax.jit(encoder.Encoder.__call__)(
        model, reference[f"images_{side}"] / np.float32(255)
    )
    np.testing.assert_allclose(features, reference[f"features_{side}"], atol=1e-3, rtol=0)


def test_the_bicubic_filter_is_pytorchs():
    np.testing.assert_allclose(dinov2.bicubic(5, 5), np.eye(5), atol=1e-7)
    # Halfway between two pixels, the coefficient -0.75 gives the taps -3, 19, 19 and -3 in 32.
    np.testing.assert_allclose(32 * dinov2.bicubic(3, 6)[1], [0, -3, 19, 19, -3, 0], atol=1e-5)
    np.testing.assert_allclose(32 * dinov2.bicubic(3, 6)[0], [16, 19, -3, 0, 0, 0], atol=1e-5)


def test_the_giant_models_gated_layers_load(tmp_path):
    model = encoder.load(str(write_encoder(tmp_path, use_swiglu_ffn=True)))
    assert model.variables["params"]["encoder.layer.0.mlp.weights_in"]["kernel"].shape == (16, 96)
    features = jax.jit(model)(np.random.default_rng(0).random((2, 56, 112, 3), np.float32))
    assert features.shape == (2, 16)
    assert np.abs(features[0] - features[1]).max() > 1e-3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "vit"}, "it is a vit"),
        ({"num_hidden_layers": 2}, "lack encoder.layer.1"),
        ({"mlp_ratio": 2}, "fc1.* does not have the shape"),
        (None, "model.safetensors"),
    ],
)
def test_a_folder_of_another_model_is_refused(change, message, tmp_path):
    description = write_encoder(tmp_path) / "config.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | (change or {})))
    if not change:
        (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UserError, match=f"Cannot use .*{message}"):
        encoder.load(str(tmp_path))


def test_with_no_network_and_no_weights_it_says_how_to_get_them(tmp_path):
    script = "from wscat_jax.models import encoder; encoder.load('facebook/dinov2-small')"
    with socket.socket() as deaf:  # It is bound and does not listen, so it refuses connections.
        deaf.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        env = {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert "run `hf download facebook/dinov2-small" in done.stderr.splitlines()[-1]
