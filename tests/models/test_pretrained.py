import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import REFERENCE, write_encoder
from wscat_jax.models import hub, pretrained, vit
from wscat_jax.models.source import parse
from wscat_jax.utils.errors import UserError

IMAGES = np.random.default_rng(0).random((2, 112, 112, 3), np.float32)


def load(name, *args):
    return pretrained.load(parse(str(name)), *args)


@pytest.mark.parametrize("side", [224, 112])
@pytest.mark.slow
def test_the_small_model_gives_the_features_of_transformers(side):
    try:
        hub.fetch("facebook/dinov2-small", hub.WEIGHTS, None)
    except UserError as error:
        pytest.skip(f"needs a download: {error}")
    model = load("facebook/dinov2-small")
    reference = np.load(REFERENCE / "dinov2-small.npz")
    features = jax.jit(pretrained.Encoder.__call__)(
        model, reference[f"images_{side}"] / np.float32(255)
    )
    np.testing.assert_allclose(features, reference[f"features_{side}"], atol=1e-3, rtol=0)


def test_the_bicubic_filter_is_pytorchs():
    np.testing.assert_allclose(vit.bicubic(5, 5), np.eye(5), atol=1e-7)
    # Halfway between two pixels, the coefficient -0.75 gives the taps -3, 19, 19 and -3 in 32.
    np.testing.assert_allclose(32 * vit.bicubic(3, 6)[1], [0, -3, 19, 19, -3, 0], atol=1e-5)
    np.testing.assert_allclose(32 * vit.bicubic(3, 6)[0], [16, 19, -3, 0, 0, 0], atol=1e-5)


def test_a_plain_vit_gives_the_features_of_transformers(tmp_path):
    """The values are those of its `ViTModel`, in version 5.27.1, on the same files."""
    folder = write_encoder(tmp_path, model_type="vit", num_hidden_layers=2)
    expected = [[-1.42174, 0.76667, -2.9304, -0.41295], [-1.63988, 0.70213, -1.99069, -0.22751]]
    features = jax.jit(pretrained.Encoder.__call__)(load(folder), IMAGES)
    np.testing.assert_allclose(features[:, :4], expected, atol=1e-4)


def test_bfloat16_changes_the_features_and_their_gradients_only_by_rounding(tmp_path):
    def total(model, images):
        return jnp.sum(jnp.sin(model(images)))

    def measure(dtype):
        model = load(write_encoder(tmp_path), dtype)
        outputs = jax.jit(jax.value_and_grad(total, (0, 1)))(model, IMAGES)
        return np.concatenate([np.float32(leaf).ravel() for leaf in jax.tree.leaves(outputs)])

    exact, rough = measure("float32"), measure("bfloat16")
    assert 0 < np.linalg.norm(rough - exact) < 0.05 * np.linalg.norm(exact)


def test_the_compiled_work_grows_in_proportion_to_the_blocks():
    def flops(num_blocks):
        config = vit.VitConfig("dinov2", 8, num_blocks, 1, image_size=28, global_pool="avg")
        network, images = vit.Vit("tiny", 2, (0.5,) * 3, (0.5,) * 3, config), IMAGES[:, :28, :28]
        variables = jax.eval_shape(network.init, jax.random.key(0), images)
        grad = jax.jit(jax.grad(lambda x, weights: network.apply(weights, x)[0].sum()))
        return grad.lower(images, variables).compile().cost_analysis()["flops"]

    two, four, six = map(flops, (2, 4, 6))
    assert six - four == pytest.approx(four - two, rel=0.01)


def test_the_giant_models_gated_layers_load(tmp_path):
    model = load(write_encoder(tmp_path, use_swiglu_ffn=True))
    assert model.variables["params"]["encoder.layer.0.mlp.weights_in"]["kernel"].shape == (16, 96)
    features = jax.jit(model)(np.random.default_rng(0).random((2, 56, 112, 3), np.float32))
    assert features.shape == (2, 16)
    assert np.abs(features[0] - features[1]).max() > 1e-3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "swin"}, "it is a swin"),
        ({"hidden_act": "relu"}, "its activation is relu"),
        ({"num_hidden_layers": 2}, "lack 'encoder.layer.1"),
        ({"mlp_ratio": 2}, "fc1.* has shape"),
        (None, "model.safetensors"),
    ],
)
def test_a_folder_of_another_model_is_refused(change, message, tmp_path):
    description = write_encoder(tmp_path) / "config.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | (change or {})))
    if not change:
        (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UserError, match=f"Cannot use .*{message}"):
        load(tmp_path)


