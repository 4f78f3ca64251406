"""Weights do not show their activation or their normalisation. This finds a wrong guess at them."""

import dataclasses
from collections.abc import Collection

import numpy as np

from wscat_jax.attacks.batching import Batcher
from wscat_jax.data import ordering
from wscat_jax.data.prepared import Data
from wscat_jax.models import torch_import
from wscat_jax.models.architectures import SILU
from wscat_jax.models.classifier import Classifier
from wscat_jax.utils.pixels import to_float

MAX_IMAGES = 1000
MAX_PIXELS = 2**22
MIN_LEAD = 3  # Standard errors by which another guess must lead.


def warnings(model: Classifier, guessed: Collection[str], data: Data) -> list[str]:
    """Tries the other usual choices on labelled training images, and names a better one."""
    network, (height, width, channels) = model.network, data.dataset.image_shape
    rows = data.split.labeled[ordering.shuffled(len(data.split.labeled))]
    pixels, labels = data.dataset.train.take(rows[: min(MAX_IMAGES, MAX_PIXELS // height // width)])
    name, current = network.architecture, (network.mean, network.std)
    names, normalisations = [name], [current]
    if "activation" in guessed:
        names.append(name.removesuffix(SILU) if name.endswith(SILU) else name + SILU)
    if "normalisation" in guessed:
        normalisations += [((m,) * channels, (s,) * channels) for m, s in ((0.0, 1.0), (0.5, 0.5))]
        if channels == 3:
            normalisations += [torch_import.CIFAR10, torch_import.DEEPMIND_NORMALISATION[10]]
    if len(names) * len(normalisations) == 1:
        return []
    correct = {}
    for architecture in names:
        variant = dataclasses.replace(model, network=network.clone(architecture=architecture))
        batcher = Batcher(variant, pixels.shape[1:])
        for mean, std in dict.fromkeys(normalisations):
            # The images are moved, since other constants in the network would be compiled anew.
            images = (to_float(pixels) - mean) / std * network.std + network.mean
            logits, _ = batcher.map(Classifier.logits_and_features, images.astype(np.float32))
            correct[architecture, mean, std] = logits.argmax(axis=-1) == labels
    best = max(correct, key=lambda variant: correct[variant].sum())
    as_read, better = correct[name, *current], correct[best]
    if better.sum() - as_read.sum() <= MIN_LEAD * np.sqrt(np.sum(better != as_read)):
        return []
    means, stds = (",".join(map("{:g}".format, part)) for part in best[1:])
    flags = [f"--config.model={best[0]}"] * (best[0] != name)
    flags += [f"--config.data.mean={means} --config.data.std={stds}"] * (best[1:] != current)
    return [
        f"The weights may be misread. As a {name} with the std {network.std}, they get "
        f"{as_read.mean():.1%} of {len(labels)} training images right, but {better.mean():.1%} "
        f"with {' '.join(flags)}. Check how it was trained, and audit it in a new --workdir."
    ]
