"""Where data sets come from: the package, an `.npz` file, or tensorflow-datasets."""

import functools
import importlib.util
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from wscat_jax import files
from wscat_jax.data.dataset import Dataset, from_arrays
from wscat_jax.errors import UserError, check_choice

log = logging.getLogger(__name__)


def load(name: str, path: str) -> Dataset:
    """The data at `path` or, if that is empty, the data set called `name`."""
    if path:
        return from_npz(Path(path).expanduser())
    if name == "custom":
        raise UserError("Say where your images are, with --config.data.path=FILE.npz.")
    check_choice("data set", name, DATASETS)
    return DATASETS[name]()


def from_npz(path: Path) -> Dataset:
    return from_arrays(files.read_npz(path))


def from_tfds(name: str, test_split: str = "test", num_classes: int | None = None) -> Dataset:
    """A TFDS data set, cut to its first `num_classes` classes."""
    builder = _prepared_builder(name)
    class_names = tuple(builder.info.features["label"].names[:num_classes])
    arrays = {}
    for part, split in (("train", "train"), ("test", test_split)):
        records = tqdm(builder.as_data_source(split), f"Reading {split}", leave=False, disable=None)
        kept = [record for record in records if record["label"] < len(class_names)]
        # TFDS shuffles. The ids restore the official order, on which the split depends.
        kept.sort(key=lambda record: record.get("id", 0))
        arrays[f"x_{part}"] = np.stack([record["image"] for record in kept])
        arrays[f"y_{part}"] = np.array([record["label"] for record in kept])
    return from_arrays(arrays)._replace(class_names=class_names)


def _prepared_builder(name: str) -> Any:
    import tensorflow_datasets as tfds  # Slow to import, and not needed with `data.path`.

    builder = tfds.builder(name, file_format="array_record")
    if builder.is_prepared():
        return builder
    if not importlib.util.find_spec("tensorflow"):
        raise UserError(
            f"tensorflow-datasets needs TensorFlow to prepare {name} once: pip install tensorflow "
            "(the `prepare` extra). Or give an .npz file with --config.data.path."
        )
    log.info("Downloading %s to %s. Offline, this takes minutes to fail.", name, builder.data_dir)
    try:
        builder.download_and_prepare()
    except (OSError, tfds.download.DownloadError) as error:
        raise UserError(
            f"Cannot download {name}: {error}. Give an .npz file with --config.data.path."
        ) from error
    return builder


DATASETS: dict[str, Callable[[], Dataset]] = {
    "digits": functools.partial(from_npz, Path(__file__).with_name("digits.npz")),
    "cifar10": functools.partial(from_tfds, "cifar10"),
    "cifar100": functools.partial(from_tfds, "cifar100"),
    "imagenet32": functools.partial(from_tfds, "imagenet_resized/32x32", "validation", 100),
}
