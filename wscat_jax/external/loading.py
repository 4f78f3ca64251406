"""Loads an external model from a user's factory, or from the files of Hugging Face or timm.

Nothing here looks at the data. `entrance.load_checked` fits the model to the data and checks it.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
from jax import Array
from jax.tree_util import Partial

from wscat_jax.external.assumptions import Aspect, Normalisation
from wscat_jax.models import hub, processor, resizing, tensor_files
from wscat_jax.models.classifier import Classifier
from wscat_jax.models.resizing import Resizing
from wscat_jax.models.source import Kind, Source
from wscat_jax.models.torch_model import from_torch
from wscat_jax.runtime import gpus
from wscat_jax.utils import files, plugins
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.logit_names import by_logit
from wscat_jax.utils.pixels import MAX_PICTURE_CHANNELS

NO_NORMALISATION = (0.0,), (1.0,)
FACTORY_CONTRACT = (
    "package.module:factory must take no arguments, and return a PyTorch module or a JAX function "
    "from images to logits."
)
HUGGING_FACE_ADVICE = (
    "Give the name of an image classifier on Hugging Face, or a folder to which both the model "
    "and its image processor were saved with save_pretrained. No code in a folder is run, so a "
    "model that needs its own goes by package.module:factory."
)


class ExternalModel(NamedTuple):
    """A classifier that was trained elsewhere, and all that is known about how to use it.

    Attributes:
        name: the model's name in messages and results.
        logits_fn: takes resized images in [0, 1], and normalises them itself. Until
            `logits.with_logits` has converted it, its output may have any form.
        normalisation: the mean and std that `logits_fn` applies.
        resizing: brings an image to the model's size. If it is None, images are not resized.
        class_names: the class of each logit. It is empty if the model names no classes.
        declared: which of the classes, the size and the normalisation the model itself gives.
        is_torch: whether PyTorch runs the model.
    """

    name: str
    logits_fn: Callable[[Array], Array]
    normalisation: Normalisation
    resizing: Resizing | None
    class_names: Sequence[str]
    declared: frozenset[Aspect]
    is_torch: bool

    def describe(self) -> str:
        """Returns sentences that say how an image is resized and normalised for the model."""
        sizing = self.resizing.description if self.resizing else "does not resize the images"
        return (
            f"{self.name} {sizing}. Epsilon applies to those pixels, in [0, 1]. They are then "
            f"normalised with {describe_normalisation(self.normalisation)}."
        )


def describe_normalisation(normalisation: Normalisation) -> str:
    """Returns a normalisation in words, such as "mean 0.5, 0.4 and std 0.25, 0.2"."""
    mean, std = normalisation
    means = ", ".join(f"{value:.4g}" for value in mean)
    stds = ", ".join(f"{value:.4g}" for value in std)
    return f"mean {means} and std {stds}"


def load(source: Source, stated_normalisation: Normalisation | None = None) -> ExternalModel:
    """Returns the model of a factory, of timm or of Hugging Face, and refuses any other source.

    Args:
        source: where the model comes from.
        stated_normalisation: the user's mean and std, which replace the model's own.
    """
    name = source.name
    if source.kind is Kind.FACTORY:
        built = _call_factory(name, plugins.load("model", name))
        return _from_callable(name, built, stated_normalisation)
    tensor_files.refuse_onnx(Path(name))
    if source.kind is Kind.WEIGHTS_FILE:
        raise UserError(
            f"{name} is a file, and weights alone do not say what their network is. Give the "
            "folder of a Hugging Face model, or --checkpoint for a WideResNet or a CIFAR ResNet, "
            f"or else a factory that loads the file. {FACTORY_CONTRACT}"
        )
    if source.kind is Kind.RUN:
        raise UserError(f"{name} is a run of wscat-jax. Give it as --workdir, without --model.")
    if source.config().get("problem_type") == "multi_label_classification":
        raise UserError(
            f"{name} is a multi-label model, so its largest logit is not its answer. Only a model "
            "that gives each image one class can be measured."
        )
    if _is_timm(source):
        return _from_timm(source, stated_normalisation)
    return _from_hugging_face(source, stated_normalisation)


def load_if_classifier(
    source: Source, stated_normalisation: Normalisation | None = None
) -> ExternalModel | None:
    """Returns the model that `teacher.model` names if it is a trained classifier, or else None.

    The result is None for a bare encoder, and for a network that is yet to be trained. The factory
    of such a network takes the number of classes, and returns a Flax module.
    """
    if source.kind is not Kind.FACTORY:
        return load(source, stated_normalisation) if has_head(source) else None
    factory = plugins.load("teacher.model", source.name)
    if not plugins.accepts_arguments(factory, count=0):
        return None
    try:
        built = _call_factory(source.name, factory)
    except UserError:
        if plugins.accepts_arguments(factory, count=1):  # It needs the number of classes.
            return None
        raise
    if isinstance(built, nn.Module):
        return None
    return _from_callable(source.name, built, stated_normalisation)


def has_head(source: Source) -> bool:
    """Returns whether the source is a classifier of Hugging Face or timm, and no bare encoder."""
    if not source.is_pretrained:
        return False
    architectures = source.config().get("architectures") or ()
    return any("ImageClassification" in name for name in architectures) or _is_timm(source)


def _is_timm(source: Source) -> bool:
    """Returns whether the source's files were saved by timm."""
    return source.is_pretrained and "pretrained_cfg" in source.config()


