"""`model.safetensors`: a classifier's weights, and all else that is needed to use them.

A ResNet or a ViT is stored as a PyTorch state dict. A user's network keeps Flax's layouts.
A ViT's names get a prefix, since `transformers` would load it and give its head another token.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

from wscat_jax.models import state_dict, tensor_files
from wscat_jax.models.classifier import AnyNetwork, Classifier, build_network, shapes_of
from wscat_jax.models.custom_model import CustomNetwork
from wscat_jax.models.network import Variables
from wscat_jax.models.vit import Vit, VitConfig
from wscat_jax.utils import files, own_files
from wscat_jax.utils.errors import UserError

VIT_PREFIX = "mean_pooled."


def metadata(classifier: Classifier, *, normalises: bool = False) -> dict[str, str]:
    """`normalises` is whether the file's own graph applies `mean` and `std`."""
    network = classifier.network
    fields = {
        "format_version": str(files.FORMAT_VERSION),
        "architecture": files.public_name(network.architecture),
        "mean": json.dumps(network.mean),
        "std": json.dumps(network.std),
        "class_names": json.dumps(classifier.class_names),
        "image_shape": json.dumps(classifier.image_shape),
        "normalization": "in_graph" if normalises else "by_caller",
        "preprocessing": _preprocessing(classifier, normalises),
    }
    if isinstance(network, Vit):
        fields["config"] = json.dumps(dataclasses.asdict(network.config))
    return fields


def _preprocessing(classifier: Classifier, normalises: bool) -> str:
    """All that `predict` does to a file, for one who has only this metadata."""
    height, width, channels = classifier.image_shape or ("H", "W", len(classifier.network.mean))
    steps = [
        "Turn the image upright by its EXIF orientation, and scale 16-bit values to 8 bits",
        *(["Put it on white if it has transparency"] if channels % 2 else []),
        f"Convert it to Pillow's mode {('L', 'LA', 'RGB', 'RGBA')[channels - 1]}",
        f"Stretch it to height {height} and width {width} with Pillow's bicubic filter, without "
        "cropping",
        "Divide by 255, to float32 in [0, 1]",
        f"Pass it as [batch, {height}, {width}, {channels}]. Do not apply mean and std, since the "
        "graph does"
        if normalises
        else "Subtract mean and divide by std, per channel",
    ]
    return " ".join(f"{number}. {step}." for number, step in enumerate(steps, 1))


def to_bytes(classifier: Classifier) -> bytes:
    if isinstance(classifier.network, CustomNetwork):
        flat = traverse_util.flatten_dict(classifier.variables, sep="/")
        weights = {path: np.array(value, np.float32, order="C") for path, value in flat.items()}
    else:
        prefix = VIT_PREFIX * isinstance(classifier.network, Vit)
        weights = {prefix + k: v for k, v in state_dict.to_state_dict(classifier.variables).items()}
    digest = own_files.weights_digest(weights)
    return safetensors.numpy.save(weights, metadata(classifier) | {"digest": digest})


def is_export(path: Path) -> bool:
    """Says whether wscat-jax wrote these weights, so that they state all that they need."""
    stored = tensor_files.read_metadata(path) if path.is_file() else {}
    return {"format_version", "architecture"} <= set(stored)


def architecture(path: Path) -> str:
    return _read_metadata(path)["architecture"]


def image_shape(path: Path) -> tuple[int, ...]:
    return tuple(json.loads(_read_metadata(path)["image_shape"]))


def class_names(path: Path) -> tuple[str, ...]:
    return tuple(json.loads(_read_metadata(path)["class_names"]))


def _read_metadata(path: Path) -> dict[str, str]:
    stored = {"image_shape": "[]", **tensor_files.read_metadata(path)}
    files.check_version(stored.get("format_version"), path)
    return stored


def read(path: Path) -> Classifier:
    stored, weights = _read_metadata(path), tensor_files.read(path)
    keys = ("mean", "std", "class_names", "image_shape")
    mean, std, names, shape = (tuple(json.loads(stored[key])) for key in keys)
    name = stored["architecture"]
    network: AnyNetwork
    if "config" in stored:
        network = Vit(name, len(names), mean, std, VitConfig(**json.loads(stored["config"])))
        weights = {key.removeprefix(VIT_PREFIX): value for key, value in weights.items()}
    else:
        network = build_network(name, len(names), (mean, std), shape)
    if isinstance(network, CustomNetwork):
        return Classifier(network, _custom_variables(network, weights, path), names, shape)
    return Classifier(network, state_dict.from_state_dict(network, weights), names, shape)


def _custom_variables(network: CustomNetwork, weights: Mapping[str, Any], path: Path) -> Variables:
    state_dict.check_values(weights)
    template = shapes_of(network)
    wanted = traverse_util.flatten_dict(template, sep="/")
    for name in sorted({*wanted, *weights}):
        built, stored = (
            tensors[name].shape if name in tensors else None for tensors in (wanted, weights)
        )
        if built != stored:
            raise UserError(
                f"{network.architecture} is not the network that was trained: {name} is "
                f"{built or 'missing'} in it, and {stored or 'missing'} in {path}."
            )

    def convert(at: tuple[Any, ...], like: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.device_put(weights["/".join(at)].astype(like.dtype))

    return dict(traverse_util.path_aware_map(convert, template))
