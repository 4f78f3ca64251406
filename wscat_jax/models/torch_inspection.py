"""Reads a PyTorch module's weights and batch sizes, be it eager, TorchScript or exported."""

import hashlib
import sys
from typing import Any

import jax
import numpy as np


def weights(module: Any) -> list[Any]:
    """Returns the module's parameters, and then the tensors that freezing has made constants."""
    return [*module.parameters(), *_constants(module)]


def digest(module: Any) -> np.ndarray:
    """Returns the SHA-256 of the module's weights and buffers, as 32 bytes."""
    import torch

    sha256 = hashlib.sha256()
    for tensor in [*weights(module), *module.buffers()]:
        for part in dense_parts(tensor):
            sha256.update(part.cpu().contiguous().flatten().view(torch.uint8).numpy())
    return np.frombuffer(sha256.digest(), np.uint8)


def dense_parts(tensor: Any) -> list[Any]:
    """Returns ordinary dense tensors that hold the content of a tensor of any layout.

    A sparse tensor gives its indices and its values, and any other gives one tensor.
    """
    import torch

    tensor = tensor.detach()
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    if tensor.layout == torch.strided:
        return [tensor]
    sparse = tensor.to_sparse_coo().coalesce()
    return [sparse.indices(), sparse.values()]


def batch_limits(module: Any) -> tuple[int, int]:
    """Returns the fewest and the most images that the module takes in one call.

    `torch.export` fixes the batch size to that of its example, unless it is told a range.
    """
    for layer in module.modules():
        if not hasattr(layer, "range_constraints"):  # Only an exported part has these.
            continue
        first_input = layer.graph.find_nodes(op="placeholder")[0]
        size = first_input.meta["val"].shape[0]
        if isinstance(size, int):
            return size, size
        allowed = layer.range_constraints[size.node.expr]
        return max(int(allowed.lower), 1), int(min(allowed.upper, sys.maxsize))
    return 1, sys.maxsize


def _constants(module: Any) -> list[Any]:
    """Returns the arrays that are written into the code of the module's TorchScript parts."""
    import torch

    if not isinstance(module, torch.jit.ScriptModule) or not hasattr(module, "forward"):
        constants = []
        for child in module.children():
            constants += _constants(child)
        return constants
    graph = module.inlined_graph  # Its nodes are valid only while it is held.
    nodes = graph.findAllNodes("prim::Constant")
    values = jax.tree.leaves([node.output().toIValue() for node in nodes])
    return [value for value in values if torch.is_tensor(value) and value.ndim > 0]
