"""Sets the process up for a command's configs: the CPU's devices, and where user code is found.

Only the command line does this. The library leaves its caller's process alone.
"""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from wscat_jax import config
from wscat_jax.pipeline.request import Request, to_config
from wscat_jax.runtime import gpus
from wscat_jax.utils import plugins

from . import cores


def prepare_for(requests: Sequence[Request], root: Path) -> None:
    """Splits the CPU into devices that suit every request, and lets the requests' code be found.

    Call this before any code of the user's is imported, since an import may start JAX, whose
    devices are then fixed. It also warns of a GPU that JAX does not use.

    Args:
        requests: the configs that this process will run.
        root: the work directory, whose stored config stands in if a request has none.
    """
    configs = [to_config(request, root) for request in requests]
    batch_sizes = [requested.train.batch_size or cores.MAX_DEVICES for requested in configs]
    cores.keep_freed_memory()
    cores.split(configs[0].cpu_devices, math.gcd(*batch_sizes))
    if jax.default_backend() == "cpu":
        gpus.warn_if_unused("JAX", "Install the `gpu` extra, and a driver for CUDA 13.")
    for requested in configs:
        _search_current_folder(config.plugin_names(config.flatten(requested)))


def allow_import(name: str | None) -> None:
    """Allows the import of a package.module:name that the user has typed.

    The module may lie in the current folder. A name of any other form changes nothing.
    """
    plugins.trust([name])
    _search_current_folder([name])


def _search_current_folder(names: Sequence[Any]) -> None:
    """Adds the current folder to Python's path if any name is a plugin's, as `python -m` would."""
    if any(map(plugins.is_plugin, names)) and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
