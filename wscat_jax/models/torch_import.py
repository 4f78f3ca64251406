"""Reads the PyTorch weights of a WideResNet or a ResNet into a `Classifier`.

Each tensor of the file is used, or is refused, or is named in a note as left out.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wscat_jax.models import model_file, state_dict, tensor_files
from wscat_jax.models.architectures import RESNETS, SILU, find_trunk
from wscat_jax.models.classifier import Classifier
from wscat_jax.models.network import Network
from wscat_jax.models.source import Kind, parse
from wscat_jax.utils.errors import UserError, list_some, warn

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # Each channel's mean and std.
Tensors = dict[str, np.ndarray]

CIFAR10: Normalisation = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
DEEPMIND_NORMALISATION: dict[int, Normalisation] = {  # By the number of classes.
    10: ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    100: ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
}
# If a file holds several state dicts, this one is taken. WSCAT's authors keep their EMA there.
PREFERRED_KEY = "model_state_dict"
# The last part of a buffer's name, if the buffer holds the mean or the std of a normalisation.
MEAN_NAMES = ("mean", "mu")
STD_NAMES = ("std", "sigma")
MAX_LISTED_TENSORS = 5


class NamingScheme(NamedTuple):
    """One way in which the field names the tensors of one family of networks.

    Attributes:
        signature_key: the name of a tensor that no other scheme has.
        renamings: patterns and their replacements for `re.sub`, which turn its names into ours.
        architecture: returns our name of the architecture, given the renamed tensors.
    """

    signature_key: str
    renamings: Mapping[str, str | Callable[[re.Match[str]], str]]
    architecture: Callable[[Tensors], str]


class ImportedModel(NamedTuple):
    """A classifier that was read from weights, with an account of the reading.

    Attributes:
        classifier: the network with its weights.
        notes: sentences on what was left out, assumed or overruled.
        declares_activation: whether the file says which activation the network has.
        declares_normalisation: whether the file holds the mean and the std.
    """

    classifier: Classifier
    notes: list[str]
    declares_activation: bool
    declares_normalisation: bool


class _Location(NamedTuple):
    """Where a tensor lies in a file of nested dictionaries.

    Attributes:
        parents: the keys that lead to the dictionary that holds the tensor.
        name: the tensor's key in that dictionary.
    """

    parents: tuple[str, ...]
    name: str

    @property
    def keys(self) -> tuple[str, ...]:
        """All keys from the top of the file down to the tensor."""
        return (*self.parents, self.name)


def _count_names(pattern: str, weights: Tensors) -> int:
    """Returns how many of the tensors have a name that matches the whole pattern."""
    return sum(1 for name in weights if re.fullmatch(pattern, name))


def _wide_resnet_name(weights: Tensors) -> str:
    """Returns the name, such as wrn-28-10, of the WideResNet that has these weights."""
    blocks_per_group = _count_names(r"block3\.layer\.\d+\.conv1\.weight", weights)
    widen = len(weights["block3.layer.0.conv1.weight"]) // 64  # The last group has 64 * widen.
    return f"wrn-{6 * blocks_per_group + 4}-{widen}"


def _deepmind_wide_resnet_name(weights: Tensors) -> str:
    """Returns the name, such as dmwrn-28-10-silu, of DeepMind's WideResNet with these weights."""
    return f"dm{_wide_resnet_name(weights)}{SILU}"


def _resnet_name(weights: Tensors) -> str:
    """Returns the name of the ResNet that has these weights, or refuses one that is not ours."""
    # The depth counts the blocks' convolutions, the stem and the head.
    depth = _count_names(r"layer\d\.\d+\.conv\d\.weight", weights) + 2
    is_pre_activation = "bn1.weight" not in weights
    if f"resnet-{depth}" not in RESNETS or is_pre_activation:
        variant = " with pre-activation" if is_pre_activation else ""
        raise UserError(
            f"These are the weights of a ResNet of depth {depth}{variant}. Only these ResNets can "
            f"be read: {', '.join(RESNETS)}."
        )
    return f"resnet-{depth}"


NAMING_SCHEMES = (
    NamingScheme(  # The usual WideResNet, whose names are ours.
        signature_key="block3.layer.0.conv1.weight",
        renamings={},
        architecture=_wide_resnet_name,
    ),
    NamingScheme(  # DeepMind's WideResNet, which counts from 0.
        signature_key="layer.2.block.0.conv_0.weight",
        renamings={
            r"^layer\.(\d)\.block\.": lambda match: f"block{int(match[1]) + 1}.layer.",
            r"\.batchnorm_(\d)\.": lambda match: f".bn{int(match[1]) + 1}.",
            r"\.conv_(\d)\.": lambda match: f".conv{int(match[1]) + 1}.",
            r"\.shortcut\.": ".convShortcut.",
            r"^init_conv\.": "conv1.",
            r"^batchnorm\.": "bn1.",
            r"^logits\.": "fc.",
        },
        architecture=_deepmind_wide_resnet_name,
    ),
    NamingScheme(  # The ResNets for CIFAR.
        signature_key="layer4.0.conv1.weight",
        renamings={r"\.shortcut\.": ".downsample.", r"^linear\.": "fc."},
        architecture=_resnet_name,
    ),
)


