"""The data of one config: loaded, split, measured and described."""

from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from wscat_jax import files
from wscat_jax.data import sources, splits
from wscat_jax.data.dataset import Dataset, Examples, channel_statistics, count_repeats
from wscat_jax.errors import UserError, some_of


class Data(NamedTuple):
    """A data set, as one config splits and normalises it."""

    dataset: Dataset
    split: splits.Split
    test: Examples
    mean: tuple[float, ...]
    std: tuple[float, ...]
    warnings: tuple[str, ...] = ()

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.dataset.class_names

    @property
    def seen_rows(self) -> np.ndarray:
        """The rows that training may look at."""
        return np.setdiff1d(np.arange(len(self.dataset.train.labels)), self.split.test)

    def fingerprint(self) -> str:
        return files.fingerprint(self.dataset.train)


def load_data(config: ConfigDict, dataset: Dataset | None = None) -> Data:
    """Reads the config's data set, unless one is given."""
    keys = config.data
    if dataset is None:
        dataset = sources.load(keys.name, keys.path, keys.image_size)
    else:
        dataset = sources.resized(dataset, keys.image_size)
    split = splits.split(
        dataset,
        num_labeled=keys.num_labeled,
        validation_share=keys.validation_share,
        test_share=keys.test_share,
        seed=config.seed,
    )
    test = dataset.train.take(split.test) if len(split.test) else dataset.test
    data = Data(dataset, split, test, keys.mean, keys.std)
    data = data._replace(warnings=_leak_warnings(data))
    if not data.mean and not data.std:
        mean, std = channel_statistics(dataset.train.images, data.seen_rows)
        return data._replace(mean=mean, std=std)
    if not len(data.mean) == len(data.std) == dataset.image_shape[-1]:
        raise UserError(
            f"The images have {dataset.image_shape[-1]} channels, but data.mean has "
            f"{len(data.mean)} values and data.std {len(data.std)}. Leave both empty to take them "
            "from the data."
        )
    return data


def describe(data: Data) -> str:
    split, (height, width, channels) = data.split, data.dataset.image_shape
    counts = np.bincount(data.dataset.train.labels[split.labeled], minlength=len(data.class_names))
    classes = [f"{name} ({count})" for name, count in zip(data.class_names, counts, strict=True)]
    held_out = " held out of the labelled images"
    return (
        f"Classes: {len(classes)}, with their training labels: {some_of(classes)}\n"
        f"Images: {height} x {width}, channels {channels}, mean {data.mean}, std {data.std}\n"
        f"Split: {len(split.labeled)} labelled and {len(split.unlabeled)} unlabelled for training, "
        f"{len(split.validation)}{'' if data.dataset.num_validation else held_out} for validation, "
        f"{len(data.test.labels)}{held_out if len(split.test) else ''} for testing"
    )


def _leak_warnings(data: Data) -> tuple[str, ...]:
    count = count_repeats(data.test.images, data.dataset.train.images, data.seen_rows)
    warning = (
        f"{count} of the {len(data.test.labels)} test images are also among the training images, "
        "which flatters the figures."
    )
    return (warning,) if count else ()
