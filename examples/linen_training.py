"""WSCAT in a Flax Linen training loop of your own, with batch norm, on all devices.

JAX_NUM_CPU_DEVICES=2 python examples/linen_training.py
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from jax import Array
from nnx_training import EPSILON, digits

from wscat_jax import objectives

WIDTH = 128
NUM_STEPS = 300
BATCH_SIZE_PER_DEVICE = 32
OPTIMIZER = optax.adam(3e-3)


class Model(nn.Module):
    """A small MLP, whose batch norm averages over the devices."""

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> tuple[Array, Array]:
        """Returns the logits and the features of the images."""
        hidden = nn.Dense(WIDTH, use_bias=False)(images.reshape(len(images), -1))
        norm = nn.BatchNorm(use_running_average=not train, momentum=0.9, axis_name="batch")
        features = nn.relu(norm(hidden))
        return nn.Dense(10)(features), features


def loss(params: Any, stats: Any, key: Array, images: Array, labels: Array) -> Any:
    """Returns the batch's WSCAT loss, and an `Aux` whose `state` is the new batch statistics."""

    def forward(images: Array, stats: Any) -> Any:
        variables = {"params": params["model"], **stats}
        return Model().apply(variables, images, train=True, mutable=["batch_stats"])

    return objectives.wscat(
        key,
        forward,
        images,
        labels,
        epsilon=EPSILON,
        num_steps=3,
        heads=objectives.linear_heads(params["heads"]),
        state=stats,
        axis_name="batch",
    )


@functools.partial(jax.pmap, axis_name="batch", in_axes=(None, None, 0, 0), out_axes=None)
def step(state: Any, key: Array, images: Array, labels: Array) -> tuple[Any, Array]:
    """Returns the state after one step, and the loss. The batch has a leading axis of devices."""
    params, stats, opt_state = state
    (value, aux), grads = jax.value_and_grad(loss, has_aux=True)(params, stats, key, images, labels)
    updates, opt_state = OPTIMIZER.update(jax.lax.pmean(grads, "batch"), opt_state)
    return (optax.apply_updates(params, updates), aux.state, opt_state), value


def train() -> Any:
    """Returns the variables of a model that is trained on the digits."""
    images, labels = jax.device_get(digits("train"))
    rng = np.random.default_rng(0)
    model_key, heads_key, *step_keys = jax.random.split(jax.random.key(0), 2 + NUM_STEPS)

    variables = Model().init(model_key, images[:1])
    params = {"model": variables["params"], "heads": objectives.init_heads(heads_key, WIDTH)}
    stats = {"batch_stats": variables["batch_stats"]}
    state = (params, stats, OPTIMIZER.init(params))
    for number, key in enumerate(step_keys, 1):
        rows = rng.choice(len(labels), (jax.local_device_count(), BATCH_SIZE_PER_DEVICE))
        state, value = jax.block_until_ready(step(state, key, images[rows], labels[rows]))
        if number % 100 == 0:
            print(f"step {number}: loss {value:.3f}")

    params, stats, _ = state
    return {"params": params["model"], **stats}


if __name__ == "__main__":
    variables = train()
    images, labels = jax.device_get(digits("test"))
    logits: Any = Model().apply(variables, images)[0]
    natural = np.mean(logits.argmax(axis=-1) == labels)
    print(f"Of {len(labels)} test images: natural {natural:.1%}")
