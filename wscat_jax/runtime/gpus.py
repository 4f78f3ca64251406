"""Chooses the GPUs that a process uses, and lets JAX share their memory with PyTorch."""

import ctypes
import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path

import jax

NVIDIA_DEVICES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # The second is Windows' under WSL.
# The values of CUDA_VISIBLE_DEVICES that hide every GPU.
NO_VISIBLE_DEVICES = ("", "-1")
# XLA keeps this limit even when it allocates on demand. It refuses to start if both names are set.
MEMORY_ADVICE = (
    "On a GPU, JAX takes at most 75% of the memory by default. To let it take more, set "
    "XLA_CLIENT_MEM_FRACTION=0.95, or its older name XLA_PYTHON_CLIENT_MEM_FRACTION."
)

log = logging.getLogger(__name__)


def allocate_on_demand() -> None:
    """Makes JAX take GPU memory only as it needs it, unless the user has chosen otherwise.

    By default, JAX takes three quarters of every GPU as it starts, and leaves PyTorch the rest.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def warn_if_unused(library: str, advice: str) -> None:
    """Logs a warning if the machine has an NVIDIA GPU. Call it when a library runs on the CPU.

    It is silent if the user has asked for the CPU.

    Args:
        library: the name of the library, such as "JAX".
        advice: a sentence that says how to make the library use the GPU.
    """
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in NO_VISIBLE_DEVICES
    wants_cpu = is_hidden or os.environ.get("JAX_PLATFORMS") == "cpu"
    if not wants_cpu and any(path.exists() for path in NVIDIA_DEVICES):
        log.warning(
            "%s cannot use this machine's NVIDIA GPU, and runs on the CPU. %s To use the CPU on "
            "purpose, set JAX_PLATFORMS=cpu.",
            library,
            advice,
        )


def first_of_process() -> int:
    """Returns CUDA's number for the first GPU of this process, or 0 if none is known."""
    task_gpus = share_of_task(os.environ)
    if task_gpus:
        return task_gpus[0]
    for device in jax.local_devices():
        if device.platform == "gpu":
            return device.local_hardware_id
    return 0


def share_of_task(variables: Mapping[str, str]) -> list[int] | None:
    """Returns this process's equal share of its host's GPUs, under Open MPI or Slurm.

    Left to itself, JAX would give each of their processes only one GPU.

    Args:
        variables: the process's environment.

    Returns:
        The `local_device_ids` of `jax.distributed.initialize`. None leaves the choice to JAX, and
        an empty list keeps every GPU visible.
    """
    visible = variables.get("CUDA_VISIBLE_DEVICES")
    if "JAX_LOCAL_DEVICE_IDS" in variables or visible in NO_VISIBLE_DEVICES:
        return None
    # Open MPI comes first, since the processes of `mpirun` in a Slurm job inherit Slurm's names.
    is_open_mpi = "OMPI_COMM_WORLD_LOCAL_SIZE" in variables
    if not is_open_mpi and "SLURM_STEP_NUM_NODES" not in variables:
        return None

    num_allocated = int(variables.get("SLURM_GPUS_ON_NODE", 0))
    num_visible = len(visible.split(",")) if visible else count_with_driver()
    if not num_visible:
        num_visible = num_allocated
    gpus = list(range(num_visible))
    if num_visible == 1 or num_visible < num_allocated:  # They have been shared out already.
        return gpus

    if is_open_mpi:
        local_rank = int(variables["OMPI_COMM_WORLD_LOCAL_RANK"])
        num_tasks = int(variables["OMPI_COMM_WORLD_LOCAL_SIZE"])
    else:
        local_rank = int(variables["SLURM_LOCALID"])
        num_nodes = int(variables["SLURM_STEP_NUM_NODES"])
        num_tasks = math.ceil(int(variables["SLURM_NTASKS"]) / num_nodes)
    if not gpus and num_tasks > 1:  # Any GPUs are not NVIDIA's, and cannot be counted.
        return None
    return gpus[local_rank::num_tasks]


def count_with_driver() -> int:
    """Returns how many GPUs NVIDIA's driver shows this process, or 0 if there is no driver.

    JAX cannot be asked, since it must join the other hosts before it looks at its devices.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.pointer(count)) != 0:
        return 0
    return count.value
