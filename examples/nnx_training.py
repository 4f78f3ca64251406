"""WSCAT in a Flax NNX training loop of your own."""

from importlib import resources

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

from wscat_jax import objectives

EPSILON = 0.1
NUM_STEPS = 400
BATCH_SIZE = 64


class Model(nnx.Module):
    """A small MLP with WSCAT's two heads. Any model will do that gives logits and features."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(64, 128, rngs=rngs)
        self.output = nnx.Linear(128, 10, rngs=rngs)
        self.clean_head = nnx.Linear(128, 32, rngs=rngs)
        self.adv_head = nnx.Linear(128, 32, rngs=rngs)
        self.norm = nnx.BatchNorm(128, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, images: Array) -> tuple[Array, Array]:
        """Returns the logits and the features of images [B, 8, 8, 1]."""
        features = nnx.relu(self.norm(self.hidden(images.reshape(len(images), -1))))
        return self.output(self.dropout(features)), features


def loss(model: Model, key: Array, images: Array, labels: Array) -> Array:
    """Attacks the batch, and returns its WSCAT loss."""
    heads = (model.clean_head, model.adv_head)
    value, _ = objectives.wscat(
        key, model, images, labels, epsilon=EPSILON, heads=heads, num_steps=3
    )
    return value


@nnx.jit
def step(model: Model, optimizer: nnx.Optimizer, key: Array, images: Array, labels: Array) -> Array:
    """Updates the model and the optimiser in place on one batch, and returns the loss."""
    value, grads = nnx.value_and_grad(loss)(model, key, images, labels)
    optimizer.update(model, grads)
    return value


def digits(part: str) -> tuple[Array, Array]:
    """Returns the images in [0, 1] and the labels of the digits' "train" or "test" part."""
    with (resources.files("wscat_jax.data") / "digits.npz").open("rb") as file:
        arrays = np.load(file)
        images = arrays[f"x_{part}"]
        labels = arrays[f"y_{part}"]
    return jax.device_put((images.reshape(-1, 8, 8, 1) / np.float32(255), labels))


def train() -> Model:
    """Returns a model that is trained on the digits."""
    images, labels = digits("train")
    rng = np.random.default_rng(0)
    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    for number, key in enumerate(jax.random.split(jax.random.key(0), NUM_STEPS), 1):
        rows = rng.choice(len(labels), BATCH_SIZE)
        value = step(model, optimizer, key, images[rows], labels[rows])
        if number % 100 == 0:
            print(f"step {number}: loss {value:.3f}")
    return model


if __name__ == "__main__":
    train()
