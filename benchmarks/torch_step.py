"""WSCAT's training step in plain PyTorch: the peer of `train_step.py`."""

import copy
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_model import WideResNet
from torch_vit import VisionTransformer

from wscat_jax.methods import Settings
from wscat_jax.models import Classifier
from wscat_jax.models.cpu_matmul import has_bfloat16
from wscat_jax.models.vit import Vit
from wscat_jax.objectives import HEAD_WIDTH
from wscat_jax.training.optimizers import MAX_GRAD_NORM

Model = WideResNet | VisionTransformer


def regularizer(
    settings: Settings, logits: Tensor, z: Tensor, adv_logits: Tensor, z_adv: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the KL term and the contrastive term of WSCAT."""
    log_shares = adv_logits.log_softmax(1), logits.log_softmax(1)
    kl = functional.kl_div(*log_shares, reduction="batchmean", log_target=True)
    vectors, classes = functional.normalize(torch.cat([z, z_adv])), logits.argmax(1).repeat(2)
    similarity = vectors @ vectors.T / settings.temperature
    itself = torch.eye(len(vectors), dtype=torch.bool, device=z.device)
    positives = (classes[:, None] == classes) & ~itself
    normaliser = similarity.masked_fill(itself, -torch.inf).logsumexp(1)
    return kl, (normaliser - (similarity * positives).sum(1) / positives.sum(1)).mean()


class Step:
    """WSCAT's training step in PyTorch.

    As ours does, it shares one clean pass and takes no weight gradient in the attack.

    The `kind` is "eager", for float32 at PyTorch's defaults, or "autocast", for bfloat16 with
    channels-last and a fused optimiser, or "compiled", which adds `torch.compile` to that. A CPU
    without instructions for bfloat16 keeps float32.
    """

    def __init__(
        self, classifier: Classifier, heads: Any, settings: Settings, device: str, kind: str
    ) -> None:
        tuned, self.is_vit = kind != "eager", isinstance(classifier.network, Vit)
        self.settings, self.device = settings, device
        self.autocasts = tuned and (device != "cpu" or has_bfloat16())
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        model = (VisionTransformer if self.is_vit else WideResNet)(classifier)
        self.model = model.to(device, memory_format=self.layout)
        self.heads = {name: _linear(**head).to(device) for name, head in heads.items()}
        self.weights = list(self.model.parameters())
        self.average = [weight.detach().clone() for weight in self.weights]
        trained = self.weights + [p for head in self.heads.values() for p in head.parameters()]
        sgd = functools.partial(torch.optim.SGD, lr=0.004, momentum=0.9, nesterov=True)
        optimizer = functools.partial(torch.optim.AdamW, lr=1e-5) if self.is_vit else sgd
        self.optimizer = optimizer(trained, weight_decay=5e-4, fused=tuned or None)

        # The attack's network shares the weights, and keeps no running statistics.
        twin = copy.deepcopy(self.model).requires_grad_(False)
        for own, shared in zip(twin.parameters(), self.weights, strict=True):
            own.data = shared.data
        torch.func.replace_all_batch_norm_modules_(twin)
        torch.backends.cudnn.benchmark = tuned
        build = torch.compile if kind == "compiled" else lambda function: function
        self.forward = build(functools.partial(self._forward, self.model))
        self.attacked = build(functools.partial(self._attacked, self.model))
        self.probed = build(functools.partial(self._attacked, twin))

    def place(self, images: np.ndarray) -> Tensor:
        """Returns images [B, H, W, C] as a tensor [B, C, H, W] on the step's device."""
        tensor = torch.tensor(images, device=self.device).permute(0, 3, 1, 2)
        return tensor.contiguous(memory_format=self.layout)

    def __call__(self, images: Tensor, labels: Tensor, noise: Tensor) -> dict[str, Tensor]:
        """Takes one training step, whose attack starts from the `noise`, and returns its losses."""
        settings, epsilon = self.settings, self.settings.epsilon
        logits, features = self.forward(images)
        z = self.heads["clean"](features)
        low, high = (images - epsilon).clamp(min=0), (images + epsilon).clamp(max=1)
        points = (images + epsilon * noise).clamp(low, high)
        for _ in range(settings.attack_steps):
            kl, con = self.probed(logits.detach(), z.detach(), points.requires_grad_())
            (gradient,) = torch.autograd.grad(kl + settings.beta * con, points)
            move = epsilon * settings.attack_step_share * gradient.sign()
            points = (points.detach() + move).clamp(low, high)
        kl, con = self.attacked(logits, z, points)
        ce = functional.cross_entropy(logits, labels, label_smoothing=settings.label_smoothing)
        loss = ce + settings.robust_weight * (kl + settings.beta * con)
        self.optimizer.zero_grad()
        loss.backward()
        if self.is_vit:
            nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], MAX_GRAD_NORM)
        self.optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(self.average, self.weights, 0.005)
        return {"loss": loss.detach(), "ce": ce.detach(), "kl": kl.detach(), "con": con.detach()}

    def _forward(self, model: Model, images: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.autocasts):
            features = model.features(images)
        return model.fc(features.float()), features.float()

    def _attacked(
        self, model: Model, logits: Tensor, z: Tensor, points: Tensor
    ) -> tuple[Tensor, Tensor]:
        adv_logits, features = self._forward(model, points)
        return regularizer(self.settings, logits, z, adv_logits, self.heads["adv"](features))


def _linear(kernel: np.ndarray, bias: np.ndarray) -> nn.Linear:
    layer = nn.Linear(len(kernel), HEAD_WIDTH)
    layer.load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.tensor(bias)})
    return layer
