import numpy as np
import pytest

from tests.support import normal
from wscat_jax import losses
from wscat_jax.evaluation import theory


@pytest.mark.parametrize("seed", range(20))
def test_log_sum_exp_exceeds_the_maximum_by_at_most_the_log_of_the_count(seed):
    rng = np.random.default_rng(seed)
    clean, adv = normal(seed, 2, 8, 5)
    labels, temperature = rng.integers(3, size=8), 10 ** rng.uniform(-2, 2)
    exact = losses.anchored_contrastive(clean, adv, labels, temperature=temperature)
    gap = exact - theory.hardest_negative_loss(clean, adv, labels, temperature)
    assert np.all((gap >= -1e-4) & (gap <= np.log(8) + 1e-4))