def features_of(folder, images):
    return jax.jit(pretrained.Encoder.__call__)(load(folder), images)


@pytest.mark.parametrize("model_type", ["dinov2", "vit"])
def test_a_saved_head_and_its_prefix_change_nothing(model_type, tmp_path):
    bare = write_encoder(tmp_path / "bare", model_type=model_type)
    headed = write_encoder(tmp_path / "headed", f"{model_type}.", model_type=model_type)
    tensors = load_file(headed / hub.WEIGHTS) | {"classifier.weight": np.ones((3, 16), np.float32)}
    save_file(tensors, headed / hub.WEIGHTS)
    np.testing.assert_array_equal(features_of(headed, IMAGES), features_of(bare, IMAGES))


def test_the_models_own_normalisation_is_used(tmp_path):
    plain, own = (write_encoder(tmp_path / name) for name in ("plain", "own"))
    (plain / hub.PREPROCESSOR).write_text('{"do_normalize": false}')
    (own / hub.PREPROCESSOR).write_text('{"image_mean": [0.1, 0.2, 0.3], "image_std": 0.25}')
    expected = features_of(plain, (IMAGES - np.float32([0.1, 0.2, 0.3])) / 0.25)
    np.testing.assert_allclose(features_of(own, IMAGES), expected, atol=1e-4)


def test_weights_with_nan_are_refused(tmp_path):
    tensors = load_file(write_encoder(tmp_path) / hub.WEIGHTS)
    tensors["layernorm.bias"][3] = np.nan
    save_file(tensors, tmp_path / hub.WEIGHTS)
    with pytest.raises(UserError, match=r"NaN or infinite values, in layernorm\.bias"):
        load(tmp_path)


def test_a_student_starts_as_the_encoder_at_its_own_size(tmp_path):
    name = str(write_encoder(tmp_path, num_hidden_layers=2))
    network, variables = pretrained.for_finetuning(parse(name), 3, IMAGES.shape[1:], 0)
    by_class_token = network.clone(config=dataclasses.replace(network.config, global_pool="token"))
    logits, features = jax.jit(by_class_token.apply)(variables, IMAGES)
    np.testing.assert_allclose(features, features_of(tmp_path, IMAGES), atol=1e-4)
    assert logits.tolist() == [[0, 0, 0]] * 2
    (_, pooled), state = network.apply(variables, IMAGES, capture_intermediates=True)
    (tokens,) = state["intermediates"]["layernorm"]["__call__"]
    assert tokens.shape == (2, 4, 16)
    np.testing.assert_allclose(pooled, tokens.mean(axis=1), atol=1e-6)
    _, shortened = pretrained.for_finetuning(parse(name), 3, IMAGES.shape[1:], 1)
    assert not any("layer.1" in layer for layer in shortened["params"])


@pytest.mark.parametrize(
    ("shape", "num_blocks", "message"),
    [((64, 64, 3), 0, "image_size=280"), ((56, 56, 4), 0, "4 channels"), ((56, 56, 3), 2, "has 1")],
)
def test_a_student_that_cannot_be_made_is_refused(shape, num_blocks, message, tmp_path):
    with pytest.raises(UserError, match=message):
        pretrained.for_finetuning(parse(str(write_encoder(tmp_path))), 2, shape, num_blocks)


def test_weights_in_shards_and_sizes_as_pairs_are_read(tmp_path):
    folder = write_encoder(tmp_path / "vit")
    expected, weights = load(folder)(IMAGES), load_file(folder / hub.WEIGHTS)
    shards = {key: f"{number % 2}.safetensors" for number, key in enumerate(weights)}
    for name in set(shards.values()):
        save_file({key: weights[key] for key in weights if shards[key] == name}, folder / name)
    (folder / hub.WEIGHTS).unlink()
    (folder / hub.INDEX).write_text(json.dumps({"weight_map": shards}))
    config = json.loads((folder / hub.CONFIG).read_text()) | {"image_size": [224, 224]}
    (folder / hub.CONFIG).write_text(json.dumps(config))
    np.testing.assert_array_equal(load(folder)(IMAGES), expected)
