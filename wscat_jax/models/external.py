"""A classifier that a user already has: one of Hugging Face, or whatever a factory returns."""

import functools
import inspect
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial
from PIL import Image

from wscat_jax.models import tensor_files
from wscat_jax.models.source import Kind, Source
from wscat_jax.models.torch_model import from_torch
from wscat_jax.utils import gpus, pixels, plugins
from wscat_jax.utils.errors import UserError

Normalisation = tuple[Sequence[float], Sequence[float]]  # Each channel's mean and std.

NO_NORMALISATION = (0.0,), (1.0,)
FACTORY = (
    "package.module:factory must take no arguments, and return a PyTorch module or a JAX function "
    "from images to logits."
)
SIZE_KEYS = ("size", "crop_size", "crop_pct", "resample")  # Of a Hugging Face image processor.


class Resizing(NamedTuple):
    """How a model brings a uint8 image [H, W, C] of any size to the size that it takes."""

    apply: Callable[[np.ndarray], np.ndarray]
    channels: int
    description: str


class ExternalModel(NamedTuple):
    name: str
    logits_fn: Callable[[Array], Array]  # Of resized images in [0, 1]. It normalises them itself.
    normalisation: Normalisation
    resizing: Resizing | None  # Without one, it takes the images as they are.
    own_class_names: Sequence[str]  # Empty, if it does not state them.

    def class_names(self, image_shape: tuple[int, ...]) -> tuple[str, ...]:
        """Also tries the model on images of that shape."""
        with plugins.reported_as_user_error(
            f"{self.name} fails on images of shape {image_shape}",
            "Give it an attribute image_shape = (H, W, C), which images are then resized to.",
        ):
            images = jax.ShapeDtypeStruct((2, *image_shape), np.float32)
            _, count = jax.eval_shape(lambda x: self.logits_fn(x), images).shape
        return tuple(map(str, self.own_class_names or range(count)))

    def describe(self) -> str:
        resizing = self.resizing.description if self.resizing else "does not resize the images"
        mean, std = (", ".join(map("{:.4g}".format, part)) for part in self.normalisation)
        return (
            f"{self.name} {resizing}. Epsilon applies to those pixels, in [0, 1]. They are then "
            f"normalised with mean {mean} and std {std}."
        )


def load(source: Source, normalisation: Normalisation | None = None) -> ExternalModel:
    """A `normalisation` that the user states replaces the model's own."""
    name = source.name
    if source.kind is Kind.FACTORY:
        return _from_callable(name, _build(name, plugins.load("model", name)), normalisation)
    tensor_files.refuse_onnx(Path(name))
    if source.kind is Kind.WEIGHTS_FILE:
        raise UserError(
            f"{name} is a file, and weights alone do not say what their network is. Give the "
            "folder of a Hugging Face model, or --checkpoint for a WideResNet or a CIFAR ResNet, "
            f"or else a factory that loads the file. {FACTORY}"
        )
    if source.kind is Kind.RUN:
        raise UserError(f"{name} is a run of wscat-jax. Give it as --workdir, without --model.")
    return _from_hugging_face(source, normalisation)


def has_head(source: Source) -> bool:
    """Whether it is a Hugging Face classifier, and no bare encoder."""
    kinds = source.config().get("architectures") if source.is_pretrained else None
    return any("ImageClassification" in kind for kind in kinds or ())


def load_if_classifier(source: Source) -> ExternalModel | None:
    """None for an encoder, or for a network that is yet to be trained."""
    if source.kind is not Kind.FACTORY:
        return load(source) if has_head(source) else None
    factory = plugins.load("teacher.model", source.name)
    try:
        model = _build(source.name, factory) if _takes(factory, 0) else None
    except UserError:
        if not _takes(factory, 1):  # Else it is a network's, and needs the number of classes.
            raise
        return None
    is_network = not _takes(factory, 0) or isinstance(model, nn.Module)
    return None if is_network else _from_callable(source.name, model, None)


def _takes(function: Any, num_arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(num_arguments))
    except (TypeError, ValueError):
        return False
    return True


def _build(name: str, factory: Callable[[], Any]) -> Any:
    with plugins.reported_as_user_error(f"Cannot build the model {name}", FACTORY):
        return factory()


