"""Sets PyTorch's modes for the length of one call, and then puts the user's own back."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np


@contextlib.contextmanager
def inference_mode(module: Any, layers: Sequence[Any]) -> Iterator[None]:
    """Puts the `module` in inference mode, and afterwards gives each of its `layers` its old mode.

    The user may go on training the module between two calls. A frozen TorchScript module has no
    mode, and is left alone.
    """
    modes = [(layer, layer.training) for layer in layers if hasattr(layer, "training")]
    if not any(is_training for _, is_training in modes):
        yield
        return
    was_training = getattr(module, "training", False)
    _set_training(module, False)
    try:
        yield
    finally:
        _set_training(module, was_training)
        for layer, is_training in modes:
            layer.training = is_training


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Keeps PyTorch from rounding float32 products to TF32 or bfloat16, on a GPU and on a CPU.

    PyTorch has an older and a newer set of switches. Setting an older one overwrites newer ones,
    and reading it raises an error if the two disagree. So both sets are saved and restored.
    """
    import torch

    backends = torch.backends
    cudnn = backends.cudnn
    mkldnn = backends.mkldnn
    # A switch at "none" reports its parent's value, so parents are cleared before their children.
    parents = (backends, cudnn, mkldnn)
    children = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    with contextlib.ExitStack() as restore:
        for switch in (*parents, *children):
            restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "none"

        try:
            cudnn_allowed_tf32 = cudnn.allow_tf32
        except RuntimeError:  # It disagrees with the cleared switches, so it is on.
            cudnn_allowed_tf32 = True
        restore.callback(setattr, cudnn, "allow_tf32", cudnn_allowed_tf32)
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")
        yield


@contextlib.contextmanager
def seeded(seed: int, device: Any) -> Iterator[None]:
    """Seeds the global generators of PyTorch, NumPy and Python, and afterwards restores them.

    A random module may draw from any of the three. PyTorch's are the CPU's and the `device`'s.
    """
    import torch

    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    with contextlib.ExitStack() as restore:
        for generator in generators:
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        restore.callback(np.random.set_state, np.random.get_state())
        np.random.seed(seed)
        restore.callback(random.setstate, random.getstate())
        random.seed(seed)
        yield


def _set_training(module: Any, is_training: bool) -> None:
    """Puts a module and all its parts in training mode or in inference mode.

    The parts from `torch.export` refuse `module.train`, so their flag is set directly.
    """
    try:
        module.train(is_training)
    except NotImplementedError:
        module.training = is_training
        for child in module.children():
            _set_training(child, is_training)
