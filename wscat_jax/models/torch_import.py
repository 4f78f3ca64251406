"""The one reader of other people's weights. Each tensor is used, refused or said to be left out."""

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
PREFERRED_KEY = "model_state_dict"  # Of several in a file. WSCAT's authors keep their EMA there.


class NamingScheme(NamedTuple):
    """One way in which the field names the tensors of one family of networks."""

    signature_key: str  # A tensor's name that no other scheme has.
    renamings: Mapping[str, str | Callable[[re.Match[str]], str]]  # From its patterns to ours.
    architecture: Callable[[Tensors], str]


class ImportedModel(NamedTuple):
    classifier: Classifier
    notes: list[str]  # What was left out, assumed or overruled.
    guessed: tuple[str, ...]  # Of "activation" and "normalisation", what the file does not state.


def _wide_resnet_name(weights: Tensors) -> str:
    blocks = sum(bool(re.fullmatch(r"block3\.layer\.\d+\.conv1\.weight", name)) for name in weights)
    return f"wrn-{6 * blocks + 4}-{len(weights['block3.layer.0.conv1.weight']) // 64}"


def _resnet_name(weights: Tensors) -> str:
    depth = 2 + sum(bool(re.fullmatch(r"layer\d\.\d+\.conv\d\.weight", name)) for name in weights)
    if f"resnet-{depth}" not in RESNETS or "bn1.weight" not in weights:
        raise UserError(
            f"These are the weights of a ResNet of depth {depth}"
            f"{'' if 'bn1.weight' in weights else ' with pre-activation'}. Only these ResNets can "
            f"be read: {', '.join(RESNETS)}."
        )
    return f"resnet-{depth}"