def load_wide_resnet(
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    architecture: str | None = None,
) -> Classifier:
    """Reads a PyTorch WideResNet or ResNet, or a model that `wscat export` wrote.

    Its depth, width and classes come from the weights. A tensor that has no place in the network
    is refused, and one that is known not to bear on the logits is named in a warning.

    Args:
        source: a state dict, or a file of one: `.safetensors`, or what `torch.save` wrote, which
            needs PyTorch. A wrapper's prefix, such as `module.`, is removed.
        mean: the normalisation that the network expects, per channel, if the file does not hold
            it. By default CIFAR's is assumed, with a warning.
        std: the standard deviation of that normalisation, per channel.
        architecture: such as "wrn-28-10-silu", since weights do not show their activation.
    """
    imported = read(source, mean, std, architecture)
    warn(*imported.notes)
    return imported.classifier


def read(
    source: str | os.PathLike[str] | Mapping[str, Any],
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    architecture: str | None = None,
    default: Normalisation = CIFAR10,
) -> ImportedModel:
    """Reads weights as `load_wide_resnet` does, but returns its notes where that would warn.

    The `default` normalisation holds if neither the file nor `mean` and `std` give one, except for
    DeepMind's networks of 10 or 100 classes, which have their own.
    """
    if isinstance(source, Mapping):
        imported = _from_tensors(source, mean, std, architecture, default)
    elif model_file.is_export(Path(source)):
        classifier = _read_export(Path(source))
        imported = ImportedModel(
            classifier, notes=[], declares_activation=True, declares_normalisation=True
        )
    else:
        imported = _from_tensors(tensor_files.read(Path(source)), mean, std, architecture, default)

    network = imported.classifier.network
    notes = list(imported.notes)
    if architecture and architecture != network.architecture:
        notes.append(f"The weights are those of a {network.architecture}, not a {architecture}.")
    for name, stated, used in (("mean", mean, network.mean), ("std", std, network.std)):
        if stated is not None and (len(stated) != len(used) or not np.allclose(stated, used)):
            notes.append(f"The file holds its own {name}, {used}, which replaces {tuple(stated)}.")
    return imported._replace(notes=notes)


def _read_export(path: Path) -> Classifier:
    """Returns the model in a file that wscat-jax wrote, unless it would import a user's code."""
    architecture = model_file.architecture(path)
    if parse(architecture).kind is Kind.FACTORY:
        raise UserError(
            f"{path} needs the code of {architecture}. Open its run with wscat_jax.load."
        )
    return model_file.read(path)


def _from_tensors(
    content: Mapping[str, Any],
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    architecture: str | None,
    default: Normalisation,
) -> ImportedModel:
    """Returns the classifier whose state dict lies in `content`. The rest is as for `read`."""
    weights, scheme, notes = _extract_state_dict(content)
    in_file = _pop_normalisation(weights)
    notes += _drop_ineffective_tensors(weights)
    num_classes = len(weights.get("fc.weight", ()))
    weights.setdefault("fc.bias", np.zeros(num_classes, np.float32))

    name = scheme.architecture(weights)
    if architecture and architecture.removesuffix(SILU) == name.removesuffix(SILU):
        name = architecture  # The user may choose the activation, and nothing else.
    find_trunk(name)  # Refuses a depth or a width that no network has.
    if name.startswith("dm"):
        default = DEEPMIND_NORMALISATION.get(num_classes, default)

    default_mean, default_std = default
    fallback = (default_mean if mean is None else mean, default_std if std is None else std)
    used_mean, used_std = _checked_normalisation(*(in_file or fallback))
    if not in_file and (mean is None or std is None):
        notes.append(
            f"The weights do not state their normalisation, so the mean {used_mean} and the std "
            f"{used_std} are assumed. RobustBench's WideResNet and ResNet18 need a mean of 0 and a "
            "std of 1."
        )
    # Weights without a head get a network of two classes, so that the head is named as missing.
    network = Network(name, num_classes or 2, used_mean, used_std)
    variables = state_dict.from_state_dict(network, weights)
    class_names = tuple(str(number) for number in range(num_classes))
    return ImportedModel(
        Classifier(network, variables, class_names),
        notes,
        declares_activation=False,
        declares_normalisation=in_file is not None,
    )


def _checked_normalisation(mean: Sequence[float], std: Sequence[float]) -> Normalisation:
    """Returns the mean and std as tuples of floats, or refuses values that cannot normalise."""
    means = tuple(float(value) for value in mean)
    stds = tuple(float(value) for value in std)
    if len(means) != len(stds) or not np.isfinite(means + stds).all() or min(stds) <= 0:
        raise UserError(f"The mean {means} and the std {stds} cannot normalise an image.")
    return means, stds


