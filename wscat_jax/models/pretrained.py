"""A pretrained DINOv2 or ViT, as a frozen encoder or as the start of a classifier."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors.flax
from flax import struct
from jax import Array
from jax.typing import DTypeLike

from wscat_jax.models import hub, processor, state_dict, vit
from wscat_jax.models.classifier import shapes_of
from wscat_jax.models.network import Variables
from wscat_jax.models.source import Source
from wscat_jax.models.vit import Vit, VitConfig
from wscat_jax.utils.errors import UserError

# What `transformers` assumes where a model's files are silent, by `model_type`.
CONFIG_DEFAULTS: dict[str, dict[str, Any]] = {
    "dinov2": {},
    "vit": {"patch_size": 16, "layer_norm_eps": 1e-12},
}
NORMALISATION_DEFAULTS: dict[str, dict[str, Any]] = {
    "dinov2": {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)},
    "vit": {"image_mean": 0.5, "image_std": 0.5},
}


@struct.dataclass(eq=False)
class Encoder:
    """Maps RGB images in [0, 1] to features [B, D]. Its weights are its pytree leaves."""

    network: Vit = struct.field(pytree_node=False)
    variables: Variables

    def __call__(self, images: Array) -> Array:
        return self.network.apply(self.variables, images)[1]  # type: ignore[return-value]


def read_network(source: Source) -> Vit:
    """The network that the model's files describe, without a head."""
    path = source.file(hub.CONFIG)
    with _refusing(source):
        given = json.loads(path.read_bytes())
        if (model_type := given.get("model_type")) not in CONFIG_DEFAULTS:
            raise ValueError(f"it is a {model_type}")
        if given.get("hidden_act", "gelu") != "gelu":
            raise ValueError(f"its activation is {given['hidden_act']}, and not gelu")
        names = {field.name for field in dataclasses.fields(VitConfig)} & set(given)
        for key in names & {"image_size", "patch_size"}:  # Each may be a height and a width.
            if len(sides := set(np.ravel(given[key]).tolist())) != 1:
                raise ValueError(f"its {key} is {given[key]}, which is not square")
            given[key] = sides.pop()
        config = VitConfig(**CONFIG_DEFAULTS[model_type] | {key: given[key] for key in names})
        options = NORMALISATION_DEFAULTS[model_type] | source.preprocessor_config()
        return Vit(source.name, 0, *processor.normalisation_of(options), config)


def is_vit(source: Source) -> bool:
    return source.is_pretrained and source.config().get("model_type") in CONFIG_DEFAULTS


def load(source: Source, dtype: DTypeLike = np.float32) -> Encoder:
    """All of the model, but for any head that was saved with it. Its products take `dtype`."""
    network = read_network(source).clone(dtype=dtype)
    prefix, paths = f"{network.config.model_type}.", source.weight_files()
    with _refusing(source):
        stored = (item for path in paths for item in safetensors.flax.load_file(path).items())
        weights = {key.removeprefix(prefix): np.asarray(value) for key, value in stored}
        used = {key: weights[key] for key in state_dict.names(network) if key in weights}
        params = state_dict.from_state_dict(network, used)["params"]
        return Encoder(network, {"params": network.cast(params, dtype)})


def for_finetuning(
    source: Source, num_classes: int, image_shape: tuple[int, ...], num_blocks: int
) -> tuple[Vit, Variables]:
    """The model's first `num_blocks` blocks, or all for 0, under a new head of zeros.

    The head reads the patches, since the class token learns little before the last blocks.
    """
    name, encoder = source.name, load(source)
    config, (height, width, channels) = encoder.network.config, image_shape
    if height % config.patch_size or width % config.patch_size:
        raise UserError(
            f"{name} cuts images into patches of {config.patch_size} pixels, but these have "
            f"{height} x {width}. Give a multiple of that, such as "
            f"--config.data.image_size={5 * config.patch_size}."
        )
    if channels not in (1, 3):
        raise UserError(f"{name} takes grey or RGB images, but these have {channels} channels.")
    if num_blocks > config.num_hidden_layers:
        raise UserError(f"num_blocks is {num_blocks}, but {name} has {config.num_hidden_layers}.")
    num_blocks, side = num_blocks or config.num_hidden_layers, max(height, width)
    config = dataclasses.replace(
        config, num_hidden_layers=num_blocks, image_size=side, global_pool="avg"
    )
    network = encoder.network.clone(num_classes=num_classes, config=config)
    zeros = np.zeros((config.hidden_size, num_classes), np.float32)
    params = encoder.variables["params"] | {"fc": {"kernel": zeros, "bias": zeros[0]}}
    return network, fitted_to(network, {"params": params})


def fitted_to(network: Vit, variables: Variables) -> Variables:
    """The variables of the same model with as many blocks or more, and at any image size."""
    side = network.config.image_size // network.config.patch_size
    params = {layer: variables["params"][layer] for layer in shapes_of(network)["params"]}
    params[vit.POSITION_EMBEDDINGS] = vit.resized(params[vit.POSITION_EMBEDDINGS], side, side)
    return {"params": params, "batch_stats": {}}


@contextlib.contextmanager
def _refusing(source: Source) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise UserError(
            f"Cannot use the model {source.name}: {str(error).rstrip('.')}. It needs the "
            f"{hub.CONFIG} and {hub.WEIGHTS} of a DINOv2 or a plain ViT, such as "
            "facebook/dinov2-small."
        ) from error
