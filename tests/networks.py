"""Networks as users write them, rightly and wrongly. `examples/own_network.py` has one more."""

import flax.linen as nn
import jax.numpy as jnp


class Plain(nn.Module):
    """No batch norm, no dropout and no convolution, and its weights fit one size of image."""

    num_classes: int
    width: int = 32

    def setup(self):
        self.hidden, self.output = nn.Dense(self.width), nn.Dense(self.num_classes)

    def __call__(self, images, *, train):
        features = nn.tanh(self.hidden(images.reshape(len(images), -1)))
        return self.output(features), features


class Convolutional(nn.Module):
    """With batch norm and dropout."""

    num_classes: int

    @nn.compact
    def __call__(self, images, train):
        x = nn.relu(nn.BatchNorm(not train)(nn.Conv(16, (2, 2), strides=2)(images)))
        features = x.reshape(len(x), -1)
        return nn.Dense(self.num_classes)(nn.Dropout(0.1)(features, not train)), features


class Varied(nn.Module):
    """Layers that a converter may stumble over."""

    num_classes: int

    @nn.compact
    def __call__(self, images, train):
        x = nn.gelu(nn.GroupNorm(2)(nn.Conv(4, (3, 3))(images)))
        x = nn.avg_pool(nn.max_pool(x - 1, (3, 3), (2, 2), "SAME"), (2, 2), strides=(2, 2))
        tokens = nn.LayerNorm()(x.reshape(len(x), -1, 4))
        features = (tokens + nn.MultiHeadDotProductAttention(2)(tokens)).mean(axis=1)
        return nn.Dense(self.num_classes)(features), features


class Normed(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, train):
        features = nn.BatchNorm(not train, momentum=0.9)(images).reshape(len(images), -1)
        return nn.Dense(self.num_classes)(features), features


class Faulty(nn.Module):
    num_classes: int
    fault: str

    @nn.compact
    def __call__(self, images, train):
        features = images.mean(axis=(1, 2))
        logits = nn.Dense(self.num_classes + (self.fault == "classes"))(features)
        if self.fault == "state":
            self.variable("counts", "calls", jnp.zeros, ())
        if self.fault == "dropout":
            logits = nn.Dropout(0.5, deterministic=False)(logits)
        return {"logits": logits, "map": (logits, images)}.get(self.fault, (logits, features))


class Modeless(nn.Module):
    num_classes: int

    def __call__(self, images):
        return images, images


def plain(num_classes):
    return Plain(num_classes)
