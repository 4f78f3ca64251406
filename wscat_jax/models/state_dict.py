"""The weights of the ResNets and ViTs, under PyTorch's names and in its layouts."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from wscat_jax.models.classifier import shapes_of
from wscat_jax.models.network import Network, Variables
from wscat_jax.models.vit import Vit
from wscat_jax.utils.errors import UserError, list_some

_TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}
# By rank, the Flax axis that each PyTorch axis holds: HWIO becomes OIHW, [in, out] is transposed.
_TORCH_AXES = {1: (0,), 2: (1, 0), 3: (0, 1, 2), 4: (3, 2, 0, 1)}


def to_state_dict(variables: Variables) -> dict[str, np.ndarray]:
    return {
        _torch_name(path): np.ascontiguousarray(np.transpose(value, _TORCH_AXES[value.ndim]))
        for path, value in traverse_util.flatten_dict(jax.device_get(variables)).items()
    }


def names(network: Network | Vit) -> list[str]:
    return list(map(_torch_name, traverse_util.flatten_dict(shapes_of(network))))


def from_state_dict(network: Network | Vit, weights: Mapping[str, Any]) -> Variables:
    """Every tensor must have its place in the network, and every place its tensor."""
    template, needed = shapes_of(network), names(network)
    if missing := [name for name in needed if name not in weights]:
        raise UserError(
            f"The weights lack {list_some(list(map(repr, missing)))}, which a "
            f"{network.architecture} has."
        )
    if unused := [name for name in weights if name not in needed]:
        raise UserError(
            f"A {network.architecture} has no place for {list_some(unused)}, so its logits would "
            "be another model's. If the model does not use them, save its weights without them."
        )
    check_values(weights)

    def convert(path: tuple[Any, ...], wanted: jax.ShapeDtypeStruct) -> jax.Array:
        name, axes = _torch_name(path), _TORCH_AXES[wanted.ndim]
        value, shape = weights[name], tuple(wanted.shape[axis] for axis in axes)
        if value.shape != shape:
            raise UserError(
                f"{name} has shape {value.shape}, but a {network.architecture} for "
                f"{len(network.mean)} channels needs {shape}."
            )
        return jax.device_put(value.astype(np.float32).transpose(np.argsort(axes)))

    return dict(traverse_util.path_aware_map(convert, template))


def check_values(weights: Mapping[str, np.ndarray]) -> None:
    if broken := [name for name, value in weights.items() if not np.isfinite(value).all()]:
        raise UserError(f"The weights hold NaN or infinite values, in {list_some(broken)}.")
    variances = (name for name in weights if name.endswith("running_var"))
    if broken := [name for name in variances if (weights[name] < 0).any()]:
        raise UserError(f"The weights hold negative variances, in {list_some(broken)}.")


def _torch_name(path: tuple[str, ...]) -> str:
    _, *layer, leaf = path
    return ".".join([*layer, _TORCH_NAMES.get(leaf, leaf)])
