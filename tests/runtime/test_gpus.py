import os
import types

import jax
import pytest

from wscat_jax.runtime import gpus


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
    assert gpus.share_of_task(variables | {"CUDA_VISIBLE_DEVICES": visible}) == expected


@pytest.mark.parametrize("other", [{}, {"SLURM_STEP_NUM_NODES": "1", "JAX_LOCAL_DEVICE_IDS": "1"}])
def test_outside_slurm_or_against_the_users_word_no_gpu_is_chosen(other):
    assert gpus.share_of_task({"CUDA_VISIBLE_DEVICES": "0,1", **other}) is None


def open_mpi(place, num_tasks):
    return {"OMPI_COMM_WORLD_LOCAL_RANK": str(place), "OMPI_COMM_WORLD_LOCAL_SIZE": str(num_tasks)}


def slurm(place, num_tasks):
    variables = {"SLURM_STEP_NUM_NODES": "2", "SLURM_NTASKS": str(2 * num_tasks)}
    return variables | {"SLURM_LOCALID": str(place)}


def install_driver(monkeypatch, num_gpus):
    """Stands in for libcuda, which counts GPUs only once it has been initialised."""
    flags = []

    def count(pointer):
        pointer.contents.value = num_gpus
        return 0 if flags == [0] and num_gpus else 100

    driver = types.SimpleNamespace(cuInit=lambda x: flags.append(x) or 0, cuDeviceGetCount=count)
    monkeypatch.setattr(gpus.ctypes, "CDLL", lambda name: driver)


@pytest.mark.parametrize("launcher", [open_mpi, slurm, lambda *a: slurm(0, 1) | open_mpi(*a)])
@pytest.mark.parametrize(
    ("num_gpus", "place", "num_tasks", "expected"),
    [(4, 0, 1, [0, 1, 2, 3]), (4, 1, 2, [1, 3]), (4, 3, 4, [3]), (0, 0, 1, []), (0, 1, 2, None)],
)
def test_without_visible_devices_the_tasks_share_what_the_driver_shows(
    launcher, num_gpus, place, num_tasks, expected, monkeypatch
):
    install_driver(monkeypatch, num_gpus)
    assert gpus.share_of_task(launcher(place, num_tasks)) == expected


def test_open_mpis_tasks_share_the_visible_devices():
    assert gpus.share_of_task(open_mpi(0, 2) | {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}) == [0, 2]


def test_xla_keeps_no_cache_of_its_own_in_the_compilation_cache():
    """XLA's write to a bucket or to a read-only folder would end the compilation on a GPU."""
    from jax._src import compiler

    assert jax.config.jax_compilation_cache_dir  # The tests are set up as the command line is.
    # The nested options point into this object, and do not keep it alive.
    options = compiler.get_compile_options(1, 1)
    assert not options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir


def test_each_slurm_task_puts_a_pytorch_model_on_its_own_gpu(monkeypatch):
    assert gpus.first_of_process() == 0
    variables = {"SLURM_STEP_NUM_NODES": "1", "SLURM_NTASKS": "4", "SLURM_LOCALID": "2"}
    monkeypatch.setattr(os, "environ", variables | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"})
    assert gpus.first_of_process() == 2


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
