import jax
import numpy as np
import optax
import pytest

from wscat_jax.methods import schedules
from wscat_jax.settings import KEYS

PAPER_STEPS = 39_100


def test_one_cycle():
    rate, decay = schedules.named("one_cycle", 0.1, 0.995, 4000)
    expected_rates = {0: 0.004, 100: 0.1, 2050: 0.05, 4000: 0}
    expected_decays = {0: 0, 99: 0, 100: 0.1, 190: 0.91, 3999: 0.995}
    assert {s: float(rate(s)) for s in expected_rates} == pytest.approx(expected_rates, abs=1e-6)
    assert {s: float(decay(s)) for s in expected_decays} == pytest.approx(expected_decays)


@pytest.mark.parametrize("num_steps", [1, 2, 24, 100, 391, PAPER_STEPS])
def test_a_traced_length_gives_optaxs_rates(num_steps):
    steps, warm_up = np.arange(num_steps), max(1, round(0.025 * num_steps))
    rising = optax.piecewise_interpolate_schedule("cosine", 0.004, {warm_up: 25})
    falling = optax.cosine_decay_schedule(0.1, max(1, num_steps - warm_up))
    expected = jax.vmap(optax.join_schedules([rising, falling], [warm_up]))(steps)
    rates = jax.jit(lambda length: schedules.one_cycle(0.1, length)(steps))
    np.testing.assert_allclose(rates(num_steps), expected, atol=1e-7)


@pytest.mark.parametrize("num_steps", [4, 200, PAPER_STEPS])
def test_the_step_and_the_cosine_schedules_are_optaxs(num_steps):
    drops = {num_steps // 2: 0.1, 3 * num_steps // 4: 0.1}
    expected = {
        "step": optax.piecewise_constant_schedule(0.1, drops),
        "cosine": optax.cosine_decay_schedule(0.1, num_steps),
    }
    steps = np.arange(num_steps)
    for name, schedule in expected.items():
        rates = schedules.named(name, 0.1, 0.995, np.int32(num_steps)).learning_rate(steps)
        np.testing.assert_allclose(rates, jax.vmap(schedule)(steps), atol=1e-7)


def test_the_key_offers_every_schedule():
    assert KEYS["train.schedule"].choices == tuple(schedules.LEARNING_RATES)


def test_the_mean_teachers_schedules():
    rate, decay = schedules.mean_teacher_cosine(0.1, PAPER_STEPS)
    assert [rate(0), rate(PAPER_STEPS / 2)] == pytest.approx([0.1, 0.05])
    assert [decay(29 * 391), decay(31 * 391)] == pytest.approx([0.99, 0.999])
    ramp = schedules.consistency_ramp(np.array([0, 0.15, 0.3, 1]))
    np.testing.assert_allclose(ramp, np.exp([-5, -1.25, 0, 0]), rtol=1e-5)


def test_only_short_runs_forget_faster():
    assert schedules.fit_decay(0.999, PAPER_STEPS) == pytest.approx(0.999)
    assert schedules.fit_decay(0.999, 200) == pytest.approx(0.9)
    assert schedules.fit_decay(0.99, 3) == 0
