"""Which GPUs a process takes, and how JAX shares them with PyTorch."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

import jax

NVIDIA_DEVICES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # The second is Windows' under WSL.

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
    return (of_slurm_task(os.environ) or in_jax or [0])[0]


def of_slurm_task(variables: Mapping[str, str]) -> list[int] | None:
    """This task's GPUs, as equal shares of those that it sees. JAX would give every task one."""
    visible = variables.get("CUDA_VISIBLE_DEVICES")
    is_slurm = "SLURM_STEP_NUM_NODES" in variables
    if not (visible and is_slurm) or "JAX_LOCAL_DEVICE_IDS" in variables:
        return None
    gpus = list(range(len(visible.split(","))))
    if len(gpus) < int(variables.get("SLURM_GPUS_ON_NODE", 0)) or len(gpus) == 1:
        return gpus  # Slurm has shared them out already.
    tasks = -(-int(variables["SLURM_NTASKS"]) // int(variables["SLURM_STEP_NUM_NODES"]))
    return gpus[int(variables["SLURM_LOCALID"]) :: tasks]
