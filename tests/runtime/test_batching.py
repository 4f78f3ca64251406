import threading
import time
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.tree_util import Partial

from tests.support import linear_problem
from wscat_jax import attacks
from wscat_jax.attacks import apgd, search
from wscat_jax.attacks.threat import Threat
from wscat_jax.runtime import batching
from wscat_jax.runtime.batching import Batcher

KEY = jax.random.key(0)


@pytest.mark.parametrize("attack", [attacks.apgd_ce, partial(attacks.square, num_queries=200)])
def test_the_batch_size_changes_nothing(attack):
    model, images, labels = linear_problem(size=101)
    small, large = (
        attack(KEY, model, images, labels, epsilon=0.08, batch_size=n) for n in (30, 128)
    )
    np.testing.assert_allclose(small, large, atol=1e-6)


def test_broken_images_get_no_more_work_and_shapes_are_few():
    model, images, labels = linear_problem(size=1000)
    traced, evaluated = [], []

    class CountingBatcher(Batcher):
        def repeat(self, step, rows, state, schedule, span):
            evaluated.append(len(rows.labels) * len(span))
            return super().repeat(step, rows, state, schedule, span)

    def logits_fn(model, x):
        traced.append(len(x))
        return model(x)

    batcher = CountingBatcher(Partial(logits_fn, model), images.shape[1:], 128)
    _, robust = search.run(
        apgd.search(), batcher, search.make_batch(KEY, images, labels, Threat(0.1))
    )
    assert 0 < robust.sum() < 300
    assert sum(evaluated) < 101 * robust.sum() + 3 * 1000
    # The step in two shapes, the judge, and one look for callbacks, which compiles nothing.
    assert sorted(traced) == [32, 128, 128, 128]


def test_a_model_outside_jax_is_given_no_padding():
    sizes = []

    def model(x):
        return jax.pure_callback(lambda x: sizes.append(len(x)) or x, x, x)

    images = np.ones((14, 64, 64, 1), np.float32)
    np.testing.assert_array_equal(
        Batcher(model, (64, 64, 1), 8).map(lambda f, x: f(x), images), images
    )
    assert sizes == [8, 4, 2]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["closure", "jitted closure"])
def test_weights_are_not_baked_into_the_program(wrap):
    weights = jnp.asarray(np.random.default_rng(0).normal(size=(3072, 10)), jnp.float32)
    batcher = Batcher(wrap(lambda x: x.reshape(len(x), -1) @ weights), (32, 32, 3), 4)
    images = np.zeros((4, 32, 32, 3), np.float32)
    program = jax.jit(lambda model, x: model(x)).lower(batcher._model(4), images).as_text()
    assert len(program) < weights.size


def test_flax_modules_are_attacked_as_they_are():
    _, images, _ = linear_problem()

    def flatten(x):
        return x.reshape(len(x), -1)

    class Linen(linen.Module):
        dtype: type = jnp.float32

        @linen.compact
        def __call__(self, x):
            return linen.Dense(4, dtype=self.dtype)(flatten(x))

    rngs = nnx.Rngs(0)
    layers = nnx.Linear(24, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    module = nnx.Sequential(flatten, *layers)
    module.eval()
    for model in (module, lambda x: module(x), Linen().bind(Linen().init(KEY, images))):
        labels = model(images).argmax(axis=-1)
        points = attacks.apgd_ce(KEY, model, images, labels, epsilon=0.5, num_steps=5)
        assert not np.any(model(points).argmax(axis=-1) == labels)


@pytest.mark.parametrize("attack", [attacks.apgd_ce, partial(attacks.square, num_queries=200)])
def test_threads_on_one_device_give_the_result_of_four_devices(attack, request, monkeypatch):
    model, images, labels = linear_problem(size=101)
    spread = attack(KEY, model, images, labels, epsilon=0.08, batch_size=30)
    request.getfixturevalue("one_device")
    fetch, threads = batching._fetch, set()

    def first_ends_last(batch, count):
        threads.add(threading.get_ident())
        time.sleep(0.01 * (count == 30))
        return fetch(batch, count)

    monkeypatch.setattr(batching, "_fetch", first_ends_last)
    threaded = attack(KEY, model, images, labels, epsilon=0.08, batch_size=30)
    np.testing.assert_allclose(threaded, spread, atol=1e-6)
    assert len(threads) > 1


def test_an_accelerators_batch_follows_its_memory_and_the_models(monkeypatch):
    def capacity(width, gib):
        def model(x):
            return (x @ jnp.ones((3, width))).mean(axis=(1, 2))

        monkeypatch.setattr(batching, "free_bytes", lambda device: int(gib * 2**30))
        return Batcher(model, (224, 224, 3)).capacity // jax.local_device_count()

    # At a width of 256, the product has 49 MiB for each image.
    assert [capacity(256, gib) for gib in (0.01, 8, 16, 800)] == [1, 64, 128, 512]
    assert capacity(1024, 16) == 32


@pytest.mark.parametrize("kind", [ValueError, jax.errors.JaxRuntimeError])
def test_batches_halve_when_memory_runs_out_and_the_result_stays(kind):
    model, images, labels = linear_problem(size=101)

    def limited(limit):
        def fetch(batch, count, fetch=batching._fetch):
            if len(jax.tree.leaves(batch)[0]) > limit:
                raise kind("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")
            return fetch(batch, count)

        with mock.patch.object(batching, "_fetch", fetch):
            return attacks.apgd_ce(KEY, model, images, labels, epsilon=0.08, batch_size=128)

    np.testing.assert_allclose(limited(32), limited(128), atol=1e-6)
    with pytest.raises(kind, match="RESOURCE_EXHAUSTED"):
        limited(0)