def _call_factory(name: str, factory: Callable[[], Any]) -> Any:
    """Returns what the user's factory builds, and reports any failure as a `UserError`."""
    with plugins.reported_as_user_error(f"Cannot build the model {name}", FACTORY_CONTRACT):
        return factory()


def _from_callable(
    name: str, model: Any, stated_normalisation: Normalisation | None
) -> ExternalModel:
    """Returns a PyTorch module or a JAX function as an external model, going by its attributes.

    The attributes are `class_names`, `image_shape`, `normalises_input` and timm's `pretrained_cfg`.
    A timm module keeps the `pretrained_cfg` of its architecture whatever it is later trained on. So
    the size and normalisation from there are used, but count as guesses.
    """
    if not callable(model):
        raise UserError(f"{name} returns a {type(model).__name__}. {FACTORY_CONTRACT}")
    is_torch = _is_torch_module(model)
    timm_config = getattr(model, "pretrained_cfg", None) or {}
    if timm_config and is_torch:
        timm_config = _adapt_to_one_channel(timm_config, model)
    image_shape = _declared_image_shape(name, model)
    normalises_itself = isinstance(model, Classifier) or getattr(model, "normalises_input", False)
    class_names = by_logit(
        getattr(model, "class_names", None), f"The attribute class_names of {name}"
    )
    if not class_names:
        class_names = by_logit(timm_config.get("label_names"), f"label_names of {name}")

    declared = set()
    if class_names:
        declared.add(Aspect.CLASSES)
    if image_shape:
        declared.add(Aspect.SIZE)
    if normalises_itself:
        declared.add(Aspect.NORMALISATION)

    normalisation: Normalisation = NO_NORMALISATION
    if timm_config and not normalises_itself:
        normalisation = timm_config["mean"], timm_config["std"]
    normalisation = stated_normalisation or normalisation
    own_resizing = resizing.of_timm(timm_config) if timm_config else None
    if image_shape:
        own_resizing = resizing.stretching(*image_shape)
    wrap = _wrap_torch_module if is_torch else _wrap_jax_function
    return ExternalModel(
        name=name,
        logits_fn=wrap(model, normalisation),
        normalisation=normalisation,
        resizing=own_resizing,
        class_names=class_names,
        declared=frozenset(declared),
        is_torch=is_torch,
    )


def _is_torch_module(model: Any) -> bool:
    """Returns whether the model is a `torch.nn.Module`, without importing PyTorch."""
    return any(base.__module__ == "torch.nn.modules.module" for base in type(model).__mro__)


def _declared_image_shape(name: str, model: Any) -> tuple[int, ...]:
    """Returns the model's attribute `image_shape`, or () without one. It must be (H, W, C)."""
    attribute = getattr(model, "image_shape", None)
    if attribute is None:
        return ()
    sizes = np.array(attribute, object).ravel().tolist()
    are_positive = all(isinstance(size, int | np.integer) and size > 0 for size in sizes)
    is_image = len(sizes) == 3 and are_positive
    if sizes and (not is_image or sizes[0] <= MAX_PICTURE_CHANNELS < sizes[-1]):
        raise UserError(
            f"The attribute image_shape of {name} is {attribute!r}, but must be (H, W, C), with "
            "the channels last, also for PyTorch."
        )
    return tuple(int(size) for size in sizes)


def _adapt_to_one_channel(timm_config: dict[str, Any], module: Any) -> dict[str, Any]:
    """Returns timm's config for grey images if the module takes one channel, or else unchanged.

    Under `in_chans=1`, timm leaves its config as it is, and its data loader averages the mean and
    the std over the channels.
    """
    convolutions = (layer for layer in module.modules() if hasattr(layer, "in_channels"))
    first_convolution = next(convolutions, None)
    if first_convolution is None or first_convolution.in_channels != 1:
        return timm_config
    return timm_config | {
        "mean": (float(np.mean(timm_config["mean"])),),
        "std": (float(np.mean(timm_config["std"])),),
        "input_size": (1, *timm_config["input_size"][1:]),
    }