def _extract_state_dict(content: Mapping[str, Any]) -> tuple[Tensors, NamingScheme, list[str]]:
    """Returns the network's tensors under our names, their naming scheme, and notes for the user.

    The content may be the state dict itself, or may hold it beside an optimiser's state and the
    like. A note names what is left out.
    """
    tensors = dict(_walk_tensors(content))
    signature, scheme = _find_signature(list(tensors))
    wrapper_prefix = signature.name.removesuffix(scheme.signature_key)  # Such as "module.".

    weights: Tensors = {}
    left_out = []
    for location, tensor in tensors.items():
        # A tensor beside the network's dictionary may well be its normalisation.
        if location.parents != signature.parents and not _is_normalisation(location.name):
            left_out.append(location.keys[0])
            continue
        name = location.name.removeprefix(wrapper_prefix)
        for pattern, replacement in scheme.renamings.items():
            name = re.sub(pattern, replacement, name)
        if name in weights and not np.array_equal(weights[name], tensor):
            raise UserError(f"The file holds two tensors that would both be {name}.")
        weights[name] = tensor

    notes = []
    if left_out:
        others = list_some(list(dict.fromkeys(left_out)))
        notes.append(f"The weights in {'/'.join(signature.parents)} are used, and not {others}.")
    return weights, scheme, notes


def _find_signature(locations: Sequence[_Location]) -> tuple[_Location, NamingScheme]:
    """Returns the tensor that marks the file's one network, and the naming scheme that it shows.

    Of several networks, the one under `PREFERRED_KEY` is taken. Otherwise several are refused, and
    so is none.
    """
    candidates = []
    preferred = []
    for location in locations:
        for scheme in NAMING_SCHEMES:
            key = scheme.signature_key
            if location.name == key or location.name.endswith(f".{key}"):
                candidates.append((location, scheme))
                if location.parents and location.parents[-1] == PREFERRED_KEY:
                    preferred.append((location, scheme))
    candidates = preferred or candidates
    if len(candidates) != 1:
        shown = [location for location, _ in candidates] or locations[:MAX_LISTED_TENSORS]
        raise UserError(
            f"Expected the weights of one WideResNet or ResNet, but found {len(candidates)}, among "
            f"{list_some(['/'.join(location.keys) for location in shown])}. Save one state_dict() "
            "alone. For another network, use evaluate --model, or models.from_torch."
        )
    return candidates[0]


def _walk_tensors(
    content: Mapping[Any, Any], parents: tuple[str, ...] = ()
) -> Iterator[tuple[_Location, np.ndarray]]:
    """Yields each tensor in nested dictionaries with its location, and skips counters."""
    for key, value in content.items():
        name = str(key)
        if isinstance(value, Mapping):
            yield from _walk_tensors(value, (*parents, name))
            continue
        tensor = tensor_files.as_array(value)
        if tensor is not None and not _is_counter(name, tensor):
            yield _Location(parents, name), tensor


def _is_counter(name: str, tensor: np.ndarray) -> bool:
    """Returns whether a tensor counts steps, as any lone integer but a mean or a std does."""
    is_lone_integer = tensor.size == 1 and tensor.dtype.kind != "f"
    return name.endswith("num_batches_tracked") or (is_lone_integer and not _is_normalisation(name))


def _is_normalisation(name: str) -> bool:
    """Returns whether a tensor's name marks it as the mean or the std of a normalisation."""
    return _last_part(name) in MEAN_NAMES + STD_NAMES


def _last_part(name: str) -> str:
    """Returns the part of a tensor's name after its last dot."""
    return name.rpartition(".")[-1]


def _pop_normalisation(weights: Tensors) -> Normalisation | None:
    """Removes a pair of buffers such as `mu` and `sigma` from `weights`, and returns their values.

    The result is None unless there is exactly one of each, with one value or one for each channel.
    Any other such buffer stays in `weights`, to be refused later.
    """
    mean_names = [name for name in weights if _last_part(name) in MEAN_NAMES]
    std_names = [name for name in weights if _last_part(name) in STD_NAMES]
    stem = weights.get("conv1.weight")
    if len(mean_names) != 1 or len(std_names) != 1 or stem is None or stem.ndim != 4:
        return None
    channels = stem.shape[1]
    if any(weights[name].size not in (1, channels) for name in mean_names + std_names):
        return None
    mean = np.resize(weights.pop(mean_names[0]), channels)
    std = np.resize(weights.pop(std_names[0]), channels)
    return tuple(mean.tolist()), tuple(std.tolist())


def _drop_ineffective_tensors(weights: Tensors) -> list[str]:
    """Removes tensors that cannot change the logits from `weights`, and returns notes for the user.

    These are TRADES' `sub_block1`, which gets a note, and any convolution's bias of zeros.
    """
    notes = []
    never_called = [name for name in weights if name.startswith("sub_block1.")]
    if never_called:
        notes.append("sub_block1 is left out. TRADES' WideResNet holds it, but never calls it.")
    for name in never_called:
        del weights[name]
    zero_biases = [name for name in weights if name.endswith(".bias") and not weights[name].any()]
    for name in zero_biases:
        kernel = weights.get(name.removesuffix("bias") + "weight")
        if kernel is not None and kernel.ndim == 4:
            del weights[name]
    return notes
