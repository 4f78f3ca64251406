"""A classifier that wscat-jax has exported. It needs only PyTorch and safetensors.

`load()` gives a module in inference mode, which maps images [B, C, H, W] in [0, 1] to logits. It
normalises them itself. Its `class_names` are in the order of the logits. Stretch the images to its
`image_shape`, which is (H, W, C).
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

WEIGHTS = Path(__file__).with_name("model.safetensors")
# Parts of the tensors' names in the file, and their replacements, which name the modules below.
# They are replaced in this order.
NAMES = {
    "mean_pooled.": "",
    "embeddings.patch_embeddings.": "",
    "embeddings.": "",
    "encoder.layer.": "blocks.",
    "attention.attention.": "",
    "attention.output.dense": "output",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "intermediate.dense": "fc1",
    "output.dense": "fc2",
    "mlp.weights_in": "fc1",
    "mlp.weights_out": "fc2",
    "mlp.": "",
    ".lambda1": "",
}


class Block(nn.Module):
    """A transformer block: self-attention and then an MLP, each normalised first and residual."""

    def __init__(self, config: dict[str, Any], mlp_width: int) -> None:
        """Builds a block from a Hugging Face `config`, with `mlp_width` hidden units in its MLP."""
        super().__init__()
        width = config["hidden_size"]
        self.num_heads = config["num_attention_heads"]
        self.is_gated = config["use_swiglu_ffn"]
        self.norm1 = nn.LayerNorm(width, config["layer_norm_eps"])
        self.norm2 = nn.LayerNorm(width, config["layer_norm_eps"])
        self.query = nn.Linear(width, width, bias=config["qkv_bias"])
        self.key = nn.Linear(width, width, bias=config["qkv_bias"])
        self.value = nn.Linear(width, width, bias=config["qkv_bias"])
        self.output = nn.Linear(width, width)
        self.fc1 = nn.Linear(width, 2 * mlp_width if self.is_gated else mlp_width)
        self.fc2 = nn.Linear(mlp_width, width)
        has_layer_scale = config["model_type"] == "dinov2"
        self.layer_scale1 = nn.Parameter(torch.ones(width)) if has_layer_scale else 1.0
        self.layer_scale2 = nn.Parameter(torch.ones(width)) if has_layer_scale else 1.0

    def forward(self, x: Tensor) -> Tensor:
        """Returns the tokens [B, T, D] after both residual branches."""
        x = x + self.layer_scale1 * self.attention(self.norm1(x))
        return x + self.layer_scale2 * self.mlp(self.norm2(x))

    def attention(self, x: Tensor) -> Tensor:
        """Returns the multi-head self-attention of the tokens [B, T, D]."""
        query = self.split_heads(self.query(x))
        key = self.split_heads(self.key(x))
        value = self.split_heads(self.value(x))
        attended = functional.scaled_dot_product_attention(query, key, value)
        return self.output(attended.transpose(1, 2).flatten(2))

    def split_heads(self, x: Tensor) -> Tensor:
        """Returns the tokens [B, T, D] as [B, heads, T, D / heads]."""
        return x.unflatten(2, (self.num_heads, -1)).transpose(1, 2)

    def mlp(self, x: Tensor) -> Tensor:
        """Returns the output of the MLP, whose activation is SwiGLU or GELU."""
        hidden = self.fc1(x)
        if self.is_gated:
            gate, hidden = hidden.chunk(2, dim=-1)
            return self.fc2(functional.silu(gate) * hidden)
        return self.fc2(functional.gelu(hidden))


class Classifier(nn.Module):
    """The whole model: normalisation, a vision transformer and a linear layer.

    Attributes:
        class_names: the name of each logit.
        image_shape: the (H, W, C) of the images that the network was trained on.
        normalises_input: always True, which tells `wscat evaluate` not to normalise the images.
    """

    def __init__(self, metadata: dict[str, str], mlp_width: int) -> None:
        """Builds the model that the `metadata` of a file of weights describes."""
        super().__init__()
        self.class_names = json.loads(metadata["class_names"])
        self.image_shape = tuple(json.loads(metadata["image_shape"]))
        self.normalises_input = True
        for name in ("mean", "std"):
            values = torch.tensor(json.loads(metadata[name]), dtype=torch.float32)
            self.register_buffer(name, values.view(-1, 1, 1), persistent=False)

        config = json.loads(metadata["config"])
        width = config["hidden_size"]
        patch_size = config["patch_size"]
        self.grid_side = config["image_size"] // patch_size  # In patches, as it was pretrained.
        self.averages_patches = config["global_pool"] == "avg"
        self.projection = nn.Conv2d(len(self.mean), width, patch_size, stride=patch_size)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + self.grid_side**2, width))
        blocks = [Block(config, mlp_width) for _ in range(config["num_hidden_layers"])]
        self.blocks = nn.Sequential(*blocks)
        self.layernorm = nn.LayerNorm(width, config["layer_norm_eps"])
        self.fc = nn.Linear(width, len(self.class_names))

    def forward(self, images: Tensor) -> Tensor:
        """Returns the logits of images [B, C, H, W] in [0, 1]."""
        patches = self.projection((images - self.mean) / self.std)  # [B, D, rows, columns]

        # The patches' position embeddings are resized if the images have another grid of patches.
        positions = self.position_embeddings[:, 1:].transpose(1, 2)
        positions = positions.unflatten(2, (self.grid_side, self.grid_side))
        if positions.shape[2:] != patches.shape[2:]:
            positions = functional.interpolate(positions, patches.shape[2:], mode="bicubic")

        patch_tokens = (patches + positions).flatten(2).transpose(1, 2)
        class_token = (self.cls_token + self.position_embeddings[:, :1]).expand(len(images), -1, -1)
        tokens = self.blocks(torch.cat([class_token, patch_tokens], dim=1))
        pooled_tokens = tokens[:, 1:] if self.averages_patches else tokens[:, :1]
        return self.fc(self.layernorm(pooled_tokens).mean(dim=1))


def load(path: str | Path = WEIGHTS) -> nn.Module:
    """Returns the classifier with the weights in a safetensors file, in inference mode."""
    weights = load_file(path)
    for old, new in NAMES.items():
        weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
    mlp_width = weights["blocks.0.fc2.weight"].shape[1]
    with safe_open(path, "pt") as file:
        model = Classifier(file.metadata(), mlp_width)
    model.load_state_dict(weights)
    return model.eval()