def _wrap_jax_function(
    model: Callable[[Array], Array], normalisation: Normalisation
) -> Callable[[Array], Array]:
    """Returns a function that normalises images and then calls the model.

    The mean and std are its pytree leaves. With nothing to normalise, it is the model itself.
    """
    if normalisation == NO_NORMALISATION:
        return model
    mean, std = np.array(normalisation, np.float32)
    return Partial(functools.partial(_normalised, model), mean, std)


def _normalised(
    model: Callable[..., Array], mean: Array, std: Array, images: Array, *key: Array
) -> Array:
    """Returns the model's output for the images, once normalised. A random one also gets a key."""
    return model((images - mean) / std, *key)


def _wrap_torch_module(module: Any, normalisation: Normalisation) -> Callable[[Array], Array]:
    """Moves a PyTorch module to a GPU if there is one, and returns it as a normalising function."""
    import torch

    mean, std = normalisation
    if torch.cuda.is_available():
        gpus.allocate_on_demand()
        module = module.cuda(gpus.first_of_process())
    else:
        gpus.warn_if_unused("PyTorch", "Install its build for CUDA 13.")
    return from_torch(module, mean=mean, std=std)


def _from_timm(source: Source, stated_normalisation: Normalisation | None) -> ExternalModel:
    """Loads a model that timm has saved.

    Its config describes these very weights, so its size and normalisation count as declared.
    """
    failure = f"Cannot load the timm model {source.name}"
    with plugins.reported_as_user_error(failure, "It needs timm: pip install timm."):
        import timm

    config = source.config()
    pretrained_cfg = config["pretrained_cfg"]
    model_args = config.get("model_args") or {}
    with plugins.reported_as_user_error(failure, ""):
        channels, *sides = pretrained_cfg["input_size"]
        height, width = np.broadcast_to(model_args.get("img_size") or sides, 2).tolist()
        size_config = {"input_size": (channels, height, width)}
        module = timm.create_model(
            config["architecture"],
            pretrained=False,
            pretrained_cfg_overlay=size_config,  # A network of a fixed size, as a ViT is, needs it.
            **(model_args | {"num_classes": config["num_classes"]}),
        )
        timm.models.load_checkpoint(module, str(source.file(hub.WEIGHTS)))
    class_names = config.get("label_names") or pretrained_cfg.get("label_names")
    module.pretrained_cfg = pretrained_cfg | size_config | {"label_names": class_names}
    model = _from_callable(files.public_name(source.absolute), module, stated_normalisation)
    return model._replace(declared=model.declared | {Aspect.SIZE, Aspect.NORMALISATION})


def _from_hugging_face(source: Source, stated_normalisation: Normalisation | None) -> ExternalModel:
    """Loads a classifier of `transformers`, with the preprocessing of its image processor."""
    try:
        import torch
        import transformers
    except ImportError as error:
        raise UserError(
            f"{source.name} needs the `torch` extra: pip install '.[torch]'."
        ) from error
    revision = source.commit()
    class_names = source.class_names()
    config = source.config()
    head_options = {}
    if not config.get("id2label") and "num_labels" not in config:
        head_options["num_labels"] = len(class_names)  # Else the head would be for two classes.

    failure = f"Cannot load the model {source.name}"
    with plugins.reported_as_user_error(failure, HUGGING_FACE_ADVICE):
        image_processor = transformers.AutoImageProcessor.from_pretrained(
            source.absolute, revision=revision, trust_remote_code=False
        )
        module, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
            source.absolute,
            revision=revision,
            trust_remote_code=False,
            dtype=torch.float32,
            output_loading_info=True,
            **head_options,
        )
        if loading_info["missing_keys"]:
            raise ValueError(f"it has no weights for {min(loading_info['missing_keys'])}")
        channels = getattr(module.config, "num_channels", 3)
        preprocessing = processor.measure(image_processor, channels)
    if preprocessing.is_bgr:
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(1))

    declared = {Aspect.SIZE, Aspect.NORMALISATION}
    are_placeholders = class_names == [str(number) for number in range(len(class_names))]
    if are_placeholders or len(class_names) == 1:  # A single logit stands for two classes.
        class_names = []
    else:
        declared.add(Aspect.CLASSES)
    normalisation = stated_normalisation or preprocessing.normalisation
    return ExternalModel(
        name=files.public_name(source.absolute),
        logits_fn=_wrap_torch_module(module, normalisation),
        normalisation=normalisation,
        resizing=preprocessing.resizing,
        class_names=class_names,
        declared=frozenset(declared),
        is_torch=True,
    )
