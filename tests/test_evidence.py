import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from tests.support import ROOT, digits_arrays, read_results

NETWORK = "tests.networks:plain"


def test_the_gpu_evidence_runs_whole_and_survives_being_killed(tmp_path):
    np.savez(tmp_path / "data.npz", **digits_arrays(channels=3))
    run, results = tmp_path / "runs/cifar10_fast", tmp_path / "results"
    keys = {"model": NETWORK, "data.num_labeled": 80, "train.batch_size": 32, "train.minutes": 0}
    keys |= {"teacher.method": "standard", "teacher.epochs": 5, "train.epochs": 20}
    keys |= {"train.learning_rate": 0.02, "eval.num_slow_images": 4, "eval.num_report_images": 8}
    keys |= {"data.crop_padding": 0, "data.flip": False}
    command = [ROOT / "scripts/gpu-evidence", tmp_path / "data.npz"]
    command += [f"--config.{name}={value}" for name, value in keys.items()]
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "JAX_NUM_CPU_DEVICES": "1",
        "RUNS": str(run.parent),
        "RESULTS": str(results),
        "STEP_FLAGS": "--batch-size=2 --attack-steps=1 --seconds=0",
    }
    first = subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True)
    while first.poll() is None and not (run / "pseudo_labels.npz").exists():
        time.sleep(0.02)
    os.killpg(first.pid, signal.SIGKILL)
    assert first.wait() == -signal.SIGKILL
    (step,) = results.iterdir()
    assert json.loads(step.read_text())["steps"]["wscat_jax"]["milliseconds"] > 0
    kept = step.read_text(), (run.parent / "minutes").read_text()

    subprocess.run(command, cwd=ROOT, env=env, check=True)
    assert (step.read_text(), (run.parent / "minutes").read_text()) == kept
    figures = read_results(results / "cifar10_fast")
    assert figures["num_images"] == {"natural": 101, "autoattack": 4}
    assert figures["accuracy"]["natural"] > 50
    assert str(tmp_path) not in (results / "cifar10_fast/config.json").read_text()
