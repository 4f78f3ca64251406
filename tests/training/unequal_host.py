"""One of two hosts that evaluate a linear model together, and differ in their memory or disk.

python -m tests.training.unequal_host CASE FOLDER ADDRESS PROCESS_ID
"""

import sys
from pathlib import Path

import jax

import wscat_jax
from tests.support import linear_problem
from wscat_jax.attacks import registry, squares
from wscat_jax.evaluation.evaluator import Evaluator
from wscat_jax.runtime import batching, hosts
from wscat_jax.utils import files

CASES = ("less free memory", "runs out of memory", "own disk")
EPSILON = 0.04
FREE_BYTES = 20_000  # On a device, this holds a batch of 8 of the problem's images.


def problem():
    """Returns a linear model, its images, and its own answers as their labels."""
    return linear_problem(size=300)


def limit_memory(case):
    """Gives the second host half the free memory, or lets the leader run out of it twice."""
    is_short = case == "less free memory" and not hosts.is_leader()
    batching.free_bytes = lambda device: FREE_BYTES // 2 if is_short else FREE_BYTES
    if case != "runs out of memory" or not hosts.is_leader():
        return
    fetch = batching._fetch

    def fetch_if_it_fits(batch, count):
        """Fails for large batches. An attack's state has many arrays, and so needs more room."""
        arrays = jax.tree.leaves(batch)
        if len(arrays[0]) > (8 if len(arrays) <= 2 else 4):
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return fetch(batch, count)

    batching._fetch = fetch_if_it_fits


def main(case, folder, address, process_id):
    """Evaluates in two steps with one cache, and saves what this host has found."""
    hosts.join(address, 2, int(process_id))
    limit_memory(case)
    registry.ATTACKS["square"] = registry.from_search("Square", "", squares.search(20))
    capacities = []
    run = Evaluator._run

    def run_and_note_capacity(self, *arguments):
        capacities.append(self.batcher.capacity)
        return run(self, *arguments)

    Evaluator._run = run_and_note_capacity
    cache = Path(folder, f"cache {process_id}.npz" if case == "own disk" else "cache.npz")
    options = {"epsilon": EPSILON, "cache": cache}
    wscat_jax.evaluate(*problem(), attacks="apgd_adaptive", num_images=50, **options)
    results = wscat_jax.evaluate(
        *problem(),
        attacks="apgd_adaptive,autoattack",
        num_slow_images=24,
        fail_under=25,
        keep_adversarial=True,
        **options,
    )
    found = {
        "adversarial_is_correct": results.adversarial["apgd_adaptive_correct"],
        "gate_passed": results.gate["passed"],
        "gate_reason": results.gate["reason"],
        "capacity": capacities[-1],
        "num_attacked": len(capacities),
    }
    files.write_arrays(Path(folder, f"host {process_id}.npz"), results.outcomes | found)
    hosts.leave()


if __name__ == "__main__":
    main(*sys.argv[1:])
