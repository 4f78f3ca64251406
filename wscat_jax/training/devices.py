"""Moves arrays between the host and the devices, placed as the pmapped steps want them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from wscat_jax.models import cpu_matmul

AXIS = "batch"  # The name of the device axis in the pmapped step.


def replicate(tree: Any) -> Any:
    """Returns the pytree with a copy on each of this host's devices, as the step returns arrays."""
    mesh = Mesh(jax.local_devices(), (AXIS,))
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))


def shard(rows: np.ndarray) -> np.ndarray:
    """Returns this host's share of a global batch's `rows`, as [local devices, rows per device]."""
    return rows.reshape(jax.process_count(), jax.local_device_count(), -1)[jax.process_index()]


def to_host(tree: Any) -> Any:
    """Returns a copy of the pytree on the host, which is safe from the next step's donation.

    The arrays become NumPy arrays, except for PRNG keys, for which NumPy has no type.
    """

    def copy(array: Any) -> Any:
        if not is_key(array):
            return np.array(array)
        return key_from_bits(np.array(jax.random.key_data(array)), like=array)

    return jax.tree.map(copy, jax.device_get(tree))


def key_from_bits(bits: jax.typing.ArrayLike, like: jax.Array) -> jax.Array:
    """Returns the PRNG keys that have these `bits`, of the same kind as the keys `like`."""
    return jax.random.wrap_key_data(jnp.asarray(bits), impl=jax.random.key_impl(like))


def is_key(array: Any) -> bool:
    """Returns whether the array holds typed PRNG keys, as `jax.random.key` makes them."""
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def describe() -> str:
    """Returns the number and the kind of the devices of all hosts, such as "4 x cpu"."""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def compute_dtype(precision: str, is_vit: bool) -> np.dtype:
    """Returns the type in which a network computes its products, for the config's `precision`.

    "auto" gives bfloat16 where that is faster: on an accelerator, and for a ViT on a CPU that has
    bfloat16 instructions. Other networks gain nothing on a CPU, where XLA has no bfloat16
    convolutions.
    """
    if precision != "auto":
        return jnp.dtype(precision)
    is_faster = jax.default_backend() != "cpu" or (is_vit and cpu_matmul.has_bfloat16())
    return jnp.dtype(jnp.bfloat16 if is_faster else jnp.float32)
