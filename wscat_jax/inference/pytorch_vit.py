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
# From the names in the file to those of the modules below. They are replaced in this order.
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
    def __init__(self, config: dict[str, Any], mlp_width: int) -> None:
        super().__init__()
        width, self.num_heads = config["hidden_size"], config["num_attention_heads"]
        self.is_gated = config["use_swiglu_ffn"]
        self.norm1, self.norm2 = (nn.LayerNorm(width, config["layer_norm_eps"]) for _ in range(2))
        self.query, self.key, self.value = (
            nn.Linear(width, width, config["qkv_bias"]) for _ in range(3)
        )
        self.output = nn.Linear(width, width)
        self.fc1 = nn.Linear(width, mlp_width * (2 if self.is_gated else 1))
        self.fc2 = nn.Linear(mlp_width, width)
        self.layer_scale1, self.layer_scale2 = (
            nn.Parameter(torch.ones(width)) if config["model_type"] == "dinov2" else 1.0
            for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm1(x)
        heads = (
            project(y).unflatten(2, (self.num_heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = x + self.layer_scale1 * self.output(attended)
        y = self.fc1(self.norm2(x))
        if self.is_gated:
            gate, y = y.chunk(2, dim=-1)
            return x + self.layer_scale2 * self.fc2(functional.silu(gate) * y)
        return x + self.layer_scale2 * self.fc2(functional.gelu(y))


class Classifier(nn.Module):
    def __init__(self, metadata: dict[str, str], mlp_width: int) -> None:
        super().__init__()
        config, self.class_names = (json.loads(metadata[k]) for k in ("config", "class_names"))
        self.image_shape = tuple(json.loads(metadata["image_shape"]))
        self.normalises_input = True
        for name in ("mean", "std"):
            values = torch.tensor(json.loads(metadata[name]), dtype=torch.float32)
            self.register_buffer(name, values.view(-1, 1, 1), persistent=False)
        width, patch = config["hidden_size"], config["patch_size"]
        self.side, self.averages = config["image_size"] // patch, config["global_pool"] == "avg"
        self.projection = nn.Conv2d(len(self.mean), width, patch, patch)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + self.side**2, width))
        blocks = (Block(config, mlp_width) for _ in range(config["num_hidden_layers"]))
        self.blocks = nn.Sequential(*blocks)
        self.layernorm = nn.LayerNorm(width, config["layer_norm_eps"])
        self.fc = nn.Linear(width, len(self.class_names))

    def forward(self, images: Tensor) -> Tensor:
        patches = self.projection((images - self.mean) / self.std)
        grid = self.position_embeddings[:, 1:].transpose(1, 2).unflatten(2, (self.side, self.side))
        if grid.shape[2:] != patches.shape[2:]:
            grid = functional.interpolate(grid, patches.shape[2:], mode="bicubic")
        first = (self.cls_token + self.position_embeddings[:, :1]).expand(len(images), -1, -1)
        x = self.blocks(torch.cat([first, (patches + grid).flatten(2).transpose(1, 2)], dim=1))
        return self.fc(self.layernorm(x[:, 1:] if self.averages else x[:, :1]).mean(dim=1))


def load(path: str | Path = WEIGHTS) -> nn.Module:
    weights = load_file(path)
    for old, new in NAMES.items():
        weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
    with safe_open(path, "pt") as file:
        model = Classifier(file.metadata(), weights["blocks.0.fc2.weight"].shape[1])
    model.load_state_dict(weights)
    return model.eval()
