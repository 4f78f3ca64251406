import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, digits_arrays, read_results

NETWORK = "tests.networks:plain"


@pytest.mark.slow
def test_the_gpu_evidence_runs_in_pieces_and_repeats_nothing(tmp_path):
    np.savez(tmp_path / "data.npz", **digits_arrays(channels=3))
    run = tmp_path / "runs/cifar10_fast"
    keys = {"model": NETWORK, "data.num_labeled": 80, "train.batch_size": 32, "train.minutes": 0}
    keys |= {"teacher.method": "standard", "teacher.epochs": 5, "train.epochs": 20}
    keys |= {"train.learning_rate": 0.02, "eval.num_report_images": 8}
    keys |= {"data.crop_padding": 0, "data.flip": False}
    command = [ROOT / "scripts/gpu-evidence", tmp_path / "data.npz"]
    command += [f"--config.{name}={value}" for name, value in keys.items()]
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "JAX_NUM_CPU_DEVICES": "1",
        "RUNS": str(run.parent),
        "IMAGES": "4",
        "STEP_FLAGS": "--batch-size=2 --attack-steps=1 --seconds=0",
    }

    def piece(name, until=None, stop=None):
        """Each gets a new folder for its results, as on a machine that is sent a fresh checkout."""
        options = {"env": env | {"RESULTS": str(tmp_path / name)}, "start_new_session": True}
        process = subprocess.Popen(command, cwd=ROOT, **options)
        while until and process.poll() is None and not until.exists():
            time.sleep(0.02)
        if until:
            os.killpg(process.pid, stop)
        return process.wait(), tmp_path / name

    status, _ = piece("killed", run / "pseudo_labels.npz", signal.SIGKILL)
    assert status == -signal.SIGKILL
    status, kept = piece("stopped", run.parent / "cifar10_fast-pgd.done", signal.SIGTERM)
    assert status == 128 + signal.SIGTERM
    assert [path.name for path in kept.iterdir()] == ["cifar10_fast"]
    assert read_results(kept / "cifar10_fast")["num_images"] == {"natural": 101, "pgd": 101}

    status, kept = piece("whole")
    assert status == 0
    step = (kept / "gpu_train_step.json").read_text()
    assert json.loads(step)["steps"]["wscat_jax"]["milliseconds"] > 0
    figures = read_results(kept / "cifar10_fast")
    assert figures["num_images"] == {
        "natural": 101,
        "pgd": 101,
        "apgd_adaptive": 101,
        "autoattack": 4,
    }
    assert figures["accuracy"]["natural"] > 50
    assert str(tmp_path) not in (kept / "cifar10_fast/config.json").read_text()

    status, again = piece("again")
    assert (status, (again / "gpu_train_step.json").read_text()) == (0, step)
    assert read_results(again / "cifar10_fast") == figures


FAKE_WSCAT = """#!/usr/bin/env bash
for flag; do
  [[ $flag != --workdir=* ]] || run=${flag#*=}
done
mkdir -p "$run"
touch "$run/config.json" "$run/metrics.jsonl"
[[ $* != *$ENDLESS* ]] || exec sleep 3600
echo '{}' >"$run/results.json"
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("endless", "status"), [("apgd_adaptive,autoattack", 0), ("attacks=pgd", 124)]
)
def test_the_gpu_evidence_ends_at_its_limit_over_all_pieces(endless, status, tmp_path):
    for name, text in (("wscat", FAKE_WSCAT), ("python", "#!/bin/sh\necho {}\n")):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    # Earlier pieces have left five seconds, for AutoAttack or else for all.
    (tmp_path / "seconds").write_text("1230\n" if status == 0 else "1410\n")
    env = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "ENDLESS": endless}
    env |= {"RUNS": str(tmp_path), "RESULTS": str(tmp_path / "kept")}
    ended = subprocess.run([ROOT / "scripts/gpu-evidence", "data.npz"], env=env, timeout=120)
    assert ended.returncode == status
    assert int((tmp_path / "seconds").read_text()) >= (1235 if status == 0 else 1415)
    assert (tmp_path / "kept/cifar10_fast/metrics.jsonl").exists()
    for name in ("cifar10_fast/results.json", "gpu_train_step.json"):
        assert (tmp_path / "kept" / name).exists() == (status == 0)


@pytest.mark.slow
def test_a_benchmark_fails_at_once_if_its_worker_dies_or_is_too_slow(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from worker import Worker

    dying, slow = Worker(), Worker()
    with pytest.raises(BrokenProcessPool):
        dying.run(os._exit, 1, timeout=60)
    pid = slow.run(os.getpid)
    with pytest.raises(TimeoutError):
        slow.run(time.sleep, 3600, timeout=0.01)
    for worker in (dying, slow, slow):
        worker.close()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
