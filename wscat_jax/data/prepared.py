"""The data of one run: loaded, split, measured and described."""

import dataclasses
import functools

import numpy as np

from wscat_jax.data import sources, splits
from wscat_jax.data.dataset import Dataset, Examples, Originals, channel_statistics, count_repeats
from wscat_jax.settings import DataSettings
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, some_of


@dataclasses.dataclass(frozen=True)
class Data:
    """A data set, as one run splits it. What takes a pass over the images is computed once."""

    dataset: Dataset
    split: splits.Split
    mean: tuple[float, ...] = ()  # As they were given. See `normalisation`.
    std: tuple[float, ...] = ()

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.dataset.class_names

    @functools.cached_property
    def seen_rows(self) -> np.ndarray:
        """The rows that training may look at."""
        return np.setdiff1d(np.arange(len(self.dataset.train.labels)), self.split.test)

    @functools.cached_property
    def visible(self) -> Examples:
        """Every training image, with only the labels that may be trained on."""
        images, labels = self.dataset.train
        return Examples(images, self.split.visible_labels(labels))

    @functools.cached_property
    def every_label(self) -> np.ndarray:
        """Those of `visible`, and those that are held out to validate on."""
        labels = self.visible.labels.copy()
        labels[self.split.validation] = self.validation.labels
        return labels

    @property
    def originals(self) -> Originals:
        dataset = self.dataset
        return dataset.train.images if dataset.originals is None else dataset.originals

    @functools.cached_property
    def validation(self) -> Examples:
        return self.dataset.train.take(self.split.validation)

    @functools.cached_property
    def test(self) -> Examples:
        held_out = self.split.test
        return self.dataset.train.take(held_out) if len(held_out) else self.dataset.test

    def test_file_names(self, count: int) -> list[str]:
        """Of the first test images, if they came as files."""
        names, size = self.dataset.file_names, len(self.dataset.train.labels)
        rows = self.split.test if len(self.split.test) else range(size, len(names))
        return [names[row] for row in rows[:count]] if names else []

    @functools.cached_property
    def normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's mean and standard deviation."""
        if self.mean:
            return self.mean, self.std
        return channel_statistics(self.dataset.train.images, self.seen_rows)

    @functools.cached_property
    def fingerprint(self) -> str:
        return files.fingerprint(self.dataset.train)

    @functools.cached_property
    def leak_warnings(self) -> list[str]:
        count = count_repeats(self.test.images, self.dataset.train.images, self.seen_rows)
        warning = (
            f"{count} of the {len(self.test.labels)} test images are also among the training "
            "images, which flatters the figures."
        )
        return [warning] if count else []

    def describe(self) -> str:
        split, names, (mean, std) = self.split, self.class_names, self.normalisation
        height, width, channels = self.dataset.image_shape
        counts = np.bincount(self.dataset.train.labels[split.labeled], minlength=len(names))
        classes = [f"{name} ({count})" for name, count in zip(names, counts, strict=True)]
        held_out = " held out of the labelled images"
        return (
            f"Classes: {len(classes)}, with their training labels: {some_of(classes)}\n"
            f"Images: {height} x {width}, channels {channels}, mean {mean}, std {std}\n"
            f"Split: {len(split.labeled)} labelled and {len(split.unlabeled)} unlabelled for "
            f"training, {len(split.validation)}{'' if self.dataset.num_validation else held_out} "
            f"for validation, {len(self.test.labels)}{held_out if len(split.test) else ''} for "
            "testing"
        )


def prepare(settings: DataSettings, seed: int, dataset: Dataset | None = None) -> Data:
    """Reads the data set that `settings` name, unless one is given, and splits it."""
    if dataset is None:
        dataset = sources.load(settings.name, settings.path, settings.image_size, settings.labels)
    elif settings.labels:
        raise UserError("data.labels names image files, so it cannot be used with arrays.")
    else:
        dataset = sources.resized(dataset, settings.image_size)
    mean, std, channels = settings.mean, settings.std, dataset.image_shape[-1]
    if (mean or std) and not len(mean) == len(std) == channels:
        raise UserError(
            f"The images have {channels} channels, but data.mean has {len(mean)} values and "
            f"data.std {len(std)}. Leave both empty to take them from the data."
        )
    split = splits.split(
        dataset,
        num_labeled=settings.num_labeled,
        validation_share=settings.validation_share,
        test_share=settings.test_share,
        seed=seed,
    )
    return Data(dataset, split, mean, std)
