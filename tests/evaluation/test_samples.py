"""Which images a sample takes, and in which order the results hold them."""

import numpy as np
import pytest

from tests.support import attack_that, linear_problem, truly_robust
from wscat_jax import evaluate
from wscat_jax.attacks.registry import ATTACKS
from wscat_jax.data import ordering
from wscat_jax.data.hashes import image_ids

pytestmark = pytest.mark.usefixtures("one_device", "short_square")

MODEL, IMAGES, LABELS = linear_problem(size=200)
TRUTH = truly_robust(MODEL, IMAGES, LABELS, 0.04)
EASY_FIRST = np.argsort(~TRUTH, stable=True)
IMAGES, LABELS, TRUTH = IMAGES[EASY_FIRST], LABELS[EASY_FIRST], TRUTH[EASY_FIRST]
ORDER = ordering.shuffled(200)


def measure(**options):
    """Evaluates on images whose classes are mixed, and of which the robust ones come first."""
    options = {"attacks": "apgd_adaptive", "epsilon": 0.04, "batch_size": 32} | options
    return evaluate(MODEL, IMAGES, LABELS, **options)


def test_a_sample_is_random_unless_the_images_are_said_to_be_shuffled():
    drawn, first = measure(num_images=40), measure(num_images=40, is_shuffled=True)
    assert drawn.rows == ORDER[:40].tolist()
    np.testing.assert_array_equal(drawn.outcomes["apgd_adaptive"], TRUTH[drawn.rows])
    np.testing.assert_array_equal(drawn.image_set.labels, LABELS[drawn.rows])
    assert (first.rows, first.accuracy["apgd_adaptive"]) == (None, 100)
    np.testing.assert_array_equal(first.rows_of("apgd_adaptive"), np.arange(40))


def test_whole_columns_keep_the_callers_order_beside_samples():
    results = measure(
        attacks="pgd,apgd_adaptive,autoattack",
        num_slow_images=16,
        num_pgd_images=24,
        num_report_images=32,
        curve_scales=(),
        keep_adversarial=True,
    )
    assert results.rows == ORDER[:32].tolist()
    assert results.report_images.names == [f"image {row}" for row in results.rows]
    expected_rows = {"apgd_adaptive": np.arange(200), "pgd": ORDER[:24], "autoattack": ORDER[:16]}
    for name, rows in expected_rows.items():
        np.testing.assert_array_equal(results.rows_of(name), rows)
        attacked = results.adversarial[name]
        assert np.abs(attacked - IMAGES[rows]).max() <= 0.04 + 1e-6
        is_correct = MODEL(attacked).argmax(axis=-1) == LABELS[rows]
        np.testing.assert_array_equal(results.outcomes[name], is_correct)
        np.testing.assert_array_equal(results.adversarial[f"{name}_correct"], is_correct)
    np.testing.assert_array_equal(results.outcomes["apgd_adaptive"], TRUTH)
    np.testing.assert_array_equal(results.robust, TRUTH)
    np.testing.assert_array_equal(results.image_set.ids, image_ids(IMAGES))
    assert results.same_images.accuracy["apgd_adaptive"] == 100 * TRUTH[ORDER[:16]].mean()
    assert results.per_class["apgd_adaptive"][0] == pytest.approx(100 * TRUTH[LABELS == 0].mean())


def test_without_a_sample_the_order_changes_nothing():
    drawn, in_turn = (
        measure(attacks="pgd", keep_adversarial=True, is_shuffled=flag) for flag in (False, True)
    )
    assert drawn.rows is None
    np.testing.assert_equal(drawn.adversarial, in_turn.adversarial)


def test_one_cache_serves_any_limits_but_only_one_order(tmp_path, monkeypatch):
    attacked = []

    def breaks(rows):
        attacked.extend(rows)
        return ~TRUTH[rows]

    monkeypatch.setitem(ATTACKS, "apgd_adaptive", attack_that(breaks))
    for limit in (30, 0, 50):
        results = measure(num_images=limit, cache=tmp_path / "cache.npz")
        rows = results.rows_of("apgd_adaptive")
        np.testing.assert_array_equal(results.outcomes["apgd_adaptive"], TRUTH[rows])
    assert sorted(attacked) == list(range(200))
    results = measure(is_shuffled=True, cache=tmp_path / "cache.npz")
    np.testing.assert_array_equal(results.outcomes["apgd_adaptive"], TRUTH)
    assert len(attacked) == 400


def test_the_real_cifar_test_images_keep_their_order(cifar_test):
    model, *_ = linear_problem(num_classes=10, shape=(32, 32, 3))
    images, labels = cifar_test
    options = {"epsilon": 0.01, "attacks": "", "num_images": 20}
    assert evaluate(model, images, labels, **options).rows is None
    assert evaluate(model, 1 - images, labels, **options).rows is not None
