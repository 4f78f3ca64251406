"""The architectures, each a function from normalised images to the last feature map."""

import functools
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from wscat_jax.models.conv import conv_padded_after
from wscat_jax.models.layers import Layers, max_pool
from wscat_jax.utils.errors import UserError

Trunk = Callable[[Layers, Array], Array]

SILU = "-silu"  # After a model's name, it replaces ReLU.
PATCHES = {"photo": 4, "patch2": 2}  # The families that start from patches, and a patch's side.
MAX_DEPTH, MAX_WIDTH = 400, 128


def wide_resnet(
    layers: Layers, x: Array, *, depth: int, widen: int, stem: int = 16, pads_after: bool = False
) -> Array:
    """WRN-depth-widen (Zagoruyko and Komodakis 2016), of pre-activation blocks.

    DeepMind's (Gowal et al. 2020) `pads_after` the last pixel only, where it halves the image.
    """
    halving = layers._replace(convolve=conv_padded_after) if pads_after else layers
    x = layers.conv("conv1", x, stem)
    for group in range(3):
        for index in range((depth - 4) // 6):
            name, width = f"block{group + 1}.layer.{index}", 16 * widen << group
            stride = 2 if group and not index else 1
            activated = layers.activate(layers.norm(f"{name}.bn1", x))
            if x.shape[-1] != width:
                x = layers.conv(f"{name}.convShortcut", activated, width, 1, stride)
            y = (halving if stride > 1 else layers).conv(
                f"{name}.conv1", activated, width, 3, stride
            )
            y = layers.activate(layers.norm(f"{name}.bn2", y))
            x += layers.conv(f"{name}.conv2", y, width)
    return layers.norm("bn1", x)


def patch_resnet(layers: Layers, x: Array, *, depth: int, widen: int, patch: int) -> Array:
    """A WideResNet in which each square of `patch` × `patch` pixels becomes one pixel's channels.

    With patches of 4, the stem sees 12×12 pixels at a stride of 4, and all that follows costs a
    sixteenth. With patches of 2, it costs a quarter.
    """
    _, height, width, channels = x.shape
    if height % patch or width % patch:
        x = jnp.pad(x, ((0, 0), (0, -height % patch), (0, -width % patch), (0, 0)))
    rows, columns = x.shape[1] // patch, x.shape[2] // patch
    x = x.reshape(-1, rows, patch, columns, patch * channels).transpose(0, 1, 3, 2, 4)
    x = x.reshape(-1, rows, columns, patch**2 * channels)
    return wide_resnet(layers, x, depth=depth, widen=widen, stem=16 * widen)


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


def convnet(layers: Layers, x: Array) -> Array:
    """Five convolutions and three max-pools, which learn much from few labels in a short run."""

    def layer(n: int, x: Array, width: int, *, pools: bool = False) -> Array:
        x = layers.conv(f"conv{n}", x, width)
        return layers.norm(f"bn{n}", max_pool(x) if pools else x)

    x = layers.activate(layer(1, x, 48, pools=True))
    x = layers.activate(layer(2, x, 96, pools=True))
    x += layers.activate(layer(3, x, 96))
    x = layers.activate(layer(4, x, 192, pools=True))
    return layer(5, x, 192)


RESNETS: dict[str, Trunk] = {
    "resnet-18": functools.partial(resnet, blocks=(2, 2, 2, 2), bottleneck=False),
    "resnet-34": functools.partial(resnet, blocks=(3, 4, 6, 3), bottleneck=False),
    "resnet-50": functools.partial(resnet, blocks=(3, 4, 6, 3), bottleneck=True),
    "resnet-152": functools.partial(resnet, blocks=(3, 8, 36, 3), bottleneck=True),
}
MODELS: dict[str, Trunk] = {**RESNETS, "convnet": convnet}
FAMILIES: dict[str, Callable[..., Array]] = {  # Named FAMILY-DEPTH-WIDTH.
    "wrn": wide_resnet,
    "dmwrn": functools.partial(wide_resnet, pads_after=True),
    **{name: functools.partial(patch_resnet, patch=side) for name, side in PATCHES.items()},
}


def is_built_in(name: str) -> bool:
    """Whether the name has the form of a built-in network's, whatever its sizes."""
    shape = name.removesuffix(SILU)
    return shape in MODELS or bool(re.fullmatch(rf"({'|'.join(FAMILIES)})-\d+-\d+", shape))


def find_trunk(name: str) -> Trunk:
    """The architecture called `name`: a key of `MODELS`, or one of `FAMILIES`."""
    shape = name.removesuffix(SILU)
    if shape in MODELS:
        return MODELS[shape]
    if match := re.fullmatch(r"(\w+)-(\d{1,99})-([1-9]\d{0,99})", shape):
        family, depth, widen = match[1], int(match[2]), int(match[3])
        if depth > MAX_DEPTH or widen > MAX_WIDTH:
            raise UserError(
                f"The model {name} is too large: the limits are a depth of {MAX_DEPTH} and a "
                f"width of {MAX_WIDTH}."
            )
        if family in FAMILIES and depth >= 10 and depth % 6 == 4:
            return functools.partial(FAMILIES[family], depth=depth, widen=widen)
    raise UserError(
        f"Unknown model {name!r}. Choose {', '.join(MODELS)}, or wrn-DEPTH-WIDTH with a depth of "
        "10, 16, 22, 28 and so on, such as wrn-28-10. In place of wrn you may write dmwrn, patch2 "
        f"or photo, and any name may end in {SILU}. A pretrained model goes by its folder, or "
        "by its name on the Hugging Face hub, such as facebook/dinov2-small."
    )


def find_activation(name: str) -> Callable[[Array], Array]:
    return jax.nn.silu if name.endswith(SILU) else jax.nn.relu
