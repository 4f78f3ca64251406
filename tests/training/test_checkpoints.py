import numpy as np

from tests.support import assert_trees_equal
from wscat_jax.training import checkpoints


def test_saves_are_spaced_by_what_they_cost_and_only_the_last_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_INTERVAL", 0)
    saved = checkpoints.Checkpoints(tmp_path)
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
