"""Prepares the data of one run: it loads a data set, finds its copies, and splits it."""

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

MIN_GREY_LEVEL_SPAN = 255 / 10  # Training images that span fewer grey levels get a warning.
LEFT_OUT_MESSAGES = {
    "test": "Left out of the test: {} images that were also trained on.",
    "training": "Left out of training: {} copies of test or validation images.",
}


@dataclasses.dataclass(frozen=True)
class Data:
    """A data set together with one run's split of it. `prepare` builds it.

    The rows number the data set's training images first, and then its test images. A property that
    takes a pass over the images is computed only once.

    Attributes:
        dataset: the images and their labels, including the labels that the split hides.
        split: the rows to train, validate and test on.
        pixel_hashes: the hash of each row's pixels.
        first_copy: for each training image, the first row that shows the same image.
        near_pairs: further pairs of rows [P, 2] that are near-copies. None means that the split
            does not keep near-copies apart.
        thumbnails: the thumbnail of each row.
        mean: the config's `data.mean`, which may be empty. `normalisation` has the one to use.
        std: the config's `data.std`, likewise.
        test_images: replaces the test images, if a model has resized them in its own way.
        class_matching: a sentence on how the classes were matched to a model's, if they were.
    """

    dataset: Dataset
    split: splits.Split
    pixel_hashes: np.ndarray
    first_copy: np.ndarray
    near_pairs: np.ndarray | None
    thumbnails: np.ndarray
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    test_images: np.ndarray | None = None
    class_matching: str = ""

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        settings: DataSettings,
        split: splits.Split,
        pixel_hashes: np.ndarray,
        first_copy: np.ndarray,
        near_pairs: np.ndarray | None,
        row_thumbnails: np.ndarray,
    ) -> "Data":
        """Returns a `Data` of these parts, with the mean and standard deviation of the settings.

        It refuses a mean or a standard deviation that does not have one value for each channel.
        `first_copy` may cover every row, and is cut to the training images.
        """
        mean, std = settings.mean, settings.std
        channels = dataset.image_shape[-1]
        if (mean or std) and not len(mean) == len(std) == channels:
            raise UserError(
                f"The images have {channels} channels, but data.mean has {len(mean)} values and "
                f"data.std {len(std)}. Leave both empty to take them from the data."
            )
        return cls(
            dataset=dataset,
            split=split,
            pixel_hashes=pixel_hashes,
            first_copy=first_copy[: len(dataset.train.labels)],
            near_pairs=near_pairs,
            thumbnails=row_thumbnails,
            mean=mean,
            std=std,
        )

    def with_classes(self, model_classes: Sequence[str]) -> "Data":
        """Returns the same data with each label renumbered as the model's logit for its class.

        `model_classes` has the model's name for each logit. Classes that do not match are refused.
        """
        train, test = self.dataset.train, self.dataset.test
        matching = match(model_classes, self.class_names, is_sorted=bool(self.dataset.manifest))
        # UNLABELED is -1, so as an index it picks the last entry, and stays as it is.
        logit_of_label = np.array([*matching.logits, UNLABELED], np.int32)
        dataset = self.dataset._replace(
            train=train._replace(labels=logit_of_label[train.labels]),
            test=test._replace(labels=logit_of_label[test.labels]),
            class_names=matching.names,
        )
        return dataclasses.replace(self, dataset=dataset, class_matching=matching.description)

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each class, in the order of the labels."""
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
        """The number of labels from the class folders and from each table. Arrays have none."""
        return manifest.count_sources(self.dataset.manifest)

    @functools.cached_property
    def training_rows(self) -> np.ndarray:
        """The sorted rows that training may look at: labelled, unlabelled and validation rows."""
        split = self.split
        return np.sort(np.concatenate([split.labeled, split.validation, split.unlabeled]))

    @functools.cached_property
    def visible(self) -> Examples:
        """Every training image, with `UNLABELED` for each label that may not be trained on."""
        images, labels = self.dataset.train
        return Examples(images, self.split.visible_labels(labels))

    @functools.cached_property
    def known_labels(self) -> np.ndarray:
        """Each training image's label if it is trained or validated on, and else `UNLABELED`."""
        labels = self.visible.labels.copy()
        labels[self.split.validation] = self.validation.labels
        return labels

    @property
    def originals(self) -> Originals:
        """The images at their original size, as files or arrays, indexed by the training rows."""
        if self.dataset.originals is None:
            return self.dataset.train.images
        return self.dataset.originals

    @functools.cached_property
    def validation(self) -> Examples:
        """The images and labels that are held out to validate on."""
        return self.dataset.train.take(self.split.validation)

    @property
    def is_test_held_out(self) -> bool:
        """Whether the test images are taken from the training images, for lack of others."""
        return not len(self.dataset.test.labels)

    @property
    def test_rows(self) -> np.ndarray:
        """Each test image's index in `dataset.test` or, if it was held out, in `dataset.train`."""
        if self.is_test_held_out:
            return self.split.test
        return self.split.test - len(self.dataset.train.labels)

    @functools.cached_property
    def test(self) -> Examples:
        """The test images and labels, in an order that makes the first few a fair sample."""
        test = self.dataset.train if self.is_test_held_out else self.dataset.test
        # Taking rows makes a copy, so images that are in order already stay mapped from the disk.
        if not np.array_equal(self.test_rows, np.arange(len(test.labels))):
            test = test.take(self.test_rows)
        if self.test_images is not None:
            return test._replace(images=self.test_images)
        return test

    def test_names(self, count: int) -> list[str]:
        """Returns a name for each of the first `count` test images: its file, or else its index."""
        file_names = self.dataset.file_names
        if file_names:
            return [file_names[row] for row in self.split.test[:count]]
        part = "training" if self.is_test_held_out else "test"
        return [f"{part} image {row}" for row in self.test_rows[:count]]

    def test_originals(self, count: int) -> Originals:
        """Returns the first `count` test images before any resizing, as files or as arrays."""
        originals = self.dataset.originals
        if originals is None:
            as_loaded = dataclasses.replace(self, test_images=None)
            return as_loaded.test.images[:count]
        return [originals[row] for row in self.split.test[:count]]

    def check_testable(self, *, is_external: bool = False) -> None:
        """Refuses data that has no test image which is certainly new to the model.

        Args:
            is_external: whether the model is an external one. Its training images are unknown, so
                it may not be tested on images that are held out of the data's training images.
        """
        advice = "Put other images in test/CLASS/, or in x_test and y_test of an .npz file."
        if is_external and self.is_test_held_out:
            raise UserError(
                f"The data has only training images, which the model may have been trained on. "
                f"{advice} If it never saw these, rename train/ to test/, or change their split in "
                "the table."
            )
        if not len(self.split.test):
            num_unscored = len(self.split.unscored)
            images = f"all {num_unscored} images" if num_unscored else "all the labelled images"
            raise UserError(
                f"No image is left to test on: {images} are among those that this model, "
                f"or one that it learnt from, was trained on. {advice}"
            )

    @property
    def left_out(self) -> dict[str, int]:
        """The numbers of images that the split leaves out of the "test" and out of "training".

        A test image is left out if the model was trained on it, and a training image if it is a
        copy of a held-out image. A number that is 0 has no key.
        """
        num_in_split = sum(len(rows) for rows in self.split)
        counts = {
            "test": len(self.split.unscored),
            "training": len(self.pixel_hashes) - num_in_split,
        }
        return {name: count for name, count in counts.items() if count}

    @functools.cached_property
    def seen_images(self) -> SeenImages:
        """The record of the images that a model sees by training on this data, and of its test.

        The hashes include the unscored test images, so that these stay unscored in later tests.
        """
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
        """The hashes [N, 1 or 2] of each test image's pixels and of its original, if it has one."""
        return self.dataset.hashes(self.pixel_hashes, self.split.test)

    @functools.cached_property
    def normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's mean and standard deviation: the config's, or else the training rows'."""
        if self.mean:
            return self.mean, self.std
        return channel_statistics(self.dataset.train.images, self.training_rows)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the data set's training images and labels, whatever the split is."""
        return files.fingerprint(self.dataset.train)

    @functools.cached_property
    def test_fingerprint(self) -> str:
        """A digest of the test images and labels, in the order of testing."""
        return files.fingerprint(self.test)

    @functools.cached_property
    def range_warnings(self) -> list[str]:
        """A warning if the training images span under a tenth of the grey levels, or else none."""
        if not len(self.training_rows):
            return []
        span = widest_span(self.dataset.train.images)
        if span >= MIN_GREY_LEVEL_SPAN:
            return []
        return [
            f"The training images use only {span + 1} of the 256 grey levels, so epsilon swamps "
            "their signal. Are they 12 bits stored in 16, or masks of 0 and 1? Scale them to the "
            "full range."
        ]

    def describe(self) -> str:
        """Returns lines for the user on the classes, the labels, the images and the split."""
        lines = [self._describe_classes()]
        if self.class_matching:
            lines.append(self.class_matching)
        if self.label_sources:
            total = sum(self.label_sources.values())
            shares = [f"{count} from {source}" for source, count in self.label_sources.items()]
            lines.append(f"Labels: {total}, of which {list_some(shares)}")
        height, width, channels = self.dataset.image_shape
        lines.append(f"Images: {height} x {width}, channels {channels}")
        lines.append(self._describe_split())
        for name, count in self.left_out.items():
            lines.append(LEFT_OUT_MESSAGES[name].format(count))
        return "\n".join(lines)

    def _describe_classes(self) -> str:
        """Returns a line that lists the classes, each with its number of labels to train on."""
        labels = self.dataset.train.labels[self.split.labeled]
        counts = np.bincount(labels, minlength=len(self.class_names))
        classes = [
            f"{name} ({count})" for name, count in zip(self.class_names, counts, strict=True)
        ]
        return f"Classes: {len(classes)}, with their training labels: {list_some(classes)}"

    def _describe_split(self) -> str:
        """Returns a line with the numbers of images for training, validation and testing."""
        split = self.split
        held_out = " held out of the labelled images"
        validation_origin = "" if self.dataset.num_validation else held_out
        test_origin = held_out if self.is_test_held_out else ""
        return (
            f"Split: {len(split.labeled)} labelled and {len(split.unlabeled)} unlabelled for "
            f"training, {len(split.validation)}{validation_origin} for validation, "
            f"{len(split.test)}{test_origin} for testing"
        )


