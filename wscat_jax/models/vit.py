"""The vision transformer (Dosovitskiy et al. 2021), in its plain form and as DINOv2 has it.

Its layers are named as in the weights that Hugging Face's `transformers` saves.
"""

import dataclasses
import math
import re
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from wscat_jax.models import cpu_matmul

POSITION_EMBEDDINGS = "embeddings.position_embeddings"
PATCH_PROJECTION = "embeddings.patch_embeddings.projection"
CUBIC = -0.75  # PyTorch's bicubic coefficient. That of `jax.image.resize` is -0.5.


@dataclasses.dataclass(frozen=True)
class VitConfig:
    """The keys of a model's `config.json`. The defaults are those of `transformers`' DINOv2."""

    model_type: str = "dinov2"
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072  # Only the plain ViT reads this.
    mlp_ratio: float = 4  # Only DINOv2 reads this.
    use_swiglu_ffn: bool = False
    qkv_bias: bool = True
    layer_norm_eps: float = 1e-6
    patch_size: int = 14
    image_size: int = 224  # What the stored position embeddings are for.
    global_pool: str = "token"  # As in timm: the class token, or "avg" for the patches' mean.


class _BlockNames(NamedTuple):
    attention_norm: str
    mlp_norm: str
    mlp_in: str
    mlp_out: str


