"""The weights of the built-in networks, under PyTorch's names and in its layouts."""

import json
import os
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

from wscat_jax.models.architectures import SILU
from wscat_jax.models.classifier import Classifier, shapes_of
from wscat_jax.models.network import Network, Variables
from wscat_jax.utils.errors import UserError

CIFAR10_MEAN = (0.4914, 0.4822, 0.4465)
CIFAR10_STD = (0.2023, 0.1994, 0.2010)

LONGEST_HEADER = 10**8  # The limit of safetensors, in bytes.

_TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
# By rank, the Flax axis that each PyTorch axis holds: HWIO becomes OIHW, [in, out] is transposed.
_TORCH_AXES = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}


def load_wide_resnet(
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    mean: Sequence[float] = CIFAR10_MEAN,
    std: Sequence[float] = CIFAR10_STD,
) -> Classifier:
    """Reads a PyTorch WideResNet. Its depth, width and classes come from the weights.

    Args:
        source: a state dict, or a file of one: `.safetensors`, or what `torch.save` wrote, which
            needs PyTorch. A wrapper's prefix, such as `module.`, is removed.
        mean: the normalisation that the network expects, per channel. CIFAR-10's by default.
        std: likewise.
    """
    weights = source if isinstance(source, Mapping) else read_weights(Path(source))
    flat = traverse_util.flatten_dict({str(k): v for k, v in weights.items()})
    flat = {".".join(map(str, path)): value for path, value in flat.items()}
    landmark = "block3.layer.0.conv1.weight"
    prefixes = [name.removesuffix(landmark) for name in flat if name.endswith(landmark)]
    if len(prefixes) != 1:
        raise UserError(
            f"Expected the weights of one WideResNet, but {len(prefixes)} names end in "
            f"{landmark!r}: {prefixes or list(flat)[:5]}."
        )
    flat = {name.removeprefix(prefixes[0]): value for name, value in flat.items()}
    blocks = sum(name.startswith("block3.") and name.endswith(".conv1.weight") for name in flat)
    architecture = f"wrn-{6 * blocks + 4}-{len(flat[landmark]) // 64}"
    stated = {} if isinstance(source, Mapping) else read_metadata(Path(source))
    if stated.get("architecture", "").endswith(SILU):
        architecture += SILU  # Weights do not show their activation, but our own files state it.
    num_classes = len(_weight(flat, "fc.weight"))
    network = Network(architecture, num_classes, tuple(mean), tuple(std))
    return Classifier(network, from_state_dict(network, flat), tuple(map(str, range(num_classes))))


def to_state_dict(variables: Variables) -> dict[str, np.ndarray]:
    return {
        _torch_name(path): np.ascontiguousarray(np.transpose(value, _TORCH_AXES[value.ndim]))
        for path, value in traverse_util.flatten_dict(jax.device_get(variables)).items()
    }


def from_state_dict(network: Network, weights: Mapping[str, Any]) -> Variables:
    def convert(path: tuple[Any, ...], wanted: jax.ShapeDtypeStruct) -> jax.Array:
        name, axes = _torch_name(path), _TORCH_AXES[wanted.ndim]
        value, shape = _weight(weights, name), tuple(wanted.shape[axis] for axis in axes)
        if value.shape != shape:
            raise UserError(
                f"{name} has shape {value.shape}, but a {network.architecture} for "
                f"{len(network.mean)} channels needs {shape}."
            )
        return jax.device_put(value.transpose(np.argsort(axes)))

    return dict(traverse_util.path_aware_map(convert, shapes_of(network)))


def read_metadata(path: Path) -> dict[str, str]:
    if path.suffix != ".safetensors":
        return {}
    with path.open("rb") as file:  # The library itself reads metadata only from a local file.
        content = file.read(min(int.from_bytes(file.read(8), "little"), LONGEST_HEADER))
    try:
        header = json.loads(content)
    except ValueError as error:
        raise UserError(f"Cannot read weights from {path}: its header is damaged.") from error
    return header.get("__metadata__") or {}


def read_weights(path: Path) -> Mapping[str, Any]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.numpy.load(path.read_bytes())
        import torch

        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except ImportError as error:
        raise UserError(f"Reading {path} needs PyTorch: pip install torch.") from error
    except (
        OSError,
        EOFError,
        RuntimeError,
        pickle.PickleError,
        safetensors.SafetensorError,
    ) as error:
        raise UserError(f"Cannot read weights from {path}: {error}") from error


def _torch_name(path: tuple[str, ...]) -> str:
    _, layer, leaf = path
    return f"{layer}.{_TORCH_NAMES[leaf]}"


def _weight(weights: Mapping[str, Any], name: str) -> np.ndarray:
    if name not in weights:
        raise UserError(f"The weights lack {name!r}.")
    return np.asarray(weights[name]).astype(np.float32)
