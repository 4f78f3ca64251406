"""A classifier that a user already has: one of Hugging Face, or whatever a factory returns."""

import functools
import inspect
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
from jax import Array
from jax.tree_util import Partial
from PIL import Image

from wscat_jax.models import hub, tensor_files
from wscat_jax.models.source import Kind, Source
from wscat_jax.models.torch_model import from_torch
from wscat_jax.utils import files, gpus, pixels, plugins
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
    is_stated: bool = False  # Whether the user has chosen it. A published one may be out of date.


class ExternalModel(NamedTuple):
    name: str
    logits_fn: Callable[[Array], Array]  # Of resized images in [0, 1]. It normalises them itself.
    normalisation: Normalisation
    resizing: Resizing | None  # Without one, it takes the images as they are.
    class_names: Sequence[str]  # Empty, if it does not state them.
    is_normalisation_stated: bool = False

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
    if source.config().get("problem_type") == "multi_label_classification":
        raise UserError(
            f"{name} is a multi-label model, so its largest logit is not its answer. Only a model "
            "that gives each image one class can be measured."
        )
    return (_from_timm if _is_timm(source) else _from_hugging_face)(source, normalisation)


def has_head(source: Source) -> bool:
    """Whether it is a Hugging Face classifier, and no bare encoder."""
    kinds = source.config().get("architectures") if source.is_pretrained else None
    return any("ImageClassification" in kind for kind in kinds or ()) or _is_timm(source)


def _is_timm(source: Source) -> bool:
    return source.is_pretrained and "pretrained_cfg" in source.config()


def load_if_classifier(
    source: Source, normalisation: Normalisation | None = None
) -> ExternalModel | None:
    """None for an encoder, or for a network that is yet to be trained."""
    if source.kind is not Kind.FACTORY:
        return load(source, normalisation) if has_head(source) else None
    factory = plugins.load("teacher.model", source.name)
    try:
        model = _build(source.name, factory) if _takes(factory, 0) else None
    except UserError:
        if not _takes(factory, 1):  # Else it is a network's, and needs the number of classes.
            raise
        return None
    is_network = not _takes(factory, 0) or isinstance(model, nn.Module)
    return None if is_network else _from_callable(source.name, model, normalisation)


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
    is_torch = any(kind.__module__ == "torch.nn.modules.module" for kind in type(model).__mro__)
    if timm and is_torch:
        timm = _with_channels(timm, model)
    normalisation = stated or ((timm["mean"], timm["std"]) if timm else NO_NORMALISATION)
    resizing = stretching(*shape) if shape else _timm_resizing(timm) if timm else None
    names = getattr(model, "class_names", None) or timm.get("label_names") or ()
    if is_torch:
        model = _on_best_device(model, normalisation)
    elif normalisation != NO_NORMALISATION:
        model = Partial(functools.partial(_normalised, model), *np.array(normalisation, np.float32))
    return ExternalModel(name, model, normalisation, resizing, names, bool(stated))


def _with_channels(config: dict[str, Any], module: Any) -> dict[str, Any]:
    """timm leaves its config as it is under `in_chans=1`, and its loader averages the channels."""
    first = next((layer for layer in module.modules() if hasattr(layer, "in_channels")), None)
    if getattr(first, "in_channels", None) != 1:
        return config
    averages = {key: (float(np.mean(config[key])),) for key in ("mean", "std")}
    return config | averages | {"input_size": (1, *config["input_size"][1:])}


def _from_timm(source: Source, stated: Normalisation | None) -> ExternalModel:
    with plugins.reported_as_user_error(
        f"Cannot load the timm model {source.name}", "It needs timm: pip install timm."
    ):
        import timm

        config = source.config()
        options = config.get("model_args", {}) | {"num_classes": config["num_classes"]}
        module = timm.create_model(config["architecture"], pretrained=False, **options)
    with plugins.reported_as_user_error(f"Cannot load the weights of {source.name}", ""):
        timm.models.load_checkpoint(module, str(source.file(hub.WEIGHTS)))
    module.pretrained_cfg = config["pretrained_cfg"] | {"label_names": config.get("label_names")}
    return _from_callable(files.public_name(source.absolute), module, stated)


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
    return from_torch(module.eval(), mean=mean, std=std)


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
        own, resizing, is_bgr = _split_processor(
            processor, getattr(module.config, "num_channels", 3)
        )
    if is_bgr:
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(1))
    logits_fn = _on_best_device(module, stated or own)
    name, names = files.public_name(source.absolute), source.class_names()
    names = names if len(names) > 1 else []  # One logit stands for two classes.
    return ExternalModel(name, logits_fn, stated or own, resizing, names, bool(stated))


def _split_processor(processor: Any, channels: int) -> tuple[Normalisation, Resizing, bool]:
    """Its normalisation, its resizing, and whether it turns RGB into BGR.

    Its outputs for black, white and red show these, whatever options make them up.
    """

    def as_processed(image: np.ndarray) -> np.ndarray:
        batch = processor(pixels.to_pil(image), return_tensors="pt")["pixel_values"]
        return np.moveaxis(batch[0].numpy(), 0, -1)

    def process(image: np.ndarray) -> np.ndarray:
        return as_processed(image)[..., :: -1 if is_bgr else 1]

    dark = np.zeros((256, 256, channels), np.uint8)
    red = dark + (255 * (np.arange(channels) == 0)).astype(np.uint8)
    is_bgr = bool((as_processed(red) - as_processed(dark)).sum(axis=(0, 1)).argmax())
    black, white = process(dark), process(dark + 255)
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
    return normalisation, Resizing(resize, channels, description), is_bgr


def stretching(height: int, width: int, channels: int) -> Resizing:
    resize = functools.partial(pixels.resize, size=(height, width))
    return Resizing(resize, channels, f"stretches the images to {height} x {width}", is_stated=True)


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