def prepare(
    settings: DataSettings,
    seed: int,
    dataset: Dataset | None = None,
    *,
    load_mode: LoadMode = LoadMode.TRAIN,
    context: DataContext = NO_CONTEXT,
) -> Data:
    """Returns a run's data: a data set that is loaded, searched for copies, and split.

    Args:
        settings: the config's `data`.
        seed: chooses the labels to keep and the validation images.
        dataset: arrays to use. If it is None, the data set that the settings name is loaded.
        load_mode: the use that the data is for. In any mode but `TRAIN`, the model is assumed to
            have been trained on the data's training images, so their copies are not tested on.
        context: what is known of the model or of an earlier run, such as the images it has seen.
    """
    if dataset is None:
        dataset = sources.load(settings, load_mode, context)
    elif settings.labels:
        raise UserError("data.labels names image files, so it cannot be used with arrays.")
    else:
        dataset = sources.resized(dataset, settings.image_size)
    pixel_hashes = hash_pixels(dataset)
    row_thumbnails = copies.thumbnails_of(dataset)
    is_published = copies.is_published(dataset, pixel_hashes)

    assumed_seen = SeenImages()
    if load_mode is not LoadMode.TRAIN and len(dataset.test.labels):
        assumed_seen = copies.record_of_training_images(dataset, pixel_hashes, row_thumbnails)
    seen_rows, earlier_test = _seen_and_tested_rows(
        dataset, pixel_hashes, row_thumbnails, context.seen, assumed_seen, is_published=is_published
    )

    if is_published or not len(dataset.train.labels):
        groups = copies.Copies(first_copies(pixel_hashes))  # Only exact copies are grouped.
    else:
        groups = copies.find(dataset, pixel_hashes, row_thumbnails)
    split = splits.split(
        dataset, settings, seed, groups.first, seen_rows, earlier_test, near_pairs=groups.near_pairs
    )
    if load_mode is LoadMode.TRAIN:
        _check_trainable(split, settings)
    return Data.of(
        dataset, settings, split, pixel_hashes, groups.first, groups.near_pairs, row_thumbnails
    )


