import pytest

from wscat_jax.utils import hosts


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
    assert hosts.slurm_gpus(variables | {"CUDA_VISIBLE_DEVICES": visible}) == expected


@pytest.mark.parametrize("other", [{}, {"SLURM_STEP_NUM_NODES": "1", "JAX_LOCAL_DEVICE_IDS": "1"}])
def test_outside_slurm_or_against_the_users_word_no_gpu_is_chosen(other):
    assert hosts.slurm_gpus({"CUDA_VISIBLE_DEVICES": "0,1", **other}) is None
