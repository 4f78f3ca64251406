"""A classifier that a user already has: one of Hugging Face, or whatever a factory returns."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
from jax import Array
from jax.tree_util import Partial

from wscat_jax.models import hub, processor, resizing, tensor_files
from wscat_jax.models.classifier import Classifier
from wscat_jax.models.resizing import Resizing
from wscat_jax.models.source import Kind, Source
from wscat_jax.models.torch_model import from_torch
from wscat_jax.runtime import gpus
from wscat_jax.utils import files, plugins
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.logit_names import by_logit

Normalisation = tuple[Sequence[float], Sequence[float]]  # Each channel's mean and std.

NO_NORMALISATION = (0.0,), (1.0,)
FACTORY = (
    "package.module:factory must take no arguments, and return a PyTorch module or a JAX function "
    "from images to logits."
)


class ExternalModel(NamedTuple):
    """A classifier from elsewhere, and all that is known of how to use it.

    Attributes:
        name: as messages and results call it.
        logits_fn: takes resized images in [0, 1], and normalises them itself.
        normalisation: the one that `logits_fn` applies.
        resizing: None, if it takes the images as they are.
        class_names: by logit. They are empty if it names none.
        declared: those of "classes", "size" and "normalisation" that the model itself gives.
        is_torch: whether PyTorch runs it.
    """

    name: str
    logits_fn: Callable[[Array], Array]
    normalisation: Normalisation
    resizing: Resizing | None
    class_names: Sequence[str]
    declared: frozenset[str]
    is_torch: bool

    def describe(self) -> str:
        """Says in words how an image reaches the model."""
        sizing = self.resizing.description if self.resizing else "does not resize the images"
        mean, std = (", ".join(map("{:.4g}".format, part)) for part in self.normalisation)
        return (
            f"{self.name} {sizing}. Epsilon applies to those pixels, in [0, 1]. They are then "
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
    """Reads what a factory has returned, by its attributes.

    A timm module keeps the `pretrained_cfg` of its architecture whatever it is later trained on.
    So that is a guess, and only the other attributes declare anything.
    """
    if not callable(model):
        raise UserError(f"{name} returns a {type(model).__name__}. {FACTORY}")
    is_torch = any(kind.__module__ == "torch.nn.modules.module" for kind in type(model).__mro__)
    timm = getattr(model, "pretrained_cfg", None) or {}
    if timm and is_torch:
        timm = _with_channels(timm, model)
    shape = _image_shape(name, model)
    normalises = isinstance(model, Classifier) or getattr(model, "normalises_input", False)
    names = by_logit(getattr(model, "class_names", None), f"The attribute class_names of {name}")
    names = names or by_logit(timm.get("label_names"), f"label_names of {name}")
    known = {"classes": names, "size": shape, "normalisation": normalises}
    declared = frozenset(part for part, value in known.items() if value)

    normalisation = (timm["mean"], timm["std"]) if timm and not normalises else NO_NORMALISATION
    normalisation = stated or normalisation
    own_resizing = resizing.of_timm(timm) if timm else None
    if shape:
        own_resizing = resizing.stretching(*shape)
    if is_torch:
        model = _on_best_device(model, normalisation)
    elif normalisation != NO_NORMALISATION:
        model = Partial(functools.partial(_normalised, model), *np.array(normalisation, np.float32))
    return ExternalModel(name, model, normalisation, own_resizing, names, declared, is_torch)


def _image_shape(name: str, model: Any) -> tuple[int, ...]:
    """Returns a model's attribute `image_shape`, which is empty if it has none."""
    given = getattr(model, "image_shape", None)
    shape = np.array(() if given is None else given, object).ravel().tolist()
    are_sides = all(isinstance(side, int | np.integer) and side > 0 for side in shape)
    if shape and not (len(shape) == 3 and are_sides and shape[-1] <= 4):
        raise UserError(
            f"The attribute image_shape of {name} is {given!r}, but must be (H, W, C), with 1 to 4 "
            "channels last, also for PyTorch."
        )
    return tuple(map(int, shape))


def _with_channels(config: dict[str, Any], module: Any) -> dict[str, Any]:
    """timm leaves its config as it is under `in_chans=1`, and its loader averages the channels."""
    first = next((layer for layer in module.modules() if hasattr(layer, "in_channels")), None)
    if getattr(first, "in_channels", None) != 1:
        return config
    averages = {key: (float(np.mean(config[key])),) for key in ("mean", "std")}
    return config | averages | {"input_size": (1, *config["input_size"][1:])}


def _from_timm(source: Source, stated: Normalisation | None) -> ExternalModel:
    """Loads a model that timm has saved. Its config describes these very weights."""
    with plugins.reported_as_user_error(
        f"Cannot load the timm model {source.name}", "It needs timm: pip install timm."
    ):
        import timm

    config = source.config()
    pretrained_cfg, options = config["pretrained_cfg"], config.get("model_args") or {}
    with plugins.reported_as_user_error(f"Cannot load the timm model {source.name}", ""):
        channels, *sides = pretrained_cfg["input_size"]
        sides = np.broadcast_to(options.get("img_size") or sides, 2).tolist()
        size = {"input_size": (channels, *sides)}
        module = timm.create_model(
            config["architecture"],
            pretrained=False,
            pretrained_cfg_overlay=size,  # A network of a fixed size, such as a ViT, needs it.
            **options | {"num_classes": config["num_classes"]},
        )
        timm.models.load_checkpoint(module, str(source.file(hub.WEIGHTS)))
    names = config.get("label_names") or pretrained_cfg.get("label_names")
    module.pretrained_cfg = pretrained_cfg | size | {"label_names": names}
    model = _from_callable(files.public_name(source.absolute), module, stated)
    return model._replace(declared=model.declared | {"size", "normalisation"})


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
    names, config = source.class_names(), source.config()
    # Without `id2label` or `num_labels`, `transformers` would build a head for two classes.
    count = {} if config.get("id2label") or "num_labels" in config else {"num_labels": len(names)}
    with plugins.reported_as_user_error(
        f"Cannot load the model {name}",
        "Give the name of an image classifier on Hugging Face, or a folder to which both the model "
        "and its image processor were saved with save_pretrained. No code in a folder is run, so a "
        "model that needs its own goes by package.module:factory.",
    ):
        image_processor = transformers.AutoImageProcessor.from_pretrained(
            source.absolute, **options
        )
        module, loading = transformers.AutoModelForImageClassification.from_pretrained(
            source.absolute, dtype=torch.float32, output_loading_info=True, **options, **count
        )
        if loading["missing_keys"]:
            raise ValueError(f"it has no weights for {min(loading['missing_keys'])}")
        channels = getattr(module.config, "num_channels", 3)
        own, own_resizing, is_bgr = processor.split(image_processor, channels)
    if is_bgr:
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(1))
    declared = {"size", "normalisation"}
    if names == [str(number) for number in range(len(names))] or len(names) == 1:
        names = []  # They are placeholders, or a single logit stands for two classes.
    else:
        declared.add("classes")
    return ExternalModel(
        name=files.public_name(source.absolute),
        logits_fn=_on_best_device(module, stated or own),
        normalisation=stated or own,
        resizing=own_resizing,
        class_names=names,
        declared=frozenset(declared),
        is_torch=True,
    )
