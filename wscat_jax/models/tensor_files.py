"""Reads files of tensors, without running any code that they hold."""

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

LENGTH_BYTES = 8  # A safetensors file begins with the length of its header, in this many bytes.
MAX_HEADER_BYTES = 10**8  # The limit of the format.
NUMPY_TYPE_CODES = "?bBhHiIlLqQefd"  # Booleans, integers and floats.

# NumPy's type for each type of safetensors, whose own loader lacks bfloat16 and float8.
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
    """Returns the text fields in the header of a `.safetensors` file, and {} for any other file."""
    if path.suffix != ".safetensors":
        return {}
    # The library itself reads metadata only from a local file.
    with io_errors.reading(path, "weights"), path.open("rb") as file:
        length = min(int.from_bytes(file.read(LENGTH_BYTES), "little"), MAX_HEADER_BYTES)
        return json.loads(file.read(length)).get("__metadata__") or {}


def read(path: Path) -> Mapping[str, Any]:
    """Returns the arrays of a `.safetensors` file, or the dictionary that `torch.save` wrote."""
    refuse_onnx(path)
    if path.is_dir():
        raise UserError(
            f"{path} is a folder, and no file of weights. Give a Hugging Face model's folder to "
            "evaluate as --model, and a run's as --workdir."
        )
    with io_errors.reading(path, "weights"):
        if path.suffix == ".safetensors":
            return _read_safetensors(path)
        return _read_pickled(path)


def refuse_onnx(path: Path) -> None:
    """Refuses a path that ends in `.onnx`, since such a model cannot be attacked."""
    if path.suffix.lower() == ".onnx":
        raise UserError(
            f"{path} is an ONNX model, which has no gradients for the attacks to follow. Give the "
            "model that it was exported from to evaluate, as --model=FOLDER for one of Hugging "
            "Face, or as --model=package.module:factory."
        )


def as_array(value: Any) -> np.ndarray | None:
    """Returns a tensor of PyTorch, JAX or NumPy as a NumPy array, with any floats as float32.

    For any other value, a NumPy scalar included, the result is None.
    """
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point():
            value = value.float()
        value = value.numpy()
    if isinstance(value, np.generic) or not hasattr(value, "shape"):
        return None
    return np.asarray(value, np.float32 if jnp.issubdtype(value.dtype, jnp.floating) else None)


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays of a `.safetensors` file in their stored types, sorted by name."""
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


def _read_pickled(path: Path) -> Mapping[str, Any]:
    """Returns the dictionary that `torch.save` wrote, and refuses a file that could run code."""
    path.stat()  # A missing file is reported as such, even where PyTorch is missing too.
    try:
        import torch
    except ImportError as error:
        raise UserError(f"Reading {path} needs PyTorch: pip install torch.") from error
    advice = (
        "If you trust the file, load it with torch.load(..., weights_only=False), and save only "
        "the model's state_dict() again."
    )
    try:
        with torch.serialization.safe_globals(_harmless_globals()):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged, or holds objects that could run code as they load. {advice}"
        ) from error
    if not isinstance(content, Mapping):
        raise UserError(f"{path} holds a {type(content).__name__}, and no state dict. {advice}")
    return content


def _harmless_globals() -> list[Any]:
    """Returns the classes and functions that `torch.load` may call besides its own.

    They build the plain data that training scripts store beside their weights: command-line
    arguments, and NumPy's arrays and scalars.
    """
    allowed: list[Any] = [argparse.Namespace, np.ndarray, np.dtype]
    allowed += {type(np.dtype(code)) for code in NUMPY_TYPE_CODES}
    for example in (np.float64(0), np.zeros(0)):
        rebuild: Any = example.__reduce__()[0]  # The function that unpickles such a value.
        name_in_numpy_1 = f"numpy.core.multiarray.{rebuild.__name__}"
        allowed += [rebuild, (rebuild, name_in_numpy_1)]
    return allowed
