"""Writes and reads `model.safetensors`: a classifier's weights, and all that is needed to use them.

A ResNet or a ViT is stored as a PyTorch state dict. A user's network keeps Flax's layouts.
A ViT's names get a prefix, since `transformers` would otherwise load it and give its head the class
token, where it was trained on the patches' mean.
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
from wscat_jax.models.classifier import AnyNetwork, Classifier, build_network, variable_shapes
from wscat_jax.models.custom_model import CustomNetwork
from wscat_jax.models.network import Variables
from wscat_jax.models.vit import Vit, VitConfig
from wscat_jax.utils import files, own_files
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.pixels import MODE_OF_CHANNELS

VIT_PREFIX = "mean_pooled."


def metadata(classifier: Classifier, *, normalises: bool = False) -> dict[str, str]:
    """Returns the text fields that describe a classifier in its file or in an export.

    Args:
        classifier: the model to describe.
        normalises: whether the file holds a graph that applies the mean and std itself.
    """
    network = classifier.network
    fields = {
        "format_version": str(files.FORMAT_VERSION),
        "architecture": files.public_name(network.architecture),
        "mean": json.dumps(network.mean),
        "std": json.dumps(network.std),
        "class_names": json.dumps(classifier.class_names),
        "image_shape": json.dumps(classifier.image_shape),
        "normalization": "in_graph" if normalises else "by_caller",
        "preprocessing": _describe_preprocessing(classifier, normalises),
    }
    if isinstance(network, Vit):
        fields["config"] = json.dumps(dataclasses.asdict(network.config))
    return fields


def _describe_preprocessing(classifier: Classifier, normalises: bool) -> str:
    """Returns the numbered steps by which `predict` prepares an image, in words.

    They are for a reader who has only the file's metadata.
    """
    height, width, channels = classifier.image_shape or ("H", "W", len(classifier.network.mean))
    mode = MODE_OF_CHANNELS.get(channels)
    if mode:
        steps = [
            "Turn the image upright by its EXIF orientation, and scale 16-bit values to 8 bits"
        ]
        if not mode.endswith("A"):
            steps.append("Put it on white if it has transparency")
        steps.append(f"Convert it to Pillow's mode {mode}")
    else:
        steps = [f"Take the {channels} channels in 8 bits, ordered and scaled as in training"]
    steps += [
        f"Stretch it to height {height} and width {width} with Pillow's bicubic filter, without "
        "cropping",
        "Divide by 255, to float32 in [0, 1]",
    ]
    if normalises:
        steps.append(
            f"Pass it as [batch, {height}, {width}, {channels}]. Do not apply mean and std, since "
            "the graph does"
        )
    else:
        steps.append("Subtract mean and divide by std, per channel")
    return " ".join(f"{number}. {step}." for number, step in enumerate(steps, 1))


def to_bytes(classifier: Classifier) -> bytes:
    """Returns the content of the classifier's file: its weights, their digest and the metadata."""
    if isinstance(classifier.network, CustomNetwork):
        flat = traverse_util.flatten_dict(classifier.variables, sep="/")
        weights = {path: np.array(value, np.float32, order="C") for path, value in flat.items()}
    else:
        prefix = VIT_PREFIX if isinstance(classifier.network, Vit) else ""
        tensors = state_dict.to_state_dict(classifier.variables)
        weights = {prefix + name: tensor for name, tensor in tensors.items()}
    digest = own_files.weights_digest(weights)
    return safetensors.numpy.save(weights, metadata(classifier) | {"digest": digest})


def is_export(path: Path) -> bool:
    """Returns whether wscat-jax wrote this file of weights, which then says how to use them."""
    if not path.is_file():
        return False
    stored = tensor_files.read_metadata(path)
    return "format_version" in stored and "architecture" in stored


def architecture(path: Path) -> str:
    """Returns the name of the stored model's architecture, without reading its weights."""
    return _read_metadata(path)["architecture"]


def image_shape(path: Path) -> tuple[int, ...]:
    """Returns the (H, W, C) that the stored model was trained on, or () if that is not known."""
    return _parse_tuple(_read_metadata(path)["image_shape"])


def class_names(path: Path) -> tuple[str, ...]:
    """Returns the stored model's class names, in the order of its logits."""
    return _parse_tuple(_read_metadata(path)["class_names"])


def read(path: Path) -> Classifier:
    """Returns the classifier in the file. For a user's network, this imports the user's factory."""
    stored = _read_metadata(path)
    weights = tensor_files.read(path)
    mean = _parse_tuple(stored["mean"])
    std = _parse_tuple(stored["std"])
    names = _parse_tuple(stored["class_names"])
    shape = _parse_tuple(stored["image_shape"])
    network: AnyNetwork
    if "config" in stored:  # Only a ViT has this field.
        config = VitConfig(**json.loads(stored["config"]))
        network = Vit(stored["architecture"], len(names), mean, std, config)
        weights = {name.removeprefix(VIT_PREFIX): tensor for name, tensor in weights.items()}
    else:
        network = build_network(stored["architecture"], len(names), (mean, std), shape)
    if isinstance(network, CustomNetwork):
        variables = _custom_variables(network, weights, path)
    else:
        variables = state_dict.from_state_dict(network, weights)
    return Classifier(network, variables, names, shape)


def _read_metadata(path: Path) -> dict[str, str]:
    """Returns the file's text fields, and refuses a format version that cannot be read."""
    stored = {"image_shape": "[]", **tensor_files.read_metadata(path)}
    files.check_version(stored.get("format_version"), path)
    return stored


def _parse_tuple(field: str) -> tuple[Any, ...]:
    """Returns the JSON list in a text field as a tuple."""
    return tuple(json.loads(field))


def _custom_variables(network: CustomNetwork, weights: Mapping[str, Any], path: Path) -> Variables:
    """Returns the stored weights as the variables of a user's network, unless its code has changed.

    A change shows as a weight that is missing on one side, or that has another shape.
    """
    state_dict.check_values(weights)
    template = variable_shapes(network)
    expected = traverse_util.flatten_dict(template, sep="/")
    for name in sorted({*expected, *weights}):
        expected_shape = expected[name].shape if name in expected else None
        stored_shape = weights[name].shape if name in weights else None
        if expected_shape != stored_shape:
            raise UserError(
                f"{network.architecture} is not the network that was trained: {name} is "
                f"{expected_shape or 'missing'} in it, and {stored_shape or 'missing'} in {path}."
            )

    def load_variable(keys: tuple[Any, ...], like: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.device_put(weights["/".join(keys)].astype(like.dtype))

    return dict(traverse_util.path_aware_map(load_variable, template))
