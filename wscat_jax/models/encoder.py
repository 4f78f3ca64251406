"""A pretrained encoder, from a local folder or from the Hugging Face hub."""

import dataclasses
import json
from pathlib import Path

import safetensors.flax
from flax import struct
from jax import Array

from wscat_jax.models import dinov2
from wscat_jax.models.network import Variables
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError

FILES = ("config.json", "model.safetensors")


@struct.dataclass(eq=False)
class Encoder:
    """Maps RGB images in [0, 1] to features [B, D]. Its weights are its pytree leaves."""

    network: dinov2.Dinov2 = struct.field(pytree_node=False)
    variables: Variables

    def __call__(self, images: Array) -> Array:
        return self.network.apply(self.variables, images)  # type: ignore[return-value]


def load(name: str) -> Encoder:
    """`name` is a folder, or else a model on the hub, which is downloaded once."""
    folder = files.user_path(name)
    folder = folder if folder.is_dir() else _download(name)
    config_file, weights = (folder / file for file in FILES)
    try:
        model_config = json.loads(config_file.read_bytes())
        if model_config.get("model_type") != "dinov2":
            raise UserError(f"it is a {model_config.get('model_type')}, and not a dinov2")
        fields = {field.name for field in dataclasses.fields(dinov2.Dinov2)} - {"name", "parent"}
        network = dinov2.Dinov2(**{key: model_config[key] for key in fields & set(model_config)})
        variables = dinov2.from_state_dict(network, safetensors.flax.load_file(weights))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(
            f"Cannot use {name} as teacher.model: {error}. It needs the {' and '.join(FILES)} of a "
            "DINOv2, such as facebook/dinov2-small."
        ) from error
    return Encoder(network, variables)


def _download(name: str) -> Path:
    import huggingface_hub  # Only this teacher needs it.

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(FILES)))
    except (OSError, ValueError) as error:
        raise UserError(
            f"teacher.model is {name}, which is no folder, is not cached, and cannot be downloaded "
            f"({type(error).__name__}). Where there is a network, run `hf download {name} "
            f"{' '.join(FILES)} --local-dir DIR`. Then give --config.teacher.model=DIR."
        ) from error
