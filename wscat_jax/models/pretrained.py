"""Loads a pretrained DINOv2 or ViT, as a frozen encoder or as the start of a classifier."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.flax
from flax import struct
from jax import Array
from jax.typing import DTypeLike

from wscat_jax.models import hub, processor, state_dict, vit
from wscat_jax.models.classifier import variable_shapes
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
    """A pretrained ViT without a head, whose weights are its pytree leaves."""

    network: Vit = struct.field(pytree_node=False)
    variables: Variables

    def __call__(self, images: Array) -> Array:
        """Returns the features [B, D] of RGB images [B, H, W, 3] in [0, 1]."""
        _, features = self.network.apply(self.variables, images)
        return features  # type: ignore[return-value]


def is_vit(source: Source) -> bool:
    """Returns whether the source's files describe a DINOv2 or a plain ViT."""
    return source.is_pretrained and source.config().get("model_type") in CONFIG_DEFAULTS


def read_network(source: Source) -> Vit:
    """Returns the network that the model's files describe, without a head and without weights."""
    path = source.file(hub.CONFIG)
    with _refused_on_error(source):
        config = _parse_config(json.loads(path.read_bytes()))
        options = NORMALISATION_DEFAULTS[config.model_type] | source.preprocessor_config()
        mean, std = processor.normalisation_of(options)
        return Vit(source.name, num_classes=0, mean=mean, std=std, config=config)


def load(source: Source, dtype: DTypeLike = np.float32) -> Encoder:
    """Returns the pretrained model as an encoder, and leaves out any head that was saved with it.

    Args:
        source: a DINOv2 or a plain ViT, in a folder or on the hub.
        dtype: the type in which its matrix products are computed.
    """
    network = read_network(source).clone(dtype=dtype)
    prefix = f"{network.config.model_type}."  # A model with a head has it before the other names.
    paths = source.weight_files()
    with _refused_on_error(source):
        weights = {}
        for path in paths:
            for name, tensor in safetensors.flax.load_file(path).items():
                weights[name.removeprefix(prefix)] = np.asarray(tensor)
        used = {name: weights[name] for name in state_dict.names(network) if name in weights}
        params = state_dict.from_state_dict(network, used)["params"]
        return Encoder(network, {"params": network.cast(params, dtype)})


def for_finetuning(
    source: Source, num_classes: int, image_shape: tuple[int, ...], num_blocks: int
) -> tuple[Vit, Variables]:
    """Returns the network and the first variables of a classifier made from a pretrained ViT.

    Its head is new, and starts at zero. The head reads the mean of the patches, since the class
    token learns little before the last blocks.

    Args:
        source: a DINOv2 or a plain ViT, in a folder or on the hub.
        num_classes: the number of logits.
        image_shape: the (H, W, C) of the images that it will get.
        num_blocks: how many of the first blocks to keep, or 0 for all.
    """
    encoder = load(source)
    config = encoder.network.config
    _check_can_finetune(source.name, config, image_shape, num_blocks)
    height, width, _ = image_shape
    config = dataclasses.replace(
        config,
        num_hidden_layers=num_blocks or config.num_hidden_layers,
        image_size=max(height, width),
        global_pool="avg",
    )
    network = encoder.network.clone(num_classes=num_classes, config=config)
    head = {
        "kernel": np.zeros((config.hidden_size, num_classes), np.float32),
        "bias": np.zeros(num_classes, np.float32),
    }
    params = encoder.variables["params"] | {"fc": head}
    return network, adapt_variables(network, {"params": params})


def adapt_variables(network: Vit, variables: Variables) -> Variables:
    """Returns `variables` cut to the network's blocks, with position embeddings for its image size.

    The variables must be those of the same model, with as many blocks or more.
    """
    patches_per_side = network.config.image_size // network.config.patch_size
    params = {layer: variables["params"][layer] for layer in variable_shapes(network)["params"]}
    params[vit.POSITION_EMBEDDINGS] = vit.resize_position_embeddings(
        params[vit.POSITION_EMBEDDINGS], rows=patches_per_side, columns=patches_per_side
    )
    return {"params": params, "batch_stats": {}}


def _parse_config(stored: Mapping[str, Any]) -> VitConfig:
    """Returns the config for the content of a `config.json`.

    Raises:
        ValueError: if it describes a model that `Vit` cannot compute.
    """
    model_type = stored.get("model_type")
    if model_type not in CONFIG_DEFAULTS:
        raise ValueError(f"it is a {model_type}")
    if stored.get("hidden_act", "gelu") != "gelu":
        raise ValueError(f"its activation is {stored['hidden_act']}, and not gelu")
    values = dict(CONFIG_DEFAULTS[model_type])
    for field in dataclasses.fields(VitConfig):
        if field.name in stored:
            values[field.name] = stored[field.name]
    for key in ("image_size", "patch_size"):  # Each may be one number, or a height and a width.
        if key in stored:
            sides = set(np.ravel(stored[key]).tolist())
            if len(sides) != 1:
                raise ValueError(f"its {key} is {stored[key]}, which is not square")
            values[key] = sides.pop()
    return VitConfig(**values)


def _check_can_finetune(
    name: str, config: VitConfig, image_shape: tuple[int, ...], num_blocks: int
) -> None:
    """Refuses images that the model cannot cut into patches, and more blocks than it has."""
    height, width, channels = image_shape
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


@contextlib.contextmanager
def _refused_on_error(source: Source) -> Iterator[None]:
    """Turns a failure to read the model's files into a `UserError` that says what they must be."""
    try:
        yield
    except (OSError, ValueError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise UserError(
            f"Cannot use the model {source.name}: {str(error).rstrip('.')}. It needs the "
            f"{hub.CONFIG} and {hub.WEIGHTS} of a DINOv2 or a plain ViT, such as "
            "facebook/dinov2-small."
        ) from error
