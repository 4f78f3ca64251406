import os

import pytest

from wscat_jax.utils import gpus


@pytest.mark.parametrize(
    ("visible", "tasks", "place", "expected"),
    [
        ("0,1,2,3", 2, 0, [0, 1, 2, 3]),
        ("0,1,2,3", 8, 2, [2]),
        ("4,5,6,7", 4, 1, [1, 3]),
        ("3", 8, 3, [0]),
        ("2,3", 4, 1, [0, 1]),
        ("", 2, 0, None),
    ],
)
def test_slurms_tasks_share_all_gpus_of_two_hosts(visible, tasks, place, expected):
    variables = {"SLURM_STEP_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "4"}
    variables |= {"SLURM_NTASKS": str(tasks), "SLURM_LOCALID": str(place)}
    assert gpus.of_slurm_task(variables | {"CUDA_VISIBLE_DEVICES": visible}) == expected


@pytest.mark.parametrize("other", [{}, {"SLURM_STEP_NUM_NODES": "1", "JAX_LOCAL_DEVICE_IDS": "1"}])
def test_outside_slurm_or_against_the_users_word_no_gpu_is_chosen(other):
    assert gpus.of_slurm_task({"CUDA_VISIBLE_DEVICES": "0,1", **other}) is None


def test_each_slurm_task_puts_a_pytorch_model_on_its_own_gpu(monkeypatch):
    assert gpus.first() == 0
    variables = {"SLURM_STEP_NUM_NODES": "1", "SLURM_NTASKS": "4", "SLURM_LOCALID": "2"}
    monkeypatch.setattr(os, "environ", variables | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"})
    assert gpus.first() == 2


@pytest.mark.parametrize(
    ("variables", "is_warned"),
    [({}, True), ({"JAX_PLATFORMS": "cpu"}, False), ({"CUDA_VISIBLE_DEVICES": ""}, False)],
)
def test_an_unused_gpu_is_pointed_out(variables, is_warned, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(gpus, "NVIDIA_DEVICES", [tmp_path / "nvidiactl"])
    gpus.warn_if_unused("JAX", "Install it.")
    assert not caplog.text
    (tmp_path / "nvidiactl").touch()
    gpus.warn_if_unused("JAX", "Install it.")
    assert ("JAX cannot use" in caplog.text) == is_warned
