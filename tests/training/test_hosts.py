"""Two local processes of two devices, against the one process of four that the other tests use."""

import os
import signal
import socket
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest

import wscat_jax
from launch import main
from tests.support import ROOT, digits_arrays, epochs, relative_error, truly_robust
from tests.training import host, unequal_host
from wscat_jax.data import ordering
from wscat_jax.training import loop
from wscat_jax.utils import files
from wscat_jax.utils.pixels import to_float


def free_address():
    """Returns an address on loopback for the hosts' coordinator."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.fixture
def start(tmp_path):
    started = []

    def start(command, kill_at="", second_only=()):
        address = free_address()
        env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_COORDINATOR_BIND_ADDRESS": address}
        env["JAX_COMPILATION_CACHE_DIR"] = str(files.cache_folder())
        for number, moment in enumerate(("", kill_at)):
            place = [f"--coordinator={address}", "--num-processes=2", f"--process-id={number}"]
            with (tmp_path / f"{number}.log").open("w") as log:
                script = [sys.executable, "-m", host.__name__, tmp_path, moment, *command, *place]
                script += second_only if number else []
                started.append(subprocess.Popen(script, cwd=ROOT, env=env, stdout=log, stderr=log))
        return started[-2:]

    yield start
    for process in started:
        process.kill()


@pytest.mark.usefixtures("no_evaluation")
@pytest.mark.slow
def test_two_hosts_match_one_and_survive_the_death_of_one(start, tiny_flags, tmp_path, monkeypatch):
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
    for log, rows in zip(logs(), (slice(0, 51), slice(51, 101)), strict=True):
        assert f"Evaluated 101 images, here [{rows}]" in log
    images = to_float(digits_arrays()["x_test"][ordering.shuffled(101)])
    logits = files.read_arrays(workdir / "evaluation.npz")["natural"]
    np.testing.assert_allclose(logits, jax.jit(wscat_jax.load(workdir))(images), atol=1e-5)

    alone = tmp_path / "alone"
    monkeypatch.setattr(loop, "train", partial(host.train_and_keep_gradient, alone))
    main.run(["train", f"--workdir={alone}", *tiny_flags])
    for stage in ("teacher", "student"):
        for number in range(2):
            two, one = (
                np.load(tmp_path / f"{stage} {number}.npy"),
                np.load(alone / f"{stage} 0.npy"),
            )
            assert relative_error(two, one) < 1e-5

    # The hosts add in another order. ReLU's kink would magnify that rounding, step by step, into
    # other pseudo-labels and so another student. This network is smooth, and whole runs compare.
    two, one = ([epoch["loss"] for epoch in epochs(root)] for root in (workdir, alone))
    np.testing.assert_allclose(two[:3], one[:3], rtol=1e-5)
    np.testing.assert_allclose(two[3:], one[3:], rtol=1e-3)
    two, one = (files.read_arrays(root / "pseudo_labels.npz") for root in (workdir, alone))
    np.testing.assert_allclose(two["probabilities"], one["probabilities"], atol=1e-4)
    two, one = (jax.tree.leaves(wscat_jax.load(root)) for root in (workdir, alone))
    assert max(map(relative_error, two, one)) < 1e-2
    assert files.read_json(workdir / "training.json")["device"] == "4 x cpu"

    leader, other = start(["evaluate", f"--workdir={workdir}"], kill_at="evaluation")
    assert other.wait(100) == -signal.SIGTERM, logs()
    assert "Evaluated 101 images, here []" in logs()[1]
    leader.kill()
    leader.wait()

    refused = start(command, second_only=["--config.seed=2"])
    assert [process.wait(100) for process in refused] == [2, 2], logs()
    assert "seed is 1 there" in logs()[1]
    assert "Traceback" not in "".join(logs())


@pytest.mark.slow
@pytest.mark.parametrize("case", unequal_host.CASES)
def test_unequal_hosts_put_every_outcome_on_its_own_image(case, tmp_path):
    address = free_address()
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_COORDINATOR_BIND_ADDRESS": address}
    processes = []
    try:
        for number in range(2):
            command = [sys.executable, "-m", unequal_host.__name__, case, tmp_path, address]
            processes.append(subprocess.Popen([*command, str(number)], cwd=ROOT, env=env))
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    model, images, labels = unequal_host.problem()
    truth = truly_robust(model, images, labels, unequal_host.EPSILON)
    leader, other = (files.read_arrays(tmp_path / f"host {number}.npz") for number in range(2))
    for found in (leader, other):
        assert found["natural"].all()
        np.testing.assert_array_equal(found["apgd_adaptive"], truth)
        np.testing.assert_array_equal(found["adversarial_is_correct"], truth)
        assert found["gate_passed"]
        assert found["num_attacked"] > 0
    np.testing.assert_array_equal(leader["autoattack"], other["autoattack"])
    assert leader["gate_reason"] == other["gate_reason"]
    assert (leader["capacity"] != other["capacity"]) == (case != "own disk")
