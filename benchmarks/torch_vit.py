"""DINOv2 or a plain ViT in plain PyTorch, for the benchmarks' peers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from wscat_jax.models import Classifier, state_dict
from wscat_jax.models.vit import BLOCK_NAMES, PATCH_PROJECTION, POSITION_EMBEDDINGS, Vit


class VisionTransformer(nn.Module):
    """A copy of `classifier`, for images [B, C, H, W] in [0, 1]."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        network = classifier.network
        assert isinstance(network, Vit) and not network.config.use_swiglu_ffn
        self.config, self.names = network.config, BLOCK_NAMES[network.config.model_type]
        for name, values in (("mean", network.mean), ("std", network.std)):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1))
        for name, value in state_dict.to_state_dict(classifier.variables).items():
            self.register_parameter(name.replace(".", "/"), nn.Parameter(torch.tensor(value)))

    def features(self, images: Tensor) -> Tensor:
        """Returns the mean of the patches' last tokens, [B, D]."""
        kernel, bias = self._layer(PATCH_PROJECTION)
        x = functional.conv2d((images - self.mean) / self.std, kernel, bias, self.config.patch_size)
        cls_token = self._tensor("embeddings.cls_token").expand(len(x), -1, -1)
        x = torch.cat([cls_token, x.flatten(2).mT], dim=1) + self._tensor(POSITION_EMBEDDINGS)
        for index in range(self.config.num_hidden_layers):
            x = self._block(f"encoder.layer.{index}", x)
        return self._norm("layernorm", x[:, 1:]).mean(dim=1)

    def fc(self, features: Tensor) -> Tensor:
        """Returns the logits [B, K] of the features."""
        return self._dense("fc", features)

    def _block(self, name: str, x: Tensor) -> Tensor:
        def heads(role: str, x: Tensor) -> Tensor:
            x = self._dense(f"{name}.attention.attention.{role}", x)
            return x.unflatten(2, (self.config.num_attention_heads, -1)).transpose(1, 2)

        tokens = self._norm(f"{name}.{self.names.attention_norm}", x)
        inputs = (heads(role, tokens) for role in ("query", "key", "value"))
        attended = functional.scaled_dot_product_attention(*inputs).transpose(1, 2).flatten(2)
        attended = self._dense(f"{name}.attention.output.dense", attended)
        x = x + self._scale(f"{name}.layer_scale1", attended)
        tokens = self._norm(f"{name}.{self.names.mlp_norm}", x)
        hidden = functional.gelu(self._dense(f"{name}.{self.names.mlp_in}", tokens))
        mixed = self._dense(f"{name}.{self.names.mlp_out}", hidden)
        return x + self._scale(f"{name}.layer_scale2", mixed)

    def _dense(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, *self._layer(name))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(
            x, x.shape[-1:], *self._layer(name), self.config.layer_norm_eps
        )

    def _scale(self, name: str, x: Tensor) -> Tensor:
        return x if self.config.model_type == "vit" else x * self._tensor(f"{name}.lambda1")

    def _layer(self, name: str) -> tuple[Tensor, Tensor]:
        return self._tensor(f"{name}.weight"), self._tensor(f"{name}.bias")

    def _tensor(self, name: str) -> Tensor:
        return getattr(self, name.replace(".", "/"))