def hash_pixels(dataset: Dataset) -> np.ndarray:
    """Returns a uint64 hash of the pixels of each training image, and then of each test image."""
    return short_hashes(itertools.chain(dataset.train.images, dataset.test.images))


def _seen_and_tested_rows(
    dataset: Dataset,
    pixel_hashes: np.ndarray,
    row_thumbnails: np.ndarray,
    seen: SeenImages,
    assumed_seen: SeenImages,
    *,
    is_published: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the testable rows that a model has seen in training, and the rows it was tested on.

    A row counts as seen if it is an exact copy, a near-copy or a named variant of a training image.

    Args:
        dataset: the images.
        pixel_hashes: the hash of each row's pixels.
        row_thumbnails: the thumbnail of each row.
        seen: the record of the model's training images and test images.
        assumed_seen: further images that the model is assumed to have been trained on.
        is_published: whether the data is a benchmark's official split. If so, only exact copies of
            the images in `assumed_seen` count.
    """
    seen_rows, earlier_test = copies.exactly_seen(dataset, pixel_hashes, seen, assumed_seen)
    candidates = np.setdiff1d(copies.testable_rows(dataset), seen_rows)
    if len(earlier_test) and not len(dataset.test.labels):
        # The earlier test will be held out again, so no other row needs to be checked.
        candidates = np.intersect1d(candidates, earlier_test)
    if not is_published:
        near_assumed = copies.nearly_seen(dataset, row_thumbnails, candidates, assumed_seen)
        seen_rows = np.union1d(seen_rows, near_assumed)
    if seen.is_test_checked:
        # Images that passed once are not judged again, so a finished run keeps its test images.
        has_passed = np.isin(candidates, earlier_test) | np.isin(
            pixel_hashes[candidates], seen.test
        )
        candidates = candidates[~has_passed]
    near_seen = copies.nearly_seen(dataset, row_thumbnails, candidates, seen)
    return np.union1d(seen_rows, near_seen), earlier_test


def _check_trainable(split: splits.Split, settings: DataSettings) -> None:
    """Refuses a split that has no labelled image to train on, or no image to validate on."""
    if not len(split.labeled):
        raise UserError(
            "Every labelled training image is also a test or a validation image, so none is left "
            "to train on. Keep each image in one place."
        )
    if not len(split.validation):
        raise splits.too_few_labels_error(
            "validation", settings.validation_share, len(split.labeled)
        )
