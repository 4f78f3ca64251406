"""The architectures, each a function from normalised images to the last feature map."""

import functools
import re
from collections.abc import Callable

import jax
from jax import Array

from wscat_jax.models.layers import Layers
from wscat_jax.utils.errors import UserError

Trunk = Callable[[Layers, Array], Array]

SILU = "-silu"  # After a model's name, it replaces ReLU.


def wide_resnet(layers: Layers, x: Array, *, depth: int, widen: int) -> Array:
    """WRN-depth-widen (Zagoruyko and Komodakis 2016), of pre-activation blocks."""
    x = layers.conv("conv1", x, 16)
    for group in range(3):
        for index in range((depth - 4) // 6):
            name, width = f"block{group + 1}.layer.{index}", 16 * widen << group
            stride = 2 if group and not index else 1
            activated = layers.activate(layers.norm(f"{name}.bn1", x))
            if x.shape[-1] != width:
                x = layers.conv(f"{name}.convShortcut", activated, width, 1, stride)
            y = layers.conv(f"{name}.conv1", activated, width, 3, stride)
            y = layers.activate(layers.norm(f"{name}.bn2", y))
            x += layers.conv(f"{name}.conv2", y, width)
    return layers.norm("bn1", x)


def resnet(layers: Layers, x: Array, *, blocks: tuple[int, ...], bottleneck: bool) -> Array:
    """ResNet (He et al. 2016) for small images: a 3×3 stem and no max-pool."""
    x = layers.norm("bn1", layers.conv("conv1", x, 64))
    for group, count in enumerate(blocks):
        for index in range(count):
            name, width = f"layer{group + 1}.{index}", 64 << group
            stride = 2 if group and not index else 1
            if bottleneck:
                shapes = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            else:
                shapes = [(width, 3, stride), (width, 3, 1)]
            y = x
            for n, shape in enumerate(shapes, 1):
                y = layers.conv(f"{name}.conv{n}", layers.activate(y), *shape)
                y = layers.norm(f"{name}.bn{n}", y)
            x = layers.activate(x)
            if x.shape != y.shape:
                x = layers.conv(f"{name}.downsample.0", x, y.shape[-1], 1, stride)
                x = layers.norm(f"{name}.downsample.1", x)
            x += y
    return x


MODELS: dict[str, Trunk] = {
    "resnet-18": functools.partial(resnet, blocks=(2, 2, 2, 2), bottleneck=False),
    "resnet-34": functools.partial(resnet, blocks=(3, 4, 6, 3), bottleneck=False),
    "resnet-50": functools.partial(resnet, blocks=(3, 4, 6, 3), bottleneck=True),
    "resnet-152": functools.partial(resnet, blocks=(3, 8, 36, 3), bottleneck=True),
}


def find_trunk(name: str) -> Trunk:
    """The architecture called `name`: a key of `MODELS`, or wrn-DEPTH-WIDTH."""
    shape = name.removesuffix(SILU)
    if shape in MODELS:
        return MODELS[shape]
    if match := re.fullmatch(r"wrn-(\d+)-([1-9]\d*)", shape):
        depth, widen = map(int, match.groups())
        if depth >= 10 and depth % 6 == 4:
            return functools.partial(wide_resnet, depth=depth, widen=widen)
    raise UserError(
        f"Unknown model {name!r}. Choose {', '.join(MODELS)}, or wrn-DEPTH-WIDTH with a depth "
        f"of 10, 16, 22, 28 and so on, such as wrn-28-10. Any of them may end in {SILU}."
    )


def find_activation(name: str) -> Callable[[Array], Array]:
    return jax.nn.silu if name.endswith(SILU) else jax.nn.relu
