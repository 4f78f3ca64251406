"""Files of tensors, read without running any code that they hold."""

import argparse
import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from wscat_jax.utils import io_errors
from wscat_jax.utils.errors import UserError

MAX_HEADER_BYTES = 10**8  # The limit of safetensors, in bytes.

# The library's own loader for NumPy lacks bfloat16 and float8.
_TYPES = {
    "BOOL": bool,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
}


def read_metadata(path: Path) -> dict[str, str]:
    if path.suffix != ".safetensors":
        return {}
    # The library itself reads metadata only from a local file.
    with io_errors.reading(path, "weights"), path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)
        return json.loads(file.read(length)).get("__metadata__") or {}


def read(path: Path) -> Mapping[str, Any]:
    """A `.safetensors` file, or whatever dictionary `torch.save` wrote."""
    refuse_onnx(path)
    if path.is_dir():
        raise UserError(
            f"{path} is a folder, and no file of weights. Give a Hugging Face model's folder to "
            "evaluate as --model, and a run's as --workdir."
        )
    with io_errors.reading(path, "weights"):
        if path.suffix != ".safetensors":
            return _read_pickled(path)
        tensors = {}
        for name, tensor in sorted(safetensors.deserialize(path.read_bytes())):
            if tensor["dtype"] not in _TYPES:
                raise UserError(
                    f"{name} in {path} has the type {tensor['dtype']}, which cannot be read. Save "
                    "the weights as float32."
                )
            values = np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]])
            tensors[name] = values.reshape(tensor["shape"])
        return tensors


def refuse_onnx(path: Path) -> None:
    if path.suffix.lower() == ".onnx":
        raise UserError(
            f"{path} is an ONNX model, which has no gradients for the attacks to follow. Give the "
            "model that it was exported from to evaluate, as --model=FOLDER for one of Hugging "
            "Face, or as --model=package.module:factory."
        )


def as_array(value: Any) -> np.ndarray | None:
    """A tensor of PyTorch, JAX or NumPy, with its floats as float32. Other things give None."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    if isinstance(value, np.generic) or not hasattr(value, "shape"):
        return None
    return np.asarray(value, np.float32 if jnp.issubdtype(value.dtype, jnp.floating) else None)


def _read_pickled(path: Path) -> Mapping[str, Any]:
    path.stat()  # A file that is missing needs no PyTorch.
    try:
        import torch
    except ImportError as error:
        raise UserError(f"Reading {path} needs PyTorch: pip install torch.") from error
    # Plain data that training scripts store beside their weights. NumPy 1 spelt its modules so.
    builders = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    older = [(builder, f"numpy.core.multiarray.{builder.__name__}") for builder in builders]  # type: ignore[union-attr]
    types = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    allowed = [argparse.Namespace, np.ndarray, np.dtype, *types, *builders, *older]
    advice = (
        "If you trust the file, load it with torch.load(..., weights_only=False), and save only "
        "the model's state_dict() again."
    )
    try:
        with torch.serialization.safe_globals(allowed):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged, or holds objects that could run code as they load. {advice}"
        ) from error
    if not isinstance(content, Mapping):
        raise UserError(f"{path} holds a {type(content).__name__}, and no state dict. {advice}")
    return content