def _from_callable(name: str, model: Any, stated: Normalisation | None) -> ExternalModel:
    if not callable(model):
        raise UserError(f"{name} returns a {type(model).__name__}. {FACTORY}")
    timm, shape = getattr(model, "pretrained_cfg", {}), getattr(model, "image_shape", ())
    normalisation = stated or ((timm["mean"], timm["std"]) if timm else NO_NORMALISATION)
    resizing = _stretching(*shape) if shape else _timm_resizing(timm) if timm else None
    names = getattr(model, "class_names", None) or timm.get("label_names") or ()
    if any(kind.__module__ == "torch.nn.modules.module" for kind in type(model).__mro__):
        model = _on_best_device(model, normalisation)
    elif normalisation != NO_NORMALISATION:
        model = Partial(functools.partial(_normalised, model), *np.array(normalisation, np.float32))
    return ExternalModel(name, model, normalisation, resizing, names)


def _normalised(model: Callable[[Array], Array], mean: Array, std: Array, images: Array) -> Array:
    return model((images - mean) / std)


def _on_best_device(module: Any, normalisation: Normalisation) -> Any:
    import torch

    mean, std = normalisation
    if torch.cuda.is_available():
        gpus.allocate_on_demand()
        module = module.cuda(gpus.first())
    else:
        gpus.warn_if_unused("PyTorch", "Install its build for CUDA 13.")
    return from_torch(module, mean=mean, std=std)


def _from_hugging_face(source: Source, stated: Normalisation | None) -> ExternalModel:
    name = source.name
    try:
        import torch
        import transformers
    except ImportError as error:
        raise UserError(f"{name} needs the `torch` extra: pip install '.[torch]'.") from error
    options = {"revision": source.commit(), "trust_remote_code": False}
    with plugins.reported_as_user_error(
        f"Cannot load the model {name}",
        "Give the name of an image classifier on Hugging Face, or a folder to which both the model "
        "and its image processor were saved with save_pretrained. No code in a folder is run, so a "
        "model that needs its own goes by package.module:factory.",
    ):
        processor = transformers.AutoImageProcessor.from_pretrained(source.absolute, **options)
        module, loading = transformers.AutoModelForImageClassification.from_pretrained(
            source.absolute, dtype=torch.float32, output_loading_info=True, **options
        )
        if loading["missing_keys"]:
            raise ValueError(f"it has no weights for {min(loading['missing_keys'])}")
        own, resizing = _split_processor(processor)
    logits_fn = _on_best_device(module, stated or own)
    return ExternalModel(name, logits_fn, stated or own, resizing, source.class_names())


def _split_processor(processor: Any) -> tuple[Normalisation, Resizing]:
    """Its outputs for black and for white show its normalisation, whatever options make it up."""

    def process(image: np.ndarray) -> np.ndarray:
        batch = processor(Image.fromarray(image), return_tensors="pt")["pixel_values"]
        return np.moveaxis(batch[0].numpy(), 0, -1)

    black, white = (process(np.full((256, 256, 3), level, np.uint8)) for level in (0, 255))
    height, width, _ = black.shape
    low, high = (image[height // 2, width // 2].astype(float) for image in (black, white))

    def resize(image: np.ndarray) -> np.ndarray:
        return np.rint(255 * (process(image) - low) / (high - low)).clip(0, 255).astype(np.uint8)

    options = json.loads(processor.to_json_string())
    stated = ", ".join(f"{key} {options[key]}" for key in SIZE_KEYS if options.get(key))
    description = (
        f"brings the images to {height} x {width} with its {type(processor).__name__} ({stated})"
    )
    normalisation = (-low / (high - low)).tolist(), (1 / (high - low)).tolist()
    return normalisation, Resizing(resize, 3, description)


def _stretching(height: int, width: int, channels: int) -> Resizing:
    resize = functools.partial(pixels.resize, size=(height, width))
    return Resizing(resize, channels, f"stretches the images to {height} x {width}")


def _timm_resizing(config: dict[str, Any]) -> Resizing:
    """As timm evaluates: the shorter side is resized, and the centre is cut out."""
    channels, height, width = config["input_size"]
    fraction, method = config.get("crop_pct", 0.875), config.get("interpolation", "bicubic")
    outer = math.floor(width / fraction), math.floor(height / fraction)

    def resize(image: np.ndarray) -> np.ndarray:
        picture, size = pixels.to_pil(image), outer
        if config.get("crop_mode") != "squash":
            scale = max(new / old for new, old in zip(outer, picture.size, strict=True))
            size = int(picture.width * scale + 1e-9), int(picture.height * scale + 1e-9)
        left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
        resized = picture.resize(size, Image.Resampling[method.upper()])
        return np.atleast_3d(np.asarray(resized.crop((left, top, left + width, top + height))))

    description = (
        f"resizes the images to {outer[1]} pixels ({method}), and cuts out {height} x {width}"
    )
    return Resizing(resize, channels, description)
