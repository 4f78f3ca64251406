import dataclasses

import jax
import numpy as np
import pytest

from tests.support import normal, write_encoder
from wscat_jax import methods
from wscat_jax.models import pretrained
from wscat_jax.models.source import parse
from wscat_jax.models.vit import PATCH_PROJECTION
from wscat_jax.training import initialization
from wscat_jax.training.input_pipeline import Sampler
from wscat_jax.training.stage import Stage, Targets
from wscat_jax.training.state import StepSettings, StepSpec
from wscat_jax.utils.pixels import to_float

CLASSES = np.arange(64) % 2
LEVELS = 90 + 70 * CLASSES[:, None, None, None]
IMAGES = (LEVELS + np.random.default_rng(0).integers(-20, 20, (64, 8, 8, 3))).astype(np.uint8)


ROWS = np.arange(64)
TARGETS = Targets(
    labels=np.where(ROWS < 4, CLASSES, -1),
    validation=None,
    pseudo_label_probs=np.eye(2, dtype=np.float32)[CLASSES] * (ROWS >= 4)[:, None],
    teacher_features=np.float16(np.outer(2 * CLASSES - 1, [1, -2, 3])),
)


@pytest.fixture
def stage(tmp_path):
    """Rows 0 to 3 are labelled, and 4 to 47 pseudo-labelled. The rest are for validation."""
    name = str(write_encoder(tmp_path, patch_size=4, image_size=8))
    network, variables = pretrained.for_finetuning(parse(name), 2, (8, 8, 3), 0)
    blank = Stage(**{field.name: None for field in dataclasses.fields(Stage)})
    return dataclasses.replace(
        blank,
        spec=StepSpec(network, methods.METHODS["uat"], methods.Settings(), StepSettings("float32")),
        sampler=Sampler(ROWS[:4], ROWS[4:48], batch_size=8, unlabeled_fraction=0.5, seed=0),
        seed=0,
        images=IMAGES,
        class_names=("dark", "light"),
        initial_variables=variables,
    )


def initial_params(stage, **changes):
    changed = dataclasses.replace(stage, **changes)
    return initialization.initial_state(changed, TARGETS, jax.random.key(0)).params


def kernel_of(stage, method="uat", **loss):
    spec = dataclasses.replace(
        stage.spec, method=methods.METHODS[method], loss=methods.Settings(**loss)
    )
    return initial_params(stage, spec=spec)["model"][PATCH_PROJECTION]["kernel"]


def test_both_heads_are_right_before_the_first_step(stage):
    params = initial_params(stage)
    logits, features = stage.spec.network.apply({"params": params["model"]}, to_float(IMAGES))
    np.testing.assert_array_equal(logits.argmax(axis=-1), CLASSES)
    np.testing.assert_allclose(features[:48].mean(axis=0), 0, atol=1e-3)
    distilled = features @ params["distillation_head"]
    np.testing.assert_array_equal(np.sign(distilled), np.sign(TARGETS.teacher_features))
    variables = {**stage.initial_variables, "params": params["model"]}
    warm = initial_params(stage, initial_variables=variables, is_warm_start=True)
    np.testing.assert_allclose(warm["distillation_head"], params["distillation_head"], atol=1e-3)
    jax.tree.map(np.testing.assert_array_equal, warm["model"], params["model"])


def test_validation_images_play_no_part(stage):
    changed = initial_params(stage, images=np.concatenate([IMAGES[:48], 0 * IMAGES[48:]]))
    jax.tree.map(np.testing.assert_array_equal, initial_params(stage), changed)


def test_the_filter_follows_the_threat(stage):
    np.testing.assert_array_equal(
        kernel_of(stage, "standard"), stage.initial_variables["params"][PATCH_PROJECTION]["kernel"]
    )
    weak, strong = (kernel_of(stage, epsilon=epsilon) for epsilon in (0.002, 0.03))
    assert np.abs(strong).sum() < np.abs(weak).sum() / 2
    in_l2 = kernel_of(stage, norm="l2", epsilon=0.03 * (8 * 8 * 3) ** 0.5)
    np.testing.assert_allclose(in_l2, strong, atol=1e-5)


def test_the_filter_is_the_least_squares_answer(stage):
    network, noise = stage.spec.network.clone(std=(0.25,) * 3), 0.05
    projection = {"kernel": normal(0, 4, 4, 3, 5), "bias": normal(1, 5)}
    filtered = initialization.wiener_filtered(network, projection, IMAGES, noise)
    patches = np.reshape(network.patches(to_float(IMAGES)), (-1, 48))
    tokens = patches @ projection["kernel"].reshape(48, 5) + projection["bias"]
    noisy = patches + noise / 0.25 * normal(2, 2000, *patches.shape)
    inputs = np.concatenate([noisy, np.ones_like(noisy[..., :1])], axis=-1).reshape(-1, 49)
    best, *_ = np.linalg.lstsq(inputs.astype(float), np.tile(tokens, (2000, 1)))
    np.testing.assert_allclose(filtered["kernel"].reshape(48, 5), best[:-1], atol=0.03)
    np.testing.assert_allclose(filtered["bias"], best[-1], atol=0.1)