BLOCK_NAMES = {
    "dinov2": _BlockNames("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
    "vit": _BlockNames("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
}


class Vit(nn.Module):
    """Maps images in [0, 1] to `(logits, features)`. `config.global_pool` chooses the features.

    The other attributes are those of `Network`. Its `architecture` is the pretrained model's name
    or folder, and its `dtype` is that of the matrix products.
    """

    architecture: str
    num_classes: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    config: VitConfig
    dtype: DTypeLike = jnp.float32
    axis_name: str | None = None
    portable: bool = False

    @property
    def image_shape(self) -> tuple[int, ...]:
        """A shape to initialise with. The weights are the same for any."""
        return self.config.image_size, self.config.image_size, len(self.mean)

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> tuple[Array, Array]:
        x, count = self._embed(images), self.config.num_hidden_layers
        averages = self.config.global_pool == "avg"
        for index in range(count):
            x = self._block(f"encoder.layer.{index}", x, index + 1 == count and not averages)
            x = x if self.portable else _unfused(x)
        features = self._norm("layernorm", x[:, 1:] if averages else x).mean(axis=1)
        if not self.num_classes:
            return features[:, :0], features
        head = nn.Dense(self.num_classes, precision=lax.Precision.HIGHEST, name="fc")
        return head(features), features

    @nn.nowrap
    def cast(self, params: Any, dtype: DTypeLike) -> Any:
        """Casts the blocks' kernels ahead of time, to save doing so in every pass."""
        blocks = {name: layer for name, layer in params.items() if name.startswith("encoder.")}
        return params | jax.tree.map(lambda p: p.astype(dtype) if p.ndim == 2 else p, blocks)

    @nn.nowrap
    def blocks_above(self, layer: str) -> int:
        """How many blocks lie between the layer of that name and the head."""
        if block := re.match(r"encoder\.layer\.(\d+)\.", layer):
            return self.config.num_hidden_layers - 1 - int(block[1])
        return self.config.num_hidden_layers if layer.startswith("embeddings.") else 0

    @nn.nowrap
    def patches(self, images: ArrayLike) -> Array:
        """The normalised images, cut into patches [B, T, P, P, C]."""
        x = (images - jnp.array(self.mean)) / jnp.array(self.std)
        patch, (_, height, width, channels) = self.config.patch_size, x.shape
        x = x.reshape(-1, height // patch, patch, width // patch, patch * channels).swapaxes(2, 3)
        return x.reshape(-1, height * width // patch**2, patch, patch, channels)

    def _embed(self, images: Array) -> Array:
        patch, width = self.config.patch_size, self.config.hidden_size
        rows, columns = images.shape[1] // patch, images.shape[2] // patch
        project = _PatchProjection(width, self.dtype, name=PATCH_PROJECTION)
        zeros, stored = nn.initializers.zeros, (self.config.image_size // patch) ** 2
        cls_token = self.param("embeddings.cls_token", zeros, (1, 1, width))
        positions = self.param(POSITION_EMBEDDINGS, zeros, (1, 1 + stored, width))
        tokens = project(self.patches(images)).astype(jnp.float32)
        cls_token = jnp.broadcast_to(cls_token, (tokens.shape[0], 1, width))
        return jnp.concatenate([cls_token, tokens], axis=1) + resized(positions, rows, columns)

    def _block(self, name: str, x: Array, only_class_token: bool) -> Array:
        names = BLOCK_NAMES[self.config.model_type]
        tokens = self._norm(f"{name}.{names.attention_norm}", x)
        if only_class_token:
            x = x[:, :1]
        attended = self._attend(f"{name}.attention", tokens[:, : x.shape[1]], tokens)
        x += self._scale(f"{name}.layer_scale1", attended)
        mixed = self._mlp(name, self._norm(f"{name}.{names.mlp_norm}", x))
        return x + self._scale(f"{name}.layer_scale2", mixed)

    def _attend(self, name: str, queries: Array, tokens: Array) -> Array:
        width, num_heads = self.config.hidden_size, self.config.num_attention_heads

        def heads(role: str, x: Array) -> Array:
            x = self._dense(f"{name}.attention.{role}", x, width, self.config.qkv_bias)
            return x.reshape(-1, x.shape[1], num_heads, width // num_heads).swapaxes(1, 2)

        scores = heads("query", queries) @ heads("key", tokens).swapaxes(2, 3)
        weights = jax.nn.softmax(scores.astype(jnp.float32) / math.sqrt(width // num_heads))
        values = heads("value", tokens)
        attended = (weights.astype(values.dtype) @ values).swapaxes(1, 2)
        return self._dense(f"{name}.output.dense", attended.reshape(queries.shape), width)

    def _mlp(self, name: str, x: Array) -> Array:
        config, names = self.config, BLOCK_NAMES[self.config.model_type]
        is_plain = config.model_type == "vit"
        width = config.intermediate_size if is_plain else int(config.hidden_size * config.mlp_ratio)
        if not config.use_swiglu_ffn:
            x = self._dense(f"{name}.{names.mlp_in}", x, width).astype(jnp.float32)
            x = x * (1 + lax.erf(x / math.sqrt(2))) / 2  # GELU.
            return self._dense(f"{name}.{names.mlp_out}", x, config.hidden_size)
        width = 8 * math.ceil(int(width * 2 / 3) / 8)
        gate, x = jnp.split(self._dense(f"{name}.mlp.weights_in", x, 2 * width), 2, axis=-1)
        return self._dense(f"{name}.mlp.weights_out", nn.silu(gate) * x, config.hidden_size)

    def _dense(self, name: str, x: Array, width: int, use_bias: bool = True) -> Array:
        """Of tokens [B, T, D], as one matrix product.

        For a GPU, XLA would fuse a transposition into that product or into its gradient's, and then
        fail to tile it. So a barrier stands on either side.
        """
        layer = _Dense(width, use_bias, self.dtype, name=name)
        has_barrier = jax.default_backend() == "gpu" and not self.portable
        barrier: Any = lax.optimization_barrier if has_barrier else lambda matrix: matrix
        return barrier(layer(barrier(x.reshape(-1, x.shape[-1])))).reshape(-1, x.shape[1], width)

    def _norm(self, name: str, x: Array) -> Array:
        return nn.LayerNorm(self.config.layer_norm_eps, use_fast_variance=False, name=name)(x)

    def _scale(self, name: str, x: Array) -> Array:
        if self.config.model_type == "vit":
            return x
        return x * self.param(f"{name}.lambda1", nn.initializers.ones, x.shape[-1:])


class _Dense(nn.Module):
    """`nn.Dense`, with the product of `_matmul`."""

    width: int
    use_bias: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.width))
        x = _matmul(x, kernel, self.dtype)
        if not self.use_bias:
            return x
        return x + self.param("bias", nn.initializers.zeros, (self.width,)).astype(x.dtype)


class _PatchProjection(nn.Module):
    """The convolution that embeds patches [B, T, P, P, C], as the matrix product that it is."""

    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, patches: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.zeros, (*patches.shape[2:], self.width))
        matrix = kernel.reshape(-1, self.width)
        tokens = _matmul(patches.reshape(-1, len(matrix)), matrix, self.dtype)
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        return tokens.reshape(-1, patches.shape[1], self.width) + bias


def _matmul(inputs: Array, kernel: Array, dtype: DTypeLike) -> Array:
    if jnp.dtype(dtype) == jnp.bfloat16 and jax.default_backend() == "cpu":
        return cpu_matmul.matmul(inputs, kernel.astype(dtype))
    return inputs.astype(dtype) @ kernel.astype(dtype)


def _unfused(x: Array) -> Array:
    """The same `x`, which is computed once, as is its gradient.

    XLA's CPU backend copies cheap operations into all that use them, so each block would add up the
    residual stream again from its start. It copies no division, and the barrier hides the 1.
    """
    return x / lax.optimization_barrier(jnp.float32(1)) if jax.default_backend() == "cpu" else x


def resized(position_embeddings: ArrayLike, rows: int, columns: int) -> Array:
    """The embeddings [1, 1 + side², D] of a square of patches, for another number of patches."""
    embeddings = jnp.asarray(position_embeddings)
    side, width = math.isqrt(embeddings.shape[1] - 1), embeddings.shape[2]
    if rows == columns == side:
        return embeddings
    matrices, grid = (bicubic(rows, side), bicubic(columns, side)), embeddings[0, 1:]
    grid = grid.reshape(side, side, width)
    grid = jnp.einsum("ri,cj,ijd->rcd", *matrices, grid, precision=lax.Precision.HIGHEST)
    return jnp.concatenate([embeddings[:, :1], grid.reshape(1, -1, width)], axis=1)


def bicubic(new: int, old: int) -> np.ndarray:
    """The matrix [new, old] that resizes one axis as PyTorch does, without antialiasing."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    near, far = ((CUBIC + 2) * d - (CUBIC + 3)) * d**2 + 1, CUBIC * (d - 1) * (d - 2) ** 2
    sources = np.eye(old)[taps.clip(0, old - 1).astype(int)]
    return np.einsum("nt,nto->no", np.where(d <= 1, near, far), sources).astype(np.float32)
