"""The built-in architectures, each a function from normalised images to the last feature map.

Each function takes `Layers`, which makes the weights under their PyTorch names, and images
[B, H, W, C]. Its result has not been activated yet: `Network.head` does that, and then pools.
"""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from wscat_jax.models.conv import conv_padded_after
from wscat_jax.models.layers import Layers, max_pool
from wscat_jax.utils.errors import UserError

Trunk = Callable[[Layers, Array], Array]  # All of a network but its head.

SILU = "-silu"  # At the end of a model's name, this replaces ReLU by SiLU.
PATCHES = {"photo": 4, "patch2": 2}  # The families that start from patches, and a patch's side.
MAX_DEPTH = 400
MAX_WIDTH = 128


def wide_resnet(
    layers: Layers, x: Array, *, depth: int, widen: int, stem: int = 16, pads_after: bool = False
) -> Array:
    """Returns the last feature map of WRN-depth-widen (Zagoruyko and Komodakis 2016).

    Args:
        layers: makes the layers.
        x: the normalised images.
        depth: 6n + 4, for n pre-activation blocks in each of the three groups.
        widen: the factor on the groups' widths of 16, 32 and 64 channels.
        stem: the channels of the first convolution.
        pads_after: whether a convolution that halves the image pads only after the last pixel, as
            in DeepMind's WideResNet (Gowal et al. 2020).
    """
    halving_layers = layers._replace(convolve=conv_padded_after) if pads_after else layers
    blocks_per_group = (depth - 4) // 6
    x = layers.conv("conv1", x, stem)
    for group in range(3):
        width = 16 * widen * 2**group
        for index in range(blocks_per_group):
            name = f"block{group + 1}.layer.{index}"
            stride = _block_stride(group, index)
            activated = layers.activate(layers.norm(f"{name}.bn1", x))
            if x.shape[-1] != width:
                x = layers.conv(f"{name}.convShortcut", activated, width, size=1, stride=stride)
            first_conv = halving_layers.conv if stride > 1 else layers.conv
            residual = first_conv(f"{name}.conv1", activated, width, size=3, stride=stride)
            residual = layers.activate(layers.norm(f"{name}.bn2", residual))
            x += layers.conv(f"{name}.conv2", residual, width)
    return layers.norm("bn1", x)


def patch_resnet(layers: Layers, x: Array, *, depth: int, widen: int, patch: int) -> Array:
    """Returns the last feature map of a WideResNet that starts from patches of the images.

    Each square of `patch` × `patch` pixels becomes one pixel's channels. With patches of 4, the
    stem sees 12×12 pixels at a stride of 4, and all that follows costs a sixteenth. With patches of
    2, it costs a quarter. A side that is no multiple of `patch` is padded with zeros.
    """
    _, height, width, channels = x.shape
    if height % patch or width % patch:
        x = jnp.pad(x, ((0, 0), (0, -height % patch), (0, -width % patch), (0, 0)))
    rows, columns = x.shape[1] // patch, x.shape[2] // patch
    x = x.reshape(-1, rows, patch, columns, patch * channels).transpose(0, 1, 3, 2, 4)
    x = x.reshape(-1, rows, columns, patch**2 * channels)
    return wide_resnet(layers, x, depth=depth, widen=widen, stem=16 * widen)


class _ConvShape(NamedTuple):
    """The output channels, kernel size and stride of one convolution in a ResNet's block."""

    width: int
    size: int
    stride: int = 1


def resnet(layers: Layers, x: Array, *, blocks: tuple[int, ...], bottleneck: bool) -> Array:
    """Returns the last feature map of a ResNet (He et al. 2016) for small images.

    It has a 3×3 stem and no max-pool.

    Args:
        layers: makes the layers.
        x: the normalised images.
        blocks: the number of blocks in each group.
        bottleneck: whether a block has three convolutions, of 1×1, 3×3 and 1×1, or two of 3×3.
    """
    x = layers.norm("bn1", layers.conv("conv1", x, 64))
    for group, num_blocks in enumerate(blocks):
        width = 64 * 2**group
        for index in range(num_blocks):
            name = f"layer{group + 1}.{index}"
            stride = _block_stride(group, index)
            if bottleneck:
                convs = [
                    _ConvShape(width, size=1),
                    _ConvShape(width, size=3, stride=stride),
                    _ConvShape(4 * width, size=1),
                ]
            else:
                convs = [_ConvShape(width, size=3, stride=stride), _ConvShape(width, size=3)]
            # A block's output is activated by the next block, or at last by the head.
            residual = x
            for number, conv in enumerate(convs, 1):
                residual = layers.activate(residual)
                residual = layers.conv(
                    f"{name}.conv{number}", residual, conv.width, conv.size, conv.stride
                )
                residual = layers.norm(f"{name}.bn{number}", residual)
            x = layers.activate(x)
            if x.shape != residual.shape:
                channels = residual.shape[-1]
                x = layers.conv(f"{name}.downsample.0", x, channels, size=1, stride=stride)
                x = layers.norm(f"{name}.downsample.1", x)
            x += residual
    return x


