import functools
import os

import jax
import numpy as np
import pytest

from tests.support import linear_problem, make_results, truly_robust
from wscat_jax import attacks
from wscat_jax.attacks.registry import ATTACKS, Attack
from wscat_jax.attacks.threat import Threat
from wscat_jax.data.dataset import Examples
from wscat_jax.evaluation.cache import EvalCache
from wscat_jax.evaluation.evaluator import Evaluator, coupled_batch_size
from wscat_jax.runtime.batching import Batcher

MODEL, IMAGES, LABELS = linear_problem(size=101)
LABELS[::10] = (LABELS[::10] + 1) % 4
EXAMPLES = Examples(np.rint(255 * IMAGES).astype(np.uint8), LABELS)
PIXELS = EXAMPLES.images / np.float32(255)


def evaluator(epsilon=0.04, batch_size=32, **options):
    return Evaluator(
        Batcher(MODEL, PIXELS.shape[1:], batch_size), EXAMPLES, Threat(epsilon), 0, **options
    )


def outcomes(evaluator):
    names = ("fgsm", "pgd", "cw", "autoattack")
    return {"natural": evaluator.natural} | {name: evaluator.robust(name) for name in names}


@pytest.mark.slow
def test_every_image_counts_once_whatever_the_batch_size_and_the_devices(request):
    other = outcomes(evaluator(batch_size=101))
    request.getfixturevalue("one_device")
    first, again = outcomes(evaluator()), outcomes(evaluator())
    np.testing.assert_equal(first, again)
    np.testing.assert_equal(first, other)
    np.testing.assert_array_equal(first["natural"], MODEL(PIXELS).argmax(axis=-1) == LABELS)
    np.testing.assert_array_equal(first["autoattack"], truly_robust(MODEL, PIXELS, LABELS, 0.04))
    assert not any((correct & ~first["natural"]).any() for correct in first.values())


@pytest.mark.parametrize("name", ["fgsm", "pgd", "cw"])
def test_the_evaluators_ascents_are_the_librarys(name):
    points = getattr(attacks, name)(jax.random.key(0), MODEL, PIXELS, LABELS, epsilon=0.04)
    expected = evaluator().natural & (MODEL(points).argmax(axis=-1) == LABELS)
    assert np.sum(evaluator().robust(name) != expected) <= (name != "fgsm")  # The starts differ.


def test_autoattack_finishes_the_first_images_first_and_a_stop_loses_one_batch(
    tmp_path, monkeypatch, one_device
):
    """In place of its search, the n-th member breaks the images whose row is n modulo 9."""
    members = ["apgd_ce", "apgd_targeted", "fab_targeted", "square"]
    truth, attacked, finished = evaluator().natural & (np.arange(101) % 9 >= 4), [], []

    def run(member, batcher, batch, on_progress):
        attacked.append(len(batch.labels))
        if len(attacked) == stop_at:
            raise KeyboardInterrupt
        return None, batch.seeds[:, 1] % 9 != members.index(member)

    def autoattack():
        cache = EvalCache(tmp_path / f"{stop_at}.npz", make_results({}).identity)
        stages = evaluator(batch_size=8, cache=cache).stages(
            "autoattack", on_finished=finished.append
        )
        return stages["square"]

    for member in members:
        monkeypatch.setitem(ATTACKS, member, Attack(run=functools.partial(run, member), slow=True))
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    stop_at = None
    np.testing.assert_array_equal(autoattack(), truth)
    whole = attacked.copy()
    assert max(whole) == 8 and sum(size < 8 for size in whole) <= 4  # Each member's last batch.

    stop_at, attacked[:], finished[:] = len(whole) - 6, [], []
    with pytest.raises(KeyboardInterrupt):
        autoattack()
    assert 8 <= len(finished[-1]) < len(truth)
    np.testing.assert_array_equal(finished[-1], truth[: len(finished[-1])])
    np.testing.assert_array_equal(autoattack(), truth)
    assert sum(attacked) == sum(whole) + attacked[stop_at - 1]


def test_zero_epsilon_gives_natural_accuracy():
    figures = outcomes(evaluator(epsilon=0.0))
    np.testing.assert_equal(figures, dict.fromkeys(figures, figures["natural"]))


@pytest.mark.parametrize(("side", "size"), [(8, 128), (64, 128), (128, 32), (256, 8)])
def test_nrf_and_the_theory_take_fewer_of_larger_images(side, size):
    assert coupled_batch_size((side, side, 3)) == size
