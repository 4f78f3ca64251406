"""Converts the weights of ResNets and ViTs between Flax's variables and PyTorch's state dicts."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from wscat_jax.models.classifier import variable_shapes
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
    """Returns Flax variables as NumPy arrays, under PyTorch's names and in its layouts."""
    return {
        _torch_name(path): np.ascontiguousarray(np.transpose(value, _TORCH_AXES[value.ndim]))
        for path, value in traverse_util.flatten_dict(jax.device_get(variables)).items()
    }


def names(network: Network | Vit) -> list[str]:
    """Returns the names of the tensors in the network's state dict."""
    return [_torch_name(path) for path in traverse_util.flatten_dict(variable_shapes(network))]


def from_state_dict(network: Network | Vit, weights: Mapping[str, Any]) -> Variables:
    """Returns a PyTorch state dict as the network's Flax variables, in float32.

    It refuses a tensor that is missing, left over, of the wrong shape or with impossible values.
    """
    _check_names(network, weights)
    check_values(weights)

    def convert(path: tuple[Any, ...], like: jax.ShapeDtypeStruct) -> jax.Array:
        name = _torch_name(path)
        axes = _TORCH_AXES[like.ndim]
        expected_shape = tuple(like.shape[axis] for axis in axes)
        tensor = weights[name]
        if tensor.shape != expected_shape:
            raise UserError(
                f"{name} has shape {tensor.shape}, but a {network.architecture} for "
                f"{len(network.mean)} channels needs {expected_shape}."
            )
        return jax.device_put(tensor.astype(np.float32).transpose(np.argsort(axes)))

    return dict(traverse_util.path_aware_map(convert, variable_shapes(network)))


def check_values(weights: Mapping[str, np.ndarray]) -> None:
    """Refuses weights that hold NaN, infinite values or a negative running variance."""
    not_finite = [name for name, tensor in weights.items() if not np.isfinite(tensor).all()]
    if not_finite:
        raise UserError(f"The weights hold NaN or infinite values, in {list_some(not_finite)}.")
    variances = [name for name in weights if name.endswith("running_var")]
    negative = [name for name in variances if (weights[name] < 0).any()]
    if negative:
        raise UserError(f"The weights hold negative variances, in {list_some(negative)}.")


def _check_names(network: Network | Vit, weights: Mapping[str, Any]) -> None:
    """Refuses a state dict that lacks one of the network's tensors, or that has any other."""
    needed = names(network)
    missing = [repr(name) for name in needed if name not in weights]
    if missing:
        raise UserError(
            f"The weights lack {list_some(missing)}, which a {network.architecture} has."
        )
    unused = [name for name in weights if name not in needed]
    if unused:
        raise UserError(
            f"A {network.architecture} has no place for {list_some(unused)}, so its logits would "
            "be another model's. If the model does not use them, save its weights without them."
        )


def _torch_name(path: tuple[str, ...]) -> str:
    """Returns PyTorch's name for a variable, such as "fc.weight" for ("params", "fc", "kernel")."""
    _collection, *layer, leaf = path
    return ".".join([*layer, _TORCH_NAMES.get(leaf, leaf)])
