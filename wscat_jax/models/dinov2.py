"""DINOv2 (Oquab et al. 2024) of any size, for inference, on the weights that its makers publish."""

import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array, lax

from wscat_jax.models.network import Variables
from wscat_jax.utils.errors import UserError

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's.
CUBIC = -0.75  # PyTorch's bicubic coefficient. That of `jax.image.resize` is -0.5.


class Dinov2(nn.Module):
    """Maps RGB images [B, H, W, 3] in [0, 1] to their class tokens after the last layer norm.

    The attributes are named as in a model's `config.json`, and the layers as in its weights.
    """

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    mlp_ratio: float = 4
    use_swiglu_ffn: bool = False
    qkv_bias: bool = True
    layer_norm_eps: float = 1e-6
    patch_size: int = 14
    image_size: int = 224  # What the stored position embeddings are for.

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = self._embed((images - jnp.array(MEAN)) / jnp.array(STD))
        for index in range(self.num_hidden_layers):
            name = f"encoder.layer.{index}"
            tokens = self._norm(f"{name}.norm1", x)
            if index == self.num_hidden_layers - 1:
                x = x[:, :1]  # Only the class token is read after this.
            attended = self._attend(f"{name}.attention", tokens[:, : x.shape[1]], tokens)
            x += self._scale(f"{name}.layer_scale1", attended)
            mixed = self._mlp(f"{name}.mlp", self._norm(f"{name}.norm2", x))
            x += self._scale(f"{name}.layer_scale2", mixed)
        return self._norm("layernorm", x[:, 0])

    def _embed(self, images: Array) -> Array:
        patch, stored = (self.patch_size,) * 2, self.image_size // self.patch_size
        name, width, zeros = "embeddings", self.hidden_size, nn.initializers.zeros
        project = nn.Conv(width, patch, patch, "VALID", name=f"{name}.patch_embeddings.projection")
        patches = project(images)
        size, rows, columns, _ = patches.shape
        token = self.param(f"{name}.cls_token", zeros, (1, 1, width))
        position_embeddings = self.param(
            f"{name}.position_embeddings", zeros, (1, 1 + stored**2, width)
        )
        grid = position_embeddings[0, 1:].reshape(stored, stored, width)
        resizes = bicubic(rows, stored), bicubic(columns, stored)
        patches += jnp.einsum("ri,cj,ijd->rcd", *resizes, grid, precision=lax.Precision.HIGHEST)
        cls_token = jnp.broadcast_to(token + position_embeddings[:, :1], (size, 1, width))
        return jnp.concatenate([cls_token, patches.reshape(size, -1, width)], axis=1)

    def _attend(self, name: str, queries: Array, tokens: Array) -> Array:
        def heads(role: str, x: Array) -> Array:
            x = nn.Dense(self.hidden_size, self.qkv_bias, name=f"{name}.attention.{role}")(x)
            return x.reshape(*x.shape[:2], self.num_attention_heads, -1)

        x = jax.nn.dot_product_attention(
            heads("query", queries), heads("key", tokens), heads("value", tokens)
        )
        return nn.Dense(self.hidden_size, name=f"{name}.output.dense")(x.reshape(queries.shape))

    def _mlp(self, name: str, x: Array) -> Array:
        width = int(self.hidden_size * self.mlp_ratio)
        if not self.use_swiglu_ffn:
            x = nn.gelu(nn.Dense(width, name=f"{name}.fc1")(x), approximate=False)
            return nn.Dense(self.hidden_size, name=f"{name}.fc2")(x)
        width = 8 * math.ceil(int(width * 2 / 3) / 8)
        gate, x = jnp.split(nn.Dense(2 * width, name=f"{name}.weights_in")(x), 2, axis=-1)
        return nn.Dense(self.hidden_size, name=f"{name}.weights_out")(nn.silu(gate) * x)

    def _norm(self, name: str, x: Array) -> Array:
        return nn.LayerNorm(self.layer_norm_eps, use_fast_variance=False, name=name)(x)

    def _scale(self, name: str, x: Array) -> Array:
        return x * self.param(f"{name}.lambda1", nn.initializers.ones, x.shape[-1:])


def bicubic(new: int, old: int) -> np.ndarray:
    """The matrix [new, old] that resizes one axis as PyTorch does, without antialiasing."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    near, far = ((CUBIC + 2) * d - (CUBIC + 3)) * d**2 + 1, CUBIC * (d - 1) * (d - 2) ** 2
    sources = np.eye(old)[taps.clip(0, old - 1).astype(int)]
    return np.einsum("nt,nto->no", np.where(d <= 1, near, far), sources).astype(np.float32)


def from_state_dict(network: Dinov2, weights: Mapping[str, Any]) -> Variables:
    """The network's variables, from tensors with PyTorch's names and layouts."""

    def convert(path: tuple[Any, ...], wanted: jax.ShapeDtypeStruct) -> np.ndarray:
        *layer, leaf = path[1:]
        name = ".".join([*layer, "weight" if leaf in ("kernel", "scale") else leaf])
        if name not in weights:
            raise UserError(f"its weights lack {name}")
        value = np.asarray(weights[name], np.float32)
        if leaf == "kernel":
            value = value.transpose(*range(2, value.ndim), 1, 0)
        if value.shape != wanted.shape:
            raise UserError(f"{name} does not have the shape that its config.json implies")
        return np.ascontiguousarray(value)

    images = jax.ShapeDtypeStruct((1, network.patch_size, network.patch_size, 3), jnp.float32)
    shapes = jax.eval_shape(network.init, jax.random.key(0), images)
    return dict(traverse_util.path_aware_map(convert, shapes))
