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
OPTIMIZER = optax.adam(3e-3)


class Model(nn.Module):
    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> tuple[Array, Array]:
        hidden = nn.Dense(WIDTH, use_bias=False)(images.reshape(len(images), -1))
        features = nn.relu(nn.BatchNorm(not train, momentum=0.9, axis_name="batch")(hidden))
        return nn.Dense(10)(features), features


def loss(params: Any, stats: Any, key: Array, images: Array, labels: Array) -> Any:
    def forward(images: Array, stats: Any) -> Any:
        variables = {"params": params["model"], **stats}
        return Model().apply(variables, images, train=True, mutable=["batch_stats"])

    options: Any = {"heads": objectives.linear_heads(params["heads"]), "num_steps": 3}
    return objectives.wscat(
        key, forward, images, labels, epsilon=EPSILON, state=stats, axis_name="batch", **options
    )


@functools.partial(jax.pmap, axis_name="batch", in_axes=(None, None, 0, 0), out_axes=None)
def step(state: Any, key: Array, images: Array, labels: Array) -> tuple[Any, Array]:
    params, stats, opt_state = state
    (value, aux), grads = jax.value_and_grad(loss, has_aux=True)(params, stats, key, images, labels)
    updates, opt_state = OPTIMIZER.update(jax.lax.pmean(grads, "batch"), opt_state)
    return (optax.apply_updates(params, updates), aux.state, opt_state), value


def train() -> Any:
    (images, labels), rng = jax.device_get(digits("train")), np.random.default_rng(0)
    model_key, heads_key, *keys = jax.random.split(jax.random.key(0), 302)
    stats = dict(Model().init(model_key, images[:1]))
    params = {"model": stats.pop("params"), "heads": objectives.init_heads(heads_key, WIDTH)}
    state = params, stats, OPTIMIZER.init(params)
    for number, key in enumerate(keys, 1):
        rows = rng.choice(len(labels), (jax.local_device_count(), 32))
        state, value = jax.block_until_ready(step(state, key, images[rows], labels[rows]))
        if number % 100 == 0:
            print(f"step {number}: loss {value:.3f}")
    return {"params": state[0]["model"], **state[1]}


if __name__ == "__main__":
    variables, (images, labels) = train(), jax.device_get(digits("test"))
    logits: Any = Model().apply(variables, images)[0]
    natural = np.mean(logits.argmax(axis=-1) == labels)
    print(f"Of {len(labels)} test images: natural {natural:.1%}")
