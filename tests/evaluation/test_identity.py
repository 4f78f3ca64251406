"""An edited model is another model, and one model is itself on any images and in any release."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import attack_that, linear_problem
from wscat_jax import evaluate
from wscat_jax.attacks.registry import ATTACKS
from wscat_jax.results import Identity
from wscat_jax.utils import files

MODEL, IMAGES, _ = linear_problem(size=64)
IMAGES[:, 0, 0] = 0  # Noise is never black there.
LABELS = MODEL(IMAGES).argmax(axis=-1)


def huge_on_noise(bias):
    """Returns a model whose `bias` for the first class is in its code, and not a weight."""

    def model(x):
        logits = MODEL(x) * (1 + 1e7 * jax.lax.stop_gradient(x[:, 0, 0]))
        return logits.at[:, 0].add(bias)

    return model


def with_masked_classes(bias):
    """Returns such a model, with 60 further classes that are masked."""

    def model(x):
        logits = MODEL(x).at[:, 0].add(bias)
        return jnp.pad(logits, ((0, 0), (0, 60)), constant_values=-1e9)

    return model


def measure(model, rows=slice(None), **options):
    options = {"epsilon": 0.04, "attacks": "", "batch_size": 32} | options
    return evaluate(model, IMAGES[rows], LABELS[rows], **options)


def without_logits(identity):
    """Returns the identity as the releases before format 4 stored it."""
    stored = dataclasses.asdict(identity)
    del stored["model"]["logits"]
    return stored


@pytest.mark.parametrize("make", [huge_on_noise, with_masked_classes])
def test_an_edited_bias_is_seen_beside_huge_logits(make, tmp_path):
    before, after = (measure(make(bias), cache=tmp_path / "cache.npz") for bias in (0.0, 20.0))
    assert before.identity.model.weights == after.identity.model.weights
    assert before.identity.model != after.identity.model
    assert before.accuracy["natural"] == 100
    assert after.accuracy["natural"] == 100 * np.mean(LABELS == 0)


def test_one_model_is_itself_on_other_test_images_and_in_older_results():
    first, other = (measure(huge_on_noise(0.0), rows) for rows in (slice(32), slice(32, None)))
    assert first.identity != other.identity
    assert first.identity.model == other.identity.model
    assert len({first.identity.model, other.identity.model}) == 1
    assert Identity.from_dict(without_logits(first.identity)) == first.identity


@pytest.mark.parametrize(("bias", "is_kept"), [(0.0, True), (20.0, False)])
def test_an_older_cache_is_kept_unless_the_model_was_edited(bias, is_kept, tmp_path, monkeypatch):
    path = tmp_path / "cache.npz"
    first = measure(huge_on_noise(0.0), attacks="fgsm", cache=path)
    older = np.array(json.dumps(without_logits(first.identity)))
    files.write_arrays(path, files.read_arrays(path) | {"identity": older})
    monkeypatch.setitem(ATTACKS, "fgsm", attack_that(lambda rows: rows >= 0))
    second = measure(huge_on_noise(bias), attacks="fgsm", cache=path)
    assert first.accuracy["fgsm"] > 0
    assert second.accuracy["fgsm"] == (first.accuracy["fgsm"] if is_kept else 0)
    assert (second.accuracy["natural"] == 100) == is_kept
