"""The data of one run: loaded, split, measured and described."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from wscat_jax.data import copies, manifest, sources, splits, thumbnails
from wscat_jax.data.class_matching import match
from wscat_jax.data.dataset import (
    UNLABELED,
    Dataset,
    Examples,
    Originals,
    channel_statistics,
    widest_span,
)
from wscat_jax.data.hashes import NO_NAME, SeenImages, first_copies, short_hashes
from wscat_jax.data.sources import NO_CONTEXT, DataContext, LoadMode
from wscat_jax.settings import DataSettings
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, list_some

LEFT_OUT = {
    "test": "Left out of the test: {} images that were also trained on.",
    "training": "Left out of training: {} copies of test or validation images.",
}


@dataclasses.dataclass(frozen=True)
class Data:
    """A data set, as one run splits it. What takes a pass over the images is computed once."""

    dataset: Dataset
    split: splits.Split
    pixel_hashes: np.ndarray  # Of each row, as `Split` numbers them.
    first_copy: np.ndarray  # Is equal for the copies of one training image.
    near_pairs: np.ndarray | None  # As in `Copies`. None, if the run trains on near-copies.
    thumbnails: np.ndarray  # Of each row.
    mean: tuple[float, ...] = ()  # As the config gives them. See `normalisation`.
    std: tuple[float, ...] = ()
    test_images: np.ndarray | None = None  # If a model has resized them in its own way.
    class_matching: str = ""  # How the classes were matched to a model's, in words.

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        settings: DataSettings,
        split: splits.Split,
        pixel_hashes: np.ndarray,
        first_copy: np.ndarray,
        near_pairs: np.ndarray | None,
        small: np.ndarray,
    ) -> "Data":
        """Returns the data with the config's normalisation. `small` has each row's thumbnail."""
        mean, std, channels = settings.mean, settings.std, dataset.image_shape[-1]
        if (mean or std) and not len(mean) == len(std) == channels:
            raise UserError(
                f"The images have {channels} channels, but data.mean has {len(mean)} values and "
                f"data.std {len(std)}. Leave both empty to take them from the data."
            )
        first_copy = first_copy[: len(dataset.train.labels)]
        return cls(dataset, split, pixel_hashes, first_copy, near_pairs, small, mean, std)

    def with_classes(self, of_model: Sequence[str]) -> "Data":
        """The same data, labelled by the logits of a model that has these classes."""
        dataset = self.dataset
        matching = match(of_model, self.class_names, is_sorted=bool(dataset.manifest))
        logits = np.array([*matching.logits, UNLABELED], np.int32)
        train, test = (part._replace(labels=logits[part.labels]) for part in dataset[:2])
        dataset = dataset._replace(train=train, test=test, class_names=matching.names)
        return dataclasses.replace(self, dataset=dataset, class_matching=matching.description)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.dataset.class_names

    @property
    def num_labeled(self) -> int:
        """The number of labelled images that the run trains or validates on."""
        return len(self.split.labeled) + len(self.split.validation)

    @property
    def num_unlabeled(self) -> int:
        """The number of training images whose labels are missing or hidden."""
        return len(self.split.unlabeled)

    @functools.cached_property
    def label_sources(self) -> dict[str, int]:
        return manifest.count_sources(self.dataset.manifest)

    @functools.cached_property
    def training_rows(self) -> np.ndarray:
        """The rows that training may look at."""
        split = self.split
        return np.sort(np.concatenate([split.labeled, split.validation, split.unlabeled]))

    @functools.cached_property
    def visible(self) -> Examples:
        """Every training image, with only the labels that may be trained on."""
        images, labels = self.dataset.train
        return Examples(images, self.split.visible_labels(labels))

    @functools.cached_property
    def known_labels(self) -> np.ndarray:
        """The labels that may be trained on, and those that are held out to validate on."""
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

    @property
    def is_test_held_out(self) -> bool:
        """Whether the test images are taken from the training images, for lack of others."""
        return not len(self.dataset.test.labels)

    @property
    def test_rows(self) -> np.ndarray:
        """Each test image's row in the given test images or, if held out, the training images."""
        return self.split.test - (0 if self.is_test_held_out else len(self.dataset.train.labels))

    @functools.cached_property
    def test(self) -> Examples:
        """The test images, in an order that makes any number of the first ones a fair sample."""
        test = self.dataset.train if self.is_test_held_out else self.dataset.test
        if not np.array_equal(self.test_rows, np.arange(len(test.labels))):  # Else it stays mapped.
            test = test.take(self.test_rows)
        return test if self.test_images is None else test._replace(images=self.test_images)

    def test_names(self, count: int) -> list[str]:
        """The names of the first test images: their files, or else their rows."""
        if names := self.dataset.file_names:
            return [names[row] for row in self.split.test[:count]]
        source = "training" if self.is_test_held_out else "test"
        return [f"{source} image {row}" for row in self.test_rows[:count]]

    def test_originals(self, count: int) -> Originals:
        """The first test images, as they were before they were resized."""
        if (originals := self.dataset.originals) is None:
            return dataclasses.replace(self, test_images=None).test.images[:count]
        return [originals[row] for row in self.split.test[:count]]

    def check_testable(self, *, is_external: bool = False) -> None:
        """`is_external` says that the model was trained elsewhere, on images that are unknown."""
        advice = "Put other images in test/CLASS/, or in x_test and y_test of an .npz file."
        if is_external and self.is_test_held_out:
            raise UserError(
                f"The data has only training images, which the model may have been trained on. "
                f"{advice} If it never saw these, rename train/ to test/, or change their split in "
                "the table."
            )
        if not len(self.split.test):
            count = len(self.split.unscored) or "the labelled"
            raise UserError(
                f"No image is left to test on: all {count} images are among those that this model, "
                f"or one that it learnt from, was trained on. {advice}"
            )

    @property
    def left_out(self) -> dict[str, int]:
        """How many test images were trained on, and how many others are copies of held-out ones."""
        num_copies = len(self.pixel_hashes) - sum(map(len, self.split))
        counts = {"test": len(self.split.unscored), "training": num_copies}
        return {name: count for name, count in counts.items() if count}

    @functools.cached_property
    def seen_images(self) -> SeenImages:
        """The record of training on this data. A test image that is not scored stays so by it."""
        rows = self.training_rows
        hashes = self.dataset.hashes(self.pixel_hashes, np.append(rows, self.split.unscored))
        return SeenImages(
            hashes=np.unique(hashes),
            test=self.test_hashes,
            thumbnails=thumbnails.distinct(self.thumbnails[rows]),
            names=np.setdiff1d(self.dataset.name_hashes(rows), NO_NAME),
            is_test_checked=True,
        )

    @functools.cached_property
    def test_hashes(self) -> np.ndarray:
        return self.dataset.hashes(self.pixel_hashes, self.split.test)

    @functools.cached_property
    def normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's mean and standard deviation."""
        if self.mean:
            return self.mean, self.std
        return channel_statistics(self.dataset.train.images, self.training_rows)

    @functools.cached_property
    def fingerprint(self) -> str:
        return files.fingerprint(self.dataset.train)

    @functools.cached_property
    def test_fingerprint(self) -> str:
        return files.fingerprint(self.test)

    @functools.cached_property
    def range_warnings(self) -> list[str]:
        span = widest_span(self.dataset.train.images) if len(self.training_rows) else 255
        warning = (
            f"The training images use only {span + 1} of the 256 grey levels, so epsilon swamps "
            "their signal. Are they 12 bits stored in 16, or masks of 0 and 1? Scale them to the "
            "full range."
        )
        return [warning] if span < 255 / 10 else []

    def describe(self) -> str:
        split, names = self.split, self.class_names
        height, width, channels = self.dataset.image_shape
        counts = np.bincount(self.dataset.train.labels[split.labeled], minlength=len(names))
        classes = [f"{name} ({count})" for name, count in zip(names, counts, strict=True)]
        held_out = " held out of the labelled images"
        sources = [f"{n} from {source}" for source, n in self.label_sources.items()]
        total = sum(self.label_sources.values())
        lines = [
            f"Classes: {len(classes)}, with their training labels: {list_some(classes)}",
            self.class_matching,
            f"Labels: {total}, of which {list_some(sources)}" if sources else "",
            f"Images: {height} x {width}, channels {channels}",
            f"Split: {len(split.labeled)} labelled and {len(split.unlabeled)} unlabelled for "
            f"training, {len(split.validation)}{'' if self.dataset.num_validation else held_out} "
            f"for validation, {len(split.test)}{held_out if self.is_test_held_out else ''} for "
            "testing",
            *(LEFT_OUT[name].format(count) for name, count in self.left_out.items()),
        ]
        return "\n".join(filter(None, lines))


