"""A network of your own, as teacher and student.

wscat train --config=digits --config.model=examples.own_network:ConvNet --workdir=runs/own
"""

import flax.linen as nn
from jax import Array


class ConvNet(nn.Module):
    """Three convolutions and a linear layer. The class itself is the `factory(num_classes)`."""

    num_classes: int

    @nn.compact
    def __call__(self, images: Array, train: bool) -> tuple[Array, Array]:
        """Returns the logits and the features of images [B, H, W, C], which come normalised."""
        x = images
        for width, stride in ((32, 1), (64, 2), (64, 2)):
            x = nn.Conv(width, (3, 3), stride, use_bias=False)(x)
            x = nn.silu(nn.BatchNorm(use_running_average=not train)(x))
        features = x.mean(axis=(1, 2))
        dropped = nn.Dropout(0.1, deterministic=not train)(features)
        logits = nn.Dense(self.num_classes)(dropped)
        return logits, features