def _block_stride(group: int, index: int) -> int:
    """Returns 2 for the first block of each group but the first, which halves the image, else 1."""
    return 2 if group > 0 and index == 0 else 1


def convnet(layers: Layers, x: Array) -> Array:
    """Returns the last feature map of a network of five convolutions and three max-pools.

    It learns much from few labels in a short run.
    """

    def conv_and_norm(number: int, x: Array, width: int, *, pools: bool = False) -> Array:
        x = layers.conv(f"conv{number}", x, width)
        return layers.norm(f"bn{number}", max_pool(x) if pools else x)

    x = layers.activate(conv_and_norm(1, x, 48, pools=True))
    x = layers.activate(conv_and_norm(2, x, 96, pools=True))
    x += layers.activate(conv_and_norm(3, x, 96))
    x = layers.activate(conv_and_norm(4, x, 192, pools=True))
    return conv_and_norm(5, x, 192)


RESNETS: dict[str, Trunk] = {
    "resnet-18": functools.partial(resnet, blocks=(2, 2, 2, 2), bottleneck=False),
    "resnet-34": functools.partial(resnet, blocks=(3, 4, 6, 3), bottleneck=False),
    "resnet-50": functools.partial(resnet, blocks=(3, 4, 6, 3), bottleneck=True),
    "resnet-152": functools.partial(resnet, blocks=(3, 8, 36, 3), bottleneck=True),
}
MODELS: dict[str, Trunk] = {**RESNETS, "convnet": convnet}
# A model of one of these families has the name FAMILY-DEPTH-WIDTH.
FAMILIES: dict[str, Callable[..., Array]] = {
    "wrn": wide_resnet,
    "dmwrn": functools.partial(wide_resnet, pads_after=True),
    **{name: functools.partial(patch_resnet, patch=side) for name, side in PATCHES.items()},
}
# The digits are limited, since Python refuses to convert a very long number.
_FAMILY_NAME = re.compile(r"(?P<family>\w+)-(?P<depth>\d{1,99})-(?P<widen>[1-9]\d{0,99})")


def is_built_in(name: str) -> bool:
    """Returns whether the name has the form of a built-in network's, even with impossible sizes."""
    base_name = name.removesuffix(SILU)
    if base_name in MODELS:
        return True
    return bool(re.fullmatch(rf"({'|'.join(FAMILIES)})-\d+-\d+", base_name))


def find_trunk(name: str) -> Trunk:
    """Returns the architecture of this name, from `MODELS` or `FAMILIES`, or refuses the name."""
    base_name = name.removesuffix(SILU)
    if base_name in MODELS:
        return MODELS[base_name]
    match = _FAMILY_NAME.fullmatch(base_name)
    if match:
        depth = int(match["depth"])
        widen = int(match["widen"])
        if depth > MAX_DEPTH or widen > MAX_WIDTH:
            raise UserError(
                f"The model {name} is too large: the limits are a depth of {MAX_DEPTH} and a "
                f"width of {MAX_WIDTH}."
            )
        if match["family"] in FAMILIES and depth >= 10 and depth % 6 == 4:
            return functools.partial(FAMILIES[match["family"]], depth=depth, widen=widen)
    raise UserError(
        f"Unknown model {name!r}. Choose {', '.join(MODELS)}, or wrn-DEPTH-WIDTH with a depth of "
        "10, 16, 22, 28 and so on, such as wrn-28-10. In place of wrn you may write dmwrn, patch2 "
        f"or photo, and any name may end in {SILU}. A pretrained model goes by its folder, or "
        "by its name on the Hugging Face hub, such as facebook/dinov2-small."
    )


def find_activation(name: str) -> Callable[[Array], Array]:
    """Returns SiLU for a model whose name ends in -silu, and ReLU for any other."""
    return jax.nn.silu if name.endswith(SILU) else jax.nn.relu
