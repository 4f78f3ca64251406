"""A classifier that wscat-jax has exported. It needs only PyTorch and safetensors.

`load()` gives a module in inference mode, which maps images [B, C, H, W] in [0, 1] to logits. It
normalises them itself. Its `class_names` are in the order of the logits. Stretch the images to its
`image_shape`, which is (H, W, C).
"""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

WEIGHTS = Path(__file__).with_name("model.safetensors")
PATCHES = {"photo": 4, "patch2": 2}  # The families that start from patches, and a patch's side.
RESNET_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 152: (3, 8, 36, 3)}


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class WideBlock(nn.Module):
    def __init__(
        self, inputs: int, width: int, stride: int, pads_after: bool, act: nn.Module
    ) -> None:
        super().__init__()
        self.act, self.pads_after = act, pads_after and stride > 1
        self.bn1, self.bn2 = nn.BatchNorm2d(inputs), nn.BatchNorm2d(width)
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, int(not self.pads_after), bias=False)
        self.conv2 = conv(width, width)
        self.convShortcut = conv(inputs, width, 1, stride) if inputs != width else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.act(self.bn1(x))
        shortcut = x if self.convShortcut is None else self.convShortcut(y)
        if self.pads_after:
            y = functional.pad(y, (y.shape[3] % 2, 1, y.shape[2] % 2, 1))
        return shortcut + self.conv2(self.act(self.bn2(self.conv1(y))))


class WideResNet(nn.Module):
    def __init__(self, family: str, depth: int, widen: int, channels: int, act: nn.Module) -> None:
        super().__init__()
        self.act, self.patch = act, PATCHES.get(family, 1)
        self.width = 16 * widen if family in PATCHES else 16
        self.conv1 = conv(channels * self.patch**2, self.width)
        for group in range(3):
            blocks = []
            for index in range((depth - 4) // 6):
                width, stride = 16 * widen << group, 2 if group and not index else 1
                blocks.append(WideBlock(self.width, width, stride, family == "dmwrn", act))
                self.width = width
            self.add_module(f"block{group + 1}", nn.ModuleDict({"layer": nn.Sequential(*blocks)}))
        self.bn1 = nn.BatchNorm2d(self.width)

    def forward(self, x: Tensor) -> Tensor:
        side = self.patch
        x = functional.pad(x, (0, -x.shape[3] % side, 0, -x.shape[2] % side))
        x = x.unflatten(3, (-1, side)).unflatten(2, (-1, side)).permute(0, 3, 5, 1, 2, 4)
        x = self.conv1(x.flatten(1, 3))
        for block in (self.block1, self.block2, self.block3):
            x = block.layer(x)
        return self.act(self.bn1(x))


class Block(nn.Module):
    def __init__(
        self, inputs: int, width: int, stride: int, bottleneck: bool, act: nn.Module
    ) -> None:
        super().__init__()
        shapes = [(width, 3, stride), (width, 3, 1)]
        if bottleneck:
            shapes = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        self.act, self.depth, self.width, self.downsample = act, len(shapes), inputs, nn.Identity()
        for n, shape in enumerate(shapes, 1):
            self.add_module(f"conv{n}", conv(self.width, *shape))
            self.add_module(f"bn{n}", nn.BatchNorm2d(shape[0]))
            self.width = shape[0]
        if stride > 1 or inputs != self.width:
            shortcut = conv(inputs, self.width, 1, stride)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(self.width))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for n in range(1, self.depth + 1):
            y = getattr(self, f"bn{n}")(getattr(self, f"conv{n}")(self.act(y) if n > 1 else y))
        return self.act(self.downsample(x) + y)


class ResNet(nn.Module):
    def __init__(self, depth: int, channels: int, act: nn.Module) -> None:
        super().__init__()
        self.act, self.width = act, 64
        self.conv1, self.bn1 = conv(channels, 64), nn.BatchNorm2d(64)
        for group, count in enumerate(RESNET_BLOCKS[depth]):
            blocks = []
            for index in range(count):
                stride = 2 if group and not index else 1
                blocks.append(Block(self.width, 64 << group, stride, depth >= 50, act))
                self.width = blocks[-1].width
            self.add_module(f"layer{group + 1}", nn.Sequential(*blocks))

    def forward(self, x: Tensor) -> Tensor:
        x = self.act(self.bn1(self.conv1(x)))
        return self.layer4(self.layer3(self.layer2(self.layer1(x))))


class ConvNet(nn.Module):
    def __init__(self, channels: int, act: nn.Module) -> None:
        super().__init__()
        self.act, self.width = act, channels
        for n, width in enumerate((48, 96, 96, 192, 192), 1):
            self.add_module(f"conv{n}", conv(self.width, width))
            self.add_module(f"bn{n}", nn.BatchNorm2d(width))
            self.width = width
        self.pool = nn.MaxPool2d(2, ceil_mode=True)

    def forward(self, x: Tensor) -> Tensor:
        x = self.act(self.bn1(self.pool(self.conv1(x))))
        x = self.act(self.bn2(self.pool(self.conv2(x))))
        x = x + self.act(self.bn3(self.conv3(x)))
        x = self.act(self.bn4(self.pool(self.conv4(x))))
        return self.act(self.bn5(self.conv5(x)))


class Classifier(nn.Module):
    def __init__(self, metadata: dict[str, str]) -> None:
        super().__init__()
        self.class_names = json.loads(metadata["class_names"])
        self.image_shape = tuple(json.loads(metadata["image_shape"]))
        self.normalises_input = True
        for name in ("mean", "std"):
            values = torch.tensor(json.loads(metadata[name]), dtype=torch.float32)
            self.register_buffer(name, values.view(-1, 1, 1), persistent=False)
        name, channels = metadata["architecture"], len(self.mean)
        act = nn.SiLU() if name.endswith("-silu") else nn.ReLU()
        family, *sizes = name.removesuffix("-silu").split("-")
        if family == "convnet":
            self.trunk = ConvNet(channels, act)
        elif family == "resnet":
            self.trunk = ResNet(int(sizes[0]), channels, act)
        else:
            self.trunk = WideResNet(family, int(sizes[0]), int(sizes[1]), channels, act)
        self.fc = nn.Linear(self.trunk.width, len(self.class_names))

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.trunk((images - self.mean) / self.std).mean(dim=(2, 3)))


def load(path: str | Path = WEIGHTS) -> nn.Module:
    with safe_open(path, "pt") as file:
        model = Classifier(file.metadata())
    weights = load_file(path)
    model.load_state_dict({"trunk." * (k[:3] != "fc.") + k: v for k, v in weights.items()})
    return model.eval()
