"""The WideResNet, with or without patches, in plain PyTorch, for the benchmarks' peers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.nn.functional import relu, silu

from wscat_jax.models import Classifier, state_dict
from wscat_jax.models.architectures import PATCHES, SILU

Activation = Callable[[torch.Tensor], torch.Tensor]


class Block(nn.Module):
    """One residual block of a WideResNet."""

    def __init__(self, inputs: int, width: int, stride: int, activate: Activation) -> None:
        super().__init__()
        self.activate = activate
        self.bn1, self.bn2 = nn.BatchNorm2d(inputs), nn.BatchNorm2d(width)
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, padding=1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        widens = inputs != width
        self.convShortcut = nn.Conv2d(inputs, width, 1, stride, bias=False) if widens else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Returns the sum of the residual and the shortcut."""
        activated = self.activate(self.bn1(x))
        residual = self.conv2(self.activate(self.bn2(self.conv1(activated))))
        return residual + (x if self.convShortcut is None else self.convShortcut(activated))


class WideResNet(nn.Module):
    """A copy of `classifier`, for images [B, C, H, W] in [0, 1]."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        network = classifier.network
        depth, widen = map(int, network.architecture.split("-")[1:3])
        self.activate = silu if network.architecture.endswith(SILU) else partial(relu, inplace=True)
        for name, values in (("mean", network.mean), ("std", network.std)):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)
        self.patch = PATCHES.get(network.architecture.split("-")[0], 1)
        inputs = 16 * widen if self.patch > 1 else 16
        self.conv1 = nn.Conv2d(self.patch**2 * len(network.mean), inputs, 3, padding=1, bias=False)
        for group in range(3):
            width = 16 * widen << group
            blocks = [Block(inputs, width, 2 if group else 1, self.activate)]
            blocks += [Block(width, width, 1, self.activate) for _ in range((depth - 4) // 6 - 1)]
            self.add_module(f"block{group + 1}", nn.ModuleDict({"layer": nn.Sequential(*blocks)}))
            inputs = width
        self.bn1, self.fc = nn.BatchNorm2d(inputs), nn.Linear(inputs, network.num_classes)
        weights = state_dict.to_state_dict(classifier.variables)
        self.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})

    def features(self, images: torch.Tensor) -> torch.Tensor:
        """Returns the pooled features [B, D]."""
        x = (images - self.mean) / self.std
        if self.patch > 1:  # A patch's row, its column and the colour become the channel.
            x = x.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch))
            x = x.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)
        x = self.block3.layer(self.block2.layer(self.block1.layer(self.conv1(x))))
        return self.activate(self.bn1(x)).mean(dim=(2, 3))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Returns the logits [B, K]."""
        return self.fc(self.features(images))
