"""Two local processes of two devices, against the one process of four that the other tests use."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT
from wscat_jax import files, metrics

pytestmark = pytest.mark.xdist_group("runs")

# Runs the command line, and kills it for good after one chosen step. It evaluates only briefly.
HOST = """
import os, signal, sys
from launch import main
import wscat_jax
from wscat_jax import evaluate, experiment, train

def assess(config, data, workdir):
    model = wscat_jax.load(workdir.root)
    judged = evaluate.Evaluator(model, data.test, epsilon=0, seed=0, batch_size=16)
    print("Evaluated", len(judged.natural()), "images")

def collect(self, leave=0, collect=train._Loop._collect):
    collect(self, leave)
    if f"{self._stage.name} {self.record.step}" == sys.argv[1]:
        self._checkpoints._manager.wait_until_finished()
        os.kill(os.getpid(), signal.SIGKILL)

train._Loop._collect, experiment._assess = collect, assess
sys.exit(main.main(sys.argv[2:]))
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(command, kill_at="", second_only=()):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{free.getsockname()[1]}"
        env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_COORDINATOR_BIND_ADDRESS": address}
        for number, moment in enumerate(("", kill_at)):
            place = [f"--coordinator={address}", "--num-processes=2", f"--process-id={number}"]
            with (tmp_path / f"{number}.log").open("w") as log:
                script = [sys.executable, "-c", HOST, moment, *command, *place]
                script += second_only if number else []
                started.append(subprocess.Popen(script, cwd=ROOT, env=env, stdout=log, stderr=log))
        return started[-2:]

    yield start
    for process in started:
        process.kill()


def test_two_hosts_match_one_and_survive_the_death_of_one(start, unbroken, tiny_flags, tmp_path):
    workdir = tmp_path / "run"
    command = ["train", f"--workdir={workdir}", *tiny_flags]

    def logs():
        return [(tmp_path / f"{number}.log").read_text() for number in range(2)]

    leader, other = start(command, kill_at="teacher 12")
    assert other.wait(400) == -signal.SIGKILL, logs()
    leader.kill()
    leader.wait()
    assert [process.wait(400) for process in start(command)] == [0, 0], logs()
    assert "Resuming the teacher at step 8" in logs()[0]
    assert ["Evaluated 101 images" in log for log in logs()] == [True, False]

    # The hosts add in another order. In the student, a flipped sign or class magnifies that.
    histories = (metrics.read(run / "metrics.jsonl") for run in (workdir, unbroken))
    two, one = ([epoch["loss"] for epoch in history] for history in histories)
    np.testing.assert_allclose(two[:3], one[:3], rtol=1e-5)
    np.testing.assert_allclose(two[3:], one[3:], rtol=1e-2)
    two, one = (files.read_arrays(run / "pseudo_labels.npz") for run in (workdir, unbroken))
    np.testing.assert_allclose(two["probabilities"], one["probabilities"], atol=1e-4)
    assert files.read_json(workdir / "training.json")["device"] == "4 x cpu"

    refused = start(command, second_only=["--config.seed=2"])
    assert [process.wait(100) for process in refused] == [2, 2], logs()
    assert "seed is 1 there" in logs()[1]
    assert "Traceback" not in "".join(logs())