NAMING_SCHEMES = (
    NamingScheme("block3.layer.0.conv1.weight", {}, _wide_resnet_name),
    NamingScheme(
        "layer.2.block.0.conv_0.weight",
        {
            r"^layer\.(\d)\.block\.": lambda found: f"block{int(found[1]) + 1}.layer.",
            r"\.batchnorm_(\d)\.": lambda found: f".bn{int(found[1]) + 1}.",
            r"\.conv_(\d)\.": lambda found: f".conv{int(found[1]) + 1}.",
            r"\.shortcut\.": ".convShortcut.",
            r"^init_conv\.": "conv1.",
            r"^batchnorm\.": "bn1.",
            r"^logits\.": "fc.",
        },
        lambda weights: f"dm{_wide_resnet_name(weights)}{SILU}",
    ),
    NamingScheme(
        "layer4.0.conv1.weight",
        {r"\.shortcut\.": ".downsample.", r"^linear\.": "fc."},
        _resnet_name,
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
        std: likewise.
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
    """`load_wide_resnet`. The `default` normalisation holds where nothing else gives one."""
    if isinstance(source, Mapping):
        imported = _from_tensors(source, mean, std, architecture, default)
    elif model_file.is_export(Path(source)):
        imported = ImportedModel(_exported(Path(source)), [], ())
    else:
        imported = _from_tensors(tensor_files.read(Path(source)), mean, std, architecture, default)
    network, notes = imported.classifier.network, imported.notes
    if architecture and architecture != network.architecture:
        notes.append(f"The weights are those of a {network.architecture}, not a {architecture}.")
    for name, given, used in (("mean", mean, network.mean), ("std", std, network.std)):
        if given is not None and (len(given) != len(used) or not np.allclose(given, used)):
            notes.append(f"The file holds its own {name}, {used}, which replaces {tuple(given)}.")
    return imported


def _exported(path: Path) -> Classifier:
    if parse(name := model_file.architecture(path)).kind is Kind.FACTORY:
        raise UserError(f"{path} needs the code of {name}. Open its run with wscat_jax.load.")
    return model_file.read(path)


def _from_tensors(
    content: Mapping[str, Any],
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    architecture: str | None,
    default: Normalisation,
) -> ImportedModel:
    notes: list[str] = []
    weights, scheme = _find_network(content, notes)
    in_file = _take_normalisation(weights)
    if unused := [name for name in weights if name.startswith("sub_block1.")]:
        notes.append("sub_block1 is left out. TRADES' WideResNet holds it, but never calls it.")
        weights = {name: value for name, value in weights.items() if name not in unused}
    for name in [name for name in weights if name.endswith(".bias") and not weights[name].any()]:
        if np.ndim(weights.get(name.removesuffix("bias") + "weight", ())) == 4:
            del weights[name]  # A convolution's bias of zeros is none.
    num_classes = len(weights.get("fc.weight", ()))
    weights.setdefault("fc.bias", np.zeros(num_classes, np.float32))

    name = scheme.architecture(weights)
    if architecture and architecture.removesuffix(SILU) == name.removesuffix(SILU):
        name = architecture
    find_trunk(name)
    if name.startswith("dm"):
        default = DEEPMIND_NORMALISATION.get(num_classes, default)
    given = default[0] if mean is None else mean, default[1] if std is None else std
    means, stds = (tuple(map(float, part)) for part in in_file or given)
    if len(means) != len(stds) or not np.isfinite(means + stds).all() or min(stds) <= 0:
        raise UserError(f"The mean {means} and the std {stds} cannot normalise an image.")
    if not in_file and (mean is None or std is None):
        notes.append(
            f"The weights do not state their normalisation, so the mean {means} and the std {stds} "
            "are assumed. RobustBench's WideResNet and ResNet18 need a mean of 0 and a std of 1."
        )
    network = Network(name, num_classes or 2, means, stds)
    variables = state_dict.from_state_dict(network, weights)
    classifier = Classifier(network, variables, tuple(map(str, range(num_classes))))
    return ImportedModel(
        classifier, notes, ("activation",) if in_file else ("activation", "normalisation")
    )


def _find_network(content: Mapping[str, Any], notes: list[str]) -> tuple[Tensors, NamingScheme]:
    """The tensors of the dictionary that holds the network, under our names, without counters."""
    tensors = dict(_tensors(content))
    found = [
        (path, scheme)
        for path in tensors
        for scheme in NAMING_SCHEMES
        if f".{path[-1]}".endswith(f".{scheme.signature_key}")
    ]
    found = [match for match in found if match[0][-2:-1] == (PREFERRED_KEY,)] or found
    if len(found) != 1:
        seen = [path for path, _ in found] or list(tensors)[:5]
        raise UserError(
            f"Expected the weights of one WideResNet or ResNet, but found {len(found)}, among "
            f"{list_some(['/'.join(path) for path in seen])}. Save one state_dict() alone. "
            "For another network, use evaluate --model, or models.from_torch."
        )
    (((*parent, signature_key), scheme),) = found
    # A tensor beside the network's dictionary may well be its normalisation.
    is_used = {path: list(path[:-1]) == parent or _statistic(path[-1]) for path in tensors}
    if others := list(dict.fromkeys(path[0] for path in tensors if not is_used[path])):
        notes.append(f"The weights in {'/'.join(parent)} are used, and not {list_some(others)}.")
    weights: Tensors = {}
    for path in filter(is_used.get, tensors):
        name = path[-1].removeprefix(signature_key.removesuffix(scheme.signature_key))
        for pattern, replacement in scheme.renamings.items():
            name = re.sub(pattern, replacement, name)
        if name in weights and not np.array_equal(weights[name], tensors[path]):
            raise UserError(f"The file holds two tensors that would both be {name}.")
        weights[name] = tensors[path]
    return weights, scheme


def _tensors(content: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[Any, np.ndarray]]:
    """With the keys that lead to each. Counters, such as any lone integer, are not among them."""
    if isinstance(content, Mapping):
        for key, value in content.items():
            yield from _tensors(value, (*path, str(key)))
    elif (array := tensor_files.as_array(content)) is not None:
        is_counter = array.size == 1 and array.dtype.kind != "f" and not _statistic(path[-1])
        if not (is_counter or path[-1].endswith("num_batches_tracked")):
            yield path, array


def _statistic(name: str) -> str | None:
    """Whether the tensor `name` is a normalisation's "mean" or "std"."""
    return {"mean": "mean", "mu": "mean", "std": "std", "sigma": "std"}.get(name.split(".")[-1])


def _take_normalisation(weights: Tensors) -> Normalisation | None:
    """Removes a pair of buffers such as `mu` and `sigma`. Any other is left, to be refused."""
    means, stds = (
        [name for name in weights if _statistic(name) == role] for role in ("mean", "std")
    )
    stem = weights.get("conv1.weight")
    if not (len(means) == len(stds) == 1 and stem is not None and stem.ndim == 4):
        return None
    if any(weights[name].size not in (1, stem.shape[1]) for name in means + stds):
        return None
    mean, std = (np.resize(weights.pop(name), stem.shape[1]).tolist() for name in means + stds)
    return tuple(mean), tuple(std)
