"""Which GPUs a process takes, and how JAX shares them with PyTorch."""

import ctypes
import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path

import jax

NVIDIA_DEVICES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # The second is Windows' under WSL.
# XLA keeps this limit even when it allocates on demand. It refuses to start if both names are set.
MEMORY_ADVICE = (
    "On a GPU, JAX takes at most 75% of the memory by default. To let it take more, set "
    "XLA_CLIENT_MEM_FRACTION=0.95, or its older name XLA_PYTHON_CLIENT_MEM_FRACTION."
)

log = logging.getLogger(__name__)


def allocate_on_demand() -> None:
    """JAX would take three quarters of every GPU as it starts, and leave PyTorch the rest."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def warn_if_unused(library: str, advice: str) -> None:
    """For a `library` that runs on the CPU. It is silent if the user has asked for that."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    wants_cpu = is_hidden or os.environ.get("JAX_PLATFORMS") == "cpu"
    if not wants_cpu and any(path.exists() for path in NVIDIA_DEVICES):
        log.warning(
            "%s cannot use this machine's NVIDIA GPU, and runs on the CPU. %s To use the CPU on "
            "purpose, set JAX_PLATFORMS=cpu.",
            library,
            advice,
        )


def first() -> int:
    """CUDA's number for this process's first GPU."""
    in_jax = [
        device.local_hardware_id for device in jax.local_devices() if device.platform == "gpu"
    ]
    return (of_task(os.environ) or in_jax or [0])[0]


def of_task(variables: Mapping[str, str]) -> list[int] | None:
    """Returns this process's equal share of its host's GPUs, under Open MPI or Slurm.

    JAX would give each process of theirs one GPU.

    Args:
        variables: the process's environment.

    Returns:
        The `local_device_ids` of `jax.distributed.initialize`. None leaves the choice to JAX, and
        an empty list keeps every GPU visible.
    """
    visible = variables.get("CUDA_VISIBLE_DEVICES")
    if "JAX_LOCAL_DEVICE_IDS" in variables or visible in ("", "-1"):
        return None
    # Open MPI comes first, since the processes of `mpirun` in a Slurm job inherit Slurm's names.
    is_open_mpi = "OMPI_COMM_WORLD_LOCAL_SIZE" in variables
    if not is_open_mpi and "SLURM_STEP_NUM_NODES" not in variables:
        return None

    num_allocated = int(variables.get("SLURM_GPUS_ON_NODE", 0))
    num_visible = len(visible.split(",")) if visible else count_with_driver() or num_allocated
    gpus = list(range(num_visible))
    if num_visible == 1 or num_visible < num_allocated:  # They have been shared out already.
        return gpus

    if is_open_mpi:
        place = int(variables["OMPI_COMM_WORLD_LOCAL_RANK"])
        num_tasks = int(variables["OMPI_COMM_WORLD_LOCAL_SIZE"])
    else:
        place = int(variables["SLURM_LOCALID"])
        num_nodes = int(variables["SLURM_STEP_NUM_NODES"])
        num_tasks = math.ceil(int(variables["SLURM_NTASKS"]) / num_nodes)
    if not gpus and num_tasks > 1:  # Any GPUs are not NVIDIA's, and cannot be counted.
        return None
    return gpus[place::num_tasks]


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
