"""The model and the images that the attack benchmarks take."""

import argparse
import runpy
import tempfile
from pathlib import Path

import numpy as np

from wscat_jax import models
from wscat_jax.data import sources
from wscat_jax.data.dataset import Examples
from wscat_jax.models import torch_import

SHARED = Path(__file__).resolve().parents[2] / "shared"
EPSILON = 8 / 255


def parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with the flags that choose the model, the images and the seed."""
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument(
        "--weights",
        type=Path,
        default=SHARED / "reference/wrn-10-1.safetensors",
        help="a PyTorch WideResNet with CIFAR-10's normalisation",
    )
    flags.add_argument("--data", type=Path, help="an .npz; by default, ../shared/cifar10")
    flags.add_argument("--seed", type=int, default=0)
    return flags


def load(args: argparse.Namespace) -> tuple[models.Classifier, Examples]:
    """Returns the model and the test images that the flags of `parser` name."""
    with tempfile.TemporaryDirectory() as scratch:
        path = args.data or Path(scratch, "cifar10.npz")
        if not args.data:
            runpy.run_path(str(SHARED / "cifar10/unpack.py"))["main"](path)
        mean, std = torch_import.CIFAR10
        classifier = models.load_wide_resnet(args.weights, mean=mean, std=std)
        return classifier, sources.from_npz(path).test


def correct(classifier: models.Classifier, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns for each image whether the classifier gets it right."""
    blocks = np.array_split(images, -(-len(images) // 256))
    return np.concatenate([classifier(block).argmax(axis=-1) for block in blocks]) == labels
