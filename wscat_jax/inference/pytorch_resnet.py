"""A classifier that wscat-jax has exported. It needs only PyTorch and safetensors.

`load()` gives a module in inference mode, which maps images [B, C, H, W] in [0, 1] to logits. It
normalises them itself. Its `class_names` are in the order of the logits. Stretch the images to its
`image_shape`, which is (H, W, C).

The attributes that hold layers are named after the tensors in the file of weights.
"""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

WEIGHTS = Path(__file__).with_name("model.safetensors")
# The families of wide ResNet that first cut the image into patches, and the side of a patch.
PATCH_SIDES = {"photo": 4, "patch2": 2}
# The number of blocks in each of a ResNet's four groups, by the ResNet's depth.
RESNET_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 152: (3, 8, 36, 3)}
MIN_BOTTLENECK_DEPTH = 50
CONVNET_WIDTHS = (48, 96, 96, 192, 192)


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    """Returns a convolution with no bias, whose padding keeps the image's size at stride 1."""
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class WideBlock(nn.Module):
    """A wide ResNet's residual block, which normalises and activates before each convolution."""

    def __init__(
        self, inputs: int, width: int, stride: int, pads_after: bool, act: nn.Module
    ) -> None:
        """Builds a block from `inputs` channels to `width` channels.

        With `pads_after`, a strided convolution is padded as TensorFlow's "SAME" pads it: a side of
        even length gets a pixel only at its end.
        """
        super().__init__()
        self.act = act
        self.pads_after = pads_after and stride > 1
        self.bn1 = nn.BatchNorm2d(inputs)
        self.bn2 = nn.BatchNorm2d(width)
        padding = 0 if self.pads_after else 1
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, padding, bias=False)
        self.conv2 = conv(width, width)
        self.convShortcut = conv(inputs, width, 1, stride) if inputs != width else None

    def forward(self, x: Tensor) -> Tensor:
        """Returns the sum of the shortcut and of the two convolutions."""
        y = self.act(self.bn1(x))
        shortcut = x if self.convShortcut is None else self.convShortcut(y)
        if self.pads_after:
            height, width = y.shape[2:]
            y = functional.pad(y, (width % 2, 1, height % 2, 1))
        return shortcut + self.conv2(self.act(self.bn2(self.conv1(y))))


class WideResNet(nn.Module):
    """A wide ResNet up to its last feature map, which has `width` channels."""

    def __init__(self, family: str, depth: int, widen: int, channels: int, act: nn.Module) -> None:
        """Builds the network called FAMILY-DEPTH-WIDEN, for images of so many `channels`."""
        super().__init__()
        self.act = act
        self.patch = PATCH_SIDES.get(family, 1)
        self.width = 16 * widen if family in PATCH_SIDES else 16
        self.conv1 = conv(channels * self.patch**2, self.width)
        blocks_per_group = (depth - 4) // 6
        for group in range(3):
            group_width = 16 * widen * 2**group
            blocks = []
            for index in range(blocks_per_group):
                stride = 2 if group > 0 and index == 0 else 1
                blocks.append(WideBlock(self.width, group_width, stride, family == "dmwrn", act))
                self.width = group_width
            self.add_module(f"block{group + 1}", nn.ModuleDict({"layer": nn.Sequential(*blocks)}))
        self.bn1 = nn.BatchNorm2d(self.width)

    def forward(self, x: Tensor) -> Tensor:
        """Returns the last feature map of normalised images [B, C, H, W]."""
        # The images are padded to whole patches, and each patch's pixels become channels.
        side = self.patch
        x = functional.pad(x, (0, -x.shape[3] % side, 0, -x.shape[2] % side))
        x = x.unflatten(3, (-1, side)).unflatten(2, (-1, side))  # [B, C, rows, side, columns, side]
        x = x.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)  # [B, side * side * C, rows, columns]

        x = self.conv1(x)
        for group in (self.block1, self.block2, self.block3):
            x = group.layer(x)
        return self.act(self.bn1(x))


class Block(nn.Module):
    """A ResNet's basic block or bottleneck block. Its output has `width` channels."""

    def __init__(
        self, inputs: int, width: int, stride: int, bottleneck: bool, act: nn.Module
    ) -> None:
        """Builds a block from `inputs` channels to `width`, or to 4 * `width` in a bottleneck."""
        super().__init__()
        # The output channels, the kernel size and the stride of each convolution.
        if bottleneck:
            convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        else:
            convolutions = [(width, 3, stride), (width, 3, 1)]
        self.act = act
        self.depth = len(convolutions)
        self.width = inputs
        self.downsample = nn.Identity()
        for number, (outputs, size, conv_stride) in enumerate(convolutions, 1):
            self.add_module(f"conv{number}", conv(self.width, outputs, size, conv_stride))
            self.add_module(f"bn{number}", nn.BatchNorm2d(outputs))
            self.width = outputs
        if stride > 1 or inputs != self.width:
            shortcut = conv(inputs, self.width, 1, stride)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(self.width))

    def forward(self, x: Tensor) -> Tensor:
        """Returns the activation of the sum of the shortcut and of the convolutions."""
        y = self.bn1(self.conv1(x))
        for number in range(2, self.depth + 1):
            convolution = getattr(self, f"conv{number}")
            norm = getattr(self, f"bn{number}")
            y = norm(convolution(self.act(y)))
        return self.act(self.downsample(x) + y)


