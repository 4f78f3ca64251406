import threading

import pytest

from wscat_jax.runtime import threads


def test_a_failure_stops_the_other_jobs_and_starts_no_more():
    stopped = []

    def failing(stop):
        raise KeyboardInterrupt

    def jobs():
        yield from (failing, lambda stop: stopped.append(stop.wait(20)))
        pytest.fail("a third job was drawn")

    with pytest.raises(KeyboardInterrupt):
        threads.run_all(jobs(), num_threads=2)
    assert False not in stopped


def test_short_jobs_pass_a_long_one_and_the_results_keep_their_order():
    passed = threading.Event()
    jobs = [lambda stop: passed.wait(20), lambda stop: 1, lambda stop: 2, lambda stop: passed.set()]
    assert threads.run_all(jobs, num_threads=2) == [True, 1, 2, None]
