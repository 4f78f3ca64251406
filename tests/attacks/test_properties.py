"""What holds for all inputs. The shapes are fixed, so that each attack is compiled once."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.support import linear_problem
from wscat_jax.attacks import registry, search
from wscat_jax.attacks.ensemble import MEMBERS
from wscat_jax.attacks.threat import NORMS, Threat
from wscat_jax.runtime.batching import Batcher

MODEL, IMAGES, _ = linear_problem()
ORDERS = {"linf": np.inf, "l2": 2}
# The `rand` version takes only random models, and its steps are those of APGD.
NAMES = [n for n, attack in registry.ATTACKS.items() if attack.run and n != "autoattack_rand"]


def runner(name):
    """AutoAttack's members take few steps, since each step must keep within the threat."""
    if name not in MEMBERS:
        return registry.ATTACKS[name].run
    member = MEMBERS[name]
    return functools.partial(search.run, member._replace(schedule=member.schedule[:12]))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.usefixtures("one_device")
def test_no_attack_leaves_its_ball_or_the_bounds(name, norm):
    batcher, run = Batcher(MODEL, IMAGES.shape[1:]), runner(name)

    @settings(derandomize=True, database=None, deadline=None, max_examples=10)
    @given(
        pixels=arrays(np.float32, IMAGES.shape, elements=st.floats(0, 1, width=32)),
        radius=st.floats(0, 1),
        bounds=st.sampled_from([(0, 1), (-1, 1), (0, 255), (-3, -0.5)]),
        seed=st.integers(0, 2**31 - 1),
    )
    @example(pixels=IMAGES, radius=0.1, bounds=(0, 1), seed=0)
    def check(pixels, radius, bounds, seed):
        low, high = bounds
        images, epsilon = low + (high - low) * pixels, (high - low) * radius
        labels, threat = MODEL(images).argmax(axis=-1), Threat(epsilon, bounds, norm)
        batch = search.make_batch(jax.random.key(seed), images, labels, threat)
        points, _ = run(batcher, batch, lambda images: None)
        lengths = np.linalg.norm((points - images).reshape(len(images), -1), ORDERS[norm], axis=1)
        assert lengths.max() <= epsilon + 1e-5 * (high - low)
        assert low <= points.min() <= points.max() <= high

    check()