class ResNet(nn.Module):
    """A ResNet for small images, up to its last feature map, which has `width` channels."""

    def __init__(self, depth: int, channels: int, act: nn.Module) -> None:
        """Builds the ResNet of this `depth`, for images of so many `channels`."""
        super().__init__()
        self.act = act
        self.width = 64
        self.conv1 = conv(channels, self.width)
        self.bn1 = nn.BatchNorm2d(self.width)
        bottleneck = depth >= MIN_BOTTLENECK_DEPTH
        for group, num_blocks in enumerate(RESNET_BLOCKS[depth]):
            blocks = []
            for index in range(num_blocks):
                stride = 2 if group > 0 and index == 0 else 1
                block = Block(self.width, 64 * 2**group, stride, bottleneck, act)
                blocks.append(block)
                self.width = block.width
            self.add_module(f"layer{group + 1}", nn.Sequential(*blocks))

    def forward(self, x: Tensor) -> Tensor:
        """Returns the last feature map of normalised images [B, C, H, W]."""
        x = self.act(self.bn1(self.conv1(x)))
        return self.layer4(self.layer3(self.layer2(self.layer1(x))))


class ConvNet(nn.Module):
    """Five convolutions with three max-pools. The last feature map has `width` channels."""

    def __init__(self, channels: int, act: nn.Module) -> None:
        """Builds the network for images of so many `channels`."""
        super().__init__()
        self.act = act
        self.width = channels
        for number, width in enumerate(CONVNET_WIDTHS, 1):
            self.add_module(f"conv{number}", conv(self.width, width))
            self.add_module(f"bn{number}", nn.BatchNorm2d(width))
            self.width = width
        self.pool = nn.MaxPool2d(2, ceil_mode=True)

    def forward(self, x: Tensor) -> Tensor:
        """Returns the last feature map of normalised images [B, C, H, W]."""
        x = self.act(self.bn1(self.pool(self.conv1(x))))
        x = self.act(self.bn2(self.pool(self.conv2(x))))
        x = x + self.act(self.bn3(self.conv3(x)))
        x = self.act(self.bn4(self.pool(self.conv4(x))))
        return self.act(self.bn5(self.conv5(x)))


def make_trunk(architecture: str, channels: int) -> nn.Module:
    """Returns the network of a name such as "wrn-28-10-silu", without its output layer."""
    act = nn.SiLU() if architecture.endswith("-silu") else nn.ReLU()
    family, *sizes = architecture.removesuffix("-silu").split("-")
    if family == "convnet":
        return ConvNet(channels, act)
    if family == "resnet":
        (depth,) = sizes
        return ResNet(int(depth), channels, act)
    depth, widen = sizes
    return WideResNet(family, int(depth), int(widen), channels, act)


class Classifier(nn.Module):
    """The whole model: normalisation, a convolutional trunk, average pooling and a linear layer.

    Attributes:
        class_names: the name of each logit.
        image_shape: the (H, W, C) of the images that the network was trained on.
        normalises_input: always True, which tells `wscat evaluate` not to normalise the images.
    """

    def __init__(self, metadata: dict[str, str]) -> None:
        """Builds the model that the `metadata` of a file of weights describes."""
        super().__init__()
        self.class_names = json.loads(metadata["class_names"])
        self.image_shape = tuple(json.loads(metadata["image_shape"]))
        self.normalises_input = True
        for name in ("mean", "std"):
            values = torch.tensor(json.loads(metadata[name]), dtype=torch.float32)
            self.register_buffer(name, values.view(-1, 1, 1), persistent=False)
        self.trunk = make_trunk(metadata["architecture"], channels=len(self.mean))
        self.fc = nn.Linear(self.trunk.width, len(self.class_names))

    def forward(self, images: Tensor) -> Tensor:
        """Returns the logits of images [B, C, H, W] in [0, 1]."""
        feature_map = self.trunk((images - self.mean) / self.std)
        return self.fc(feature_map.mean(dim=(2, 3)))


def load(path: str | Path = WEIGHTS) -> nn.Module:
    """Returns the classifier with the weights in a safetensors file, in inference mode."""
    with safe_open(path, "pt") as file:
        model = Classifier(file.metadata())
    weights = {}
    for name, tensor in load_file(path).items():
        weights[name if name.startswith("fc.") else f"trunk.{name}"] = tensor
    model.load_state_dict(weights)
    return model.eval()
