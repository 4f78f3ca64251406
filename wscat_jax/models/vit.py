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
CUBIC_COEFFICIENT = -0.75  # As in PyTorch's bicubic filter. That of `jax.image.resize` is -0.5.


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
    image_size: int = 224  # The side of the images that the stored position embeddings are for.
    global_pool: str = "token"  # As in timm: the class token, or "avg" for the patches' mean.


class _BlockNames(NamedTuple):
    """The names of those layers of a block that DINOv2 and the plain ViT name differently."""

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
        """The image shape to initialise with, which the position embeddings are stored for."""
        return self.config.image_size, self.config.image_size, len(self.mean)

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> tuple[Array, Array]:
        """Returns the logits [B, K] and the features [B, D] of images in [0, 1].

        Without classes, the logits are empty. `train` has no effect, since there is no dropout.
        """
        num_blocks = self.config.num_hidden_layers
        pools_patches = self.config.global_pool == "avg"
        x = self._embed(images)
        for index in range(num_blocks):
            only_class_token = index == num_blocks - 1 and not pools_patches
            x = self._block(f"encoder.layer.{index}", x, only_class_token)
            if not self.portable:
                x = _prevent_fusion(x)
        pooled_tokens = x[:, 1:] if pools_patches else x  # Else only the class token is left.
        features = self._norm("layernorm", pooled_tokens).mean(axis=1)
        if not self.num_classes:
            return features[:, :0], features
        head = nn.Dense(self.num_classes, precision=lax.Precision.HIGHEST, name="fc")
        return head(features), features

    @nn.nowrap
    def cast(self, params: Any, dtype: DTypeLike) -> Any:
        """Returns `params` with the blocks' kernels in `dtype`, to save a cast in each pass."""
        blocks = {name: layer for name, layer in params.items() if name.startswith("encoder.")}
        return params | jax.tree.map(lambda p: p.astype(dtype) if p.ndim == 2 else p, blocks)

    @nn.nowrap
    def blocks_above(self, layer: str) -> int:
        """Returns how many blocks lie between the layer of this name and the head."""
        match = re.match(r"encoder\.layer\.(?P<index>\d+)\.", layer)
        if match:
            return self.config.num_hidden_layers - 1 - int(match["index"])
        return self.config.num_hidden_layers if layer.startswith("embeddings.") else 0

    @nn.nowrap
    def patches(self, images: ArrayLike) -> Array:
        """Returns the normalised images, each cut into T patches of side P: [B, T, P, P, C]."""
        x = (images - jnp.array(self.mean)) / jnp.array(self.std)
        patch = self.config.patch_size
        _, height, width, channels = x.shape
        x = x.reshape(-1, height // patch, patch, width // patch, patch * channels).swapaxes(2, 3)
        return x.reshape(-1, height * width // patch**2, patch, patch, channels)

    def _embed(self, images: Array) -> Array:
        """Returns the class token and a token for each patch, with their positions added."""
        patch = self.config.patch_size
        width = self.config.hidden_size
        rows, columns = images.shape[1] // patch, images.shape[2] // patch
        project = _PatchProjection(width, self.dtype, name=PATCH_PROJECTION)
        num_stored_tokens = 1 + (self.config.image_size // patch) ** 2
        zeros = nn.initializers.zeros
        cls_token = self.param("embeddings.cls_token", zeros, (1, 1, width))
        positions = self.param(POSITION_EMBEDDINGS, zeros, (1, num_stored_tokens, width))
        tokens = project(self.patches(images)).astype(jnp.float32)
        cls_token = jnp.broadcast_to(cls_token, (tokens.shape[0], 1, width))
        tokens = jnp.concatenate([cls_token, tokens], axis=1)
        return tokens + resize_position_embeddings(positions, rows, columns)

    def _block(self, name: str, x: Array, only_class_token: bool) -> Array:
        """Applies one block of attention and MLP to tokens [B, T, D].

        With `only_class_token`, it computes just that token's result, of shape [B, 1, D].
        """
        names = BLOCK_NAMES[self.config.model_type]
        tokens = self._norm(f"{name}.{names.attention_norm}", x)
        if only_class_token:
            x = x[:, :1]
        queries = tokens[:, : x.shape[1]]
        attended = self._attend(f"{name}.attention", queries, tokens)
        x += self._layer_scale(f"{name}.layer_scale1", attended)
        mixed = self._mlp(name, self._norm(f"{name}.{names.mlp_norm}", x))
        return x + self._layer_scale(f"{name}.layer_scale2", mixed)

    def _attend(self, name: str, queries: Array, tokens: Array) -> Array:
        """Returns the multi-head attention of `queries` [B, Q, D] over `tokens` [B, T, D]."""
        width = self.config.hidden_size
        num_heads = self.config.num_attention_heads
        head_width = width // num_heads

        def project(role: str, x: Array) -> Array:
            x = self._dense(f"{name}.attention.{role}", x, width, self.config.qkv_bias)
            return x.reshape(-1, x.shape[1], num_heads, head_width).swapaxes(1, 2)

        scores = project("query", queries) @ project("key", tokens).swapaxes(2, 3)
        weights = jax.nn.softmax(scores.astype(jnp.float32) / math.sqrt(head_width))
        values = project("value", tokens)
        attended = (weights.astype(values.dtype) @ values).swapaxes(1, 2)
        return self._dense(f"{name}.output.dense", attended.reshape(queries.shape), width)

    def _mlp(self, name: str, x: Array) -> Array:
        """Applies a block's feed-forward network, with GELU or, if the config says so, SwiGLU."""
        config = self.config
        names = BLOCK_NAMES[config.model_type]
        is_plain = config.model_type == "vit"
        width = config.intermediate_size if is_plain else int(config.hidden_size * config.mlp_ratio)
        if not config.use_swiglu_ffn:
            x = self._dense(f"{name}.{names.mlp_in}", x, width).astype(jnp.float32)
            x = x * (1 + lax.erf(x / math.sqrt(2))) / 2  # GELU.
            return self._dense(f"{name}.{names.mlp_out}", x, config.hidden_size)
        width = 8 * math.ceil(int(width * 2 / 3) / 8)  # Two thirds, up to a multiple of 8.
        gate, x = jnp.split(self._dense(f"{name}.mlp.weights_in", x, 2 * width), 2, axis=-1)
        return self._dense(f"{name}.mlp.weights_out", nn.silu(gate) * x, config.hidden_size)

    def _dense(self, name: str, x: Array, width: int, use_bias: bool = True) -> Array:
        """Applies a linear layer with `width` outputs to tokens [B, T, D], as one matrix product.

        For a GPU, XLA would fuse a transposition into that product or into its gradient's, and then
        fail to tile it. So a barrier stands on either side.
        """
        layer = _Dense(width, use_bias, self.dtype, name=name)
        matrix = x.reshape(-1, x.shape[-1])
        if jax.default_backend() == "gpu" and not self.portable:
            outputs = lax.optimization_barrier(layer(lax.optimization_barrier(matrix)))
        else:
            outputs = layer(matrix)
        return outputs.reshape(-1, x.shape[1], width)

    def _norm(self, name: str, x: Array) -> Array:
        """Applies a layer norm to each token."""
        return nn.LayerNorm(self.config.layer_norm_eps, use_fast_variance=False, name=name)(x)

    def _layer_scale(self, name: str, x: Array) -> Array:
        """Multiplies each channel by DINOv2's learned factor. The plain ViT has none."""
        if self.config.model_type == "vit":
            return x
        return x * self.param(f"{name}.lambda1", nn.initializers.ones, x.shape[-1:])


class _Dense(nn.Module):
    """A linear layer like `nn.Dense`, whose matrix product `_matmul` computes in `dtype`."""

    width: int
    use_bias: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Returns the outputs [N, width] for inputs [N, C]."""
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
        """Returns a token for each patch, as [B, T, width]."""
        kernel = self.param("kernel", nn.initializers.zeros, (*patches.shape[2:], self.width))
        matrix = kernel.reshape(-1, self.width)
        tokens = _matmul(patches.reshape(-1, len(matrix)), matrix, self.dtype)
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        return tokens.reshape(-1, patches.shape[1], self.width) + bias


def _matmul(inputs: Array, kernel: Array, dtype: DTypeLike) -> Array:
    """Returns `inputs @ kernel`, computed in `dtype`. On a CPU, bfloat16 gives a float32 result."""
    if jnp.dtype(dtype) == jnp.bfloat16 and jax.default_backend() == "cpu":
        return cpu_matmul.matmul(inputs, kernel.astype(dtype))
    return inputs.astype(dtype) @ kernel.astype(dtype)


def _prevent_fusion(x: Array) -> Array:
    """Returns the same values, but makes the compiler compute them and their gradient only once.

    XLA's CPU backend copies cheap operations into all that use them, so each block would add up the
    residual stream again from its start. It copies no division, and the barrier hides the 1.
    """
    if jax.default_backend() != "cpu":
        return x
    return x / lax.optimization_barrier(jnp.float32(1))


def resize_position_embeddings(position_embeddings: ArrayLike, rows: int, columns: int) -> Array:
    """Returns position embeddings [1, 1 + side², D], interpolated to `rows` × `columns` patches.

    The first embedding is the class token's, and stays as it is.
    """
    embeddings = jnp.asarray(position_embeddings)
    _, num_tokens, width = embeddings.shape
    side = math.isqrt(num_tokens - 1)
    if rows == columns == side:
        return embeddings
    along_rows = bicubic(rows, side)
    along_columns = bicubic(columns, side)
    grid = embeddings[0, 1:].reshape(side, side, width)
    grid = jnp.einsum(
        "ri,cj,ijd->rcd", along_rows, along_columns, grid, precision=lax.Precision.HIGHEST
    )
    return jnp.concatenate([embeddings[:, :1], grid.reshape(1, -1, width)], axis=1)


def bicubic(new: int, old: int) -> np.ndarray:
    """Returns the matrix [new, old] that resizes one axis as PyTorch's bicubic filter does.

    It has no antialiasing. A tap beyond the edge takes the value at the edge.
    """
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    distance = np.abs(taps - centres[:, None])
    a = CUBIC_COEFFICIENT
    near_weights = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far_weights = a * (distance - 1) * (distance - 2) ** 2
    weights = np.where(distance <= 1, near_weights, far_weights)
    one_hot_taps = np.eye(old)[taps.clip(0, old - 1).astype(int)]
    return np.einsum("nt,nto->no", weights, one_hot_taps).astype(np.float32)