def prepare(
    settings: DataSettings,
    seed: int,
    dataset: Dataset | None = None,
    *,
    load_mode: LoadMode = LoadMode.TRAIN,
    context: DataContext = NO_CONTEXT,
) -> Data:
    """Loads the data set that `settings` name, unless one is given, and splits it.

    A model that gives the classes is taken to have been trained on the data's training images.
    """
    if dataset is None:
        dataset = sources.load(settings, load_mode, context)
    elif settings.labels:
        raise UserError("data.labels names image files, so it cannot be used with arrays.")
    else:
        dataset = sources.resized(dataset, settings.image_size)
    hashes, small = hash_pixels(dataset), copies.thumbnails_of(dataset)
    is_published = copies.is_published(dataset, hashes)
    assumed = SeenImages()
    if load_mode is not LoadMode.TRAIN and len(dataset.test.labels):
        assumed = copies.training_images(dataset, hashes, small)
    seen, earlier_test = copies.exactly_seen(dataset, hashes, context.seen, assumed)
    others = np.setdiff1d(copies.testable_rows(dataset), seen)
    if len(earlier_test) and not len(dataset.test.labels):
        others = np.intersect1d(others, earlier_test)
    if not is_published:
        seen = np.union1d(seen, copies.nearly_seen(dataset, small, others, assumed))
    if context.seen.is_test_checked:  # So a run's test images stay the same once it has finished.
        others = others[
            ~np.isin(others, earlier_test) & ~np.isin(hashes[others], context.seen.test)
        ]
    seen = np.union1d(seen, copies.nearly_seen(dataset, small, others, context.seen))

    if is_published or not len(dataset.train.labels):
        found = copies.Copies(first_copies(hashes))
    else:
        found = copies.find(dataset, hashes, small)
    split = splits.split(
        dataset, settings, seed, found.first, seen, earlier_test, near_pairs=found.near_pairs
    )
    if load_mode is LoadMode.TRAIN and not len(split.labeled):
        raise UserError(
            "Every labelled training image is also a test or a validation image, so none is left "
            "to train on. Keep each image in one place."
        )
    if load_mode is LoadMode.TRAIN and not len(split.validation):
        raise splits.too_few_labels("validation", settings.validation_share, len(split.labeled))
    return Data.of(dataset, settings, split, hashes, found.first, found.near_pairs, small)


def hash_pixels(dataset: Dataset) -> np.ndarray:
    return short_hashes(itertools.chain(dataset.train.images, dataset.test.images))
