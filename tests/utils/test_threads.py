import pytest

from wscat_jax.utils import threads


def test_a_failure_stops_the_other_jobs_and_starts_no_more():
    stopped = []

    def failing(stop):
        raise KeyboardInterrupt

    def jobs():
        yield from (failing, lambda stop: stopped.append(stop.wait(20)))
        pytest.fail("a job of the next wave was drawn")

    with pytest.raises(KeyboardInterrupt):
        threads.in_waves(jobs(), at_once=2)
    assert False not in stopped
