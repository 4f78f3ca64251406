import jax
import numpy as np
import pytest

from tests.support import assert_trees_equal
from wscat_jax.training import checkpoints


def opened(directory, backend):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: backend)
        return checkpoints.Checkpoints(directory)


def test_on_a_cpu_a_save_is_complete_when_it_returns(tmp_path):
    saved = opened(tmp_path, "cpu")
    saved.save(1, {"x": np.ones(2**20)}, {})
    assert [path.name for path in tmp_path.iterdir()] == ["1"]
    saved.close()


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_saves_are_spaced_by_their_cost_and_only_the_last_is_kept(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_INTERVAL", 0)
    saved = opened(tmp_path, backend)
    for step, seconds, is_due in ((1, 0.0, True), (2, 3.0, False)):
        saved.save(step, {"x": np.full(2, step)}, {"step": step})
        saved.set_interval(seconds)
        saved._manager.wait_until_finished()
        assert saved.is_due(step + 1) == is_due
    assert saved._policy.minimum_interval_secs == 150
    saved.set_interval(1000)
    assert saved._policy.minimum_interval_secs == 300
    assert_trees_equal(saved.restore({"x": np.zeros(2, int)}), ({"x": np.full(2, 2)}, {"step": 2}))
    saved.close()
    assert [path.name for path in tmp_path.iterdir()] == ["2"]
