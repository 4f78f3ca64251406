"""Moves arrays between the host and the devices, placed as the pmapped steps want them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from wscat_jax.models import cpu_matmul

AXIS = "batch"


def replicate(tree: Any) -> Any:
    """Puts a copy on each of this host's devices, placed as the compiled steps return it."""
    return jax.device_put(tree, NamedSharding(Mesh(jax.local_devices(), (AXIS,)), PartitionSpec()))


def shard(rows: np.ndarray) -> np.ndarray:
    """[local devices, b]: this host's share of the global batch."""
    return rows.reshape(jax.process_count(), jax.local_device_count(), -1)[jax.process_index()]


def to_host(tree: Any) -> Any:
    """Returns a copy of the arrays that shares no memory with those that the next step reuses.

    They become NumPy arrays, except for PRNG keys, for which NumPy has no type.
    """

    def copy(array: Any) -> Any:
        if not is_key(array):
            return np.array(array)
        bits = np.array(jax.random.key_data(array))
        return jax.random.wrap_key_data(jnp.asarray(bits), impl=jax.random.key_impl(array))

    return jax.tree.map(copy, jax.device_get(tree))


def is_key(array: Any) -> bool:
    """Returns whether the array holds typed PRNG keys, as `jax.random.key` makes them."""
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def describe() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def compute_dtype(precision: str, is_vit: bool) -> np.dtype:
    """On a CPU only a ViT gains from bfloat16, since XLA has no such convolutions there."""
    if precision != "auto":
        return jnp.dtype(precision)
    is_faster = jax.default_backend() != "cpu" or (is_vit and cpu_matmul.has_bfloat16())
    return jnp.dtype(jnp.bfloat16 if is_faster else jnp.float32)
