"""Reads a run that began under format 3, which the release at commit c894175 wrote.

Format 3 differs from the current format in these ways:

- Only exact copies of an image were kept on one side of a split, and near-copies were not.
- A table of labels gave no splits.
- The test images kept the order of their file if their first labels were CIFAR's. So did those of
  the digits.
- The record of the images that a model had seen had no thumbnails.
- `config.json` did not say which keys the user had stated.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from wscat_jax.data import copies, manifest, ordering, prepared, sources, splits, thumbnails
from wscat_jax.data.dataset import Dataset
from wscat_jax.data.hashes import SeenImages, first_copies
from wscat_jax.data.manifest import Manifest
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import NO_CONTEXT, DataContext, LoadMode
from wscat_jax.settings import DataSettings, ExperimentSettings
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.stored_run import StoredRun

# The first ten test labels of CIFAR-10 and of CIFAR-100.
CIFAR_FIRST_LABELS = ((3, 8, 8, 0, 6, 6, 1, 6, 3, 1), (49, 33, 72, 51, 71, 92, 15, 14, 23, 0))
# The mean and std that the packaged configs had in formats 1 to 3, by `data.name`.
PACKAGED_NORMALISATIONS = {
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    "cifar100": ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "imagenet32": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}


def upgrade_config(content: dict[str, Any]) -> None:
    """Brings the content of a `config.json` from format 3 to format 4, in place.

    It adds `stated`, with the keys that only the user can have set and that still matter: a
    normalisation other than that of the packaged config, and the image size of an audit.
    """
    data_keys = content["config"]["data"]
    mean = tuple(data_keys.get("mean", ()))
    std = tuple(data_keys.get("std", ()))
    is_audit = bool(content.get("weights"))
    stated = []
    if mean and (mean, std) != PACKAGED_NORMALISATIONS.get(data_keys["name"]):
        stated += ["data.mean", "data.std"]
    if is_audit and data_keys.get("image_size"):
        stated.append("data.image_size")
    content["stated"] = stated


class Format3Run(StoredRun):
    """A run that keeps the split and the order of test images that format 3 gave it.

    It is not scored on test images that are copies or near-copies of its training images.
    """

    def load_data(
        self,
        settings: ExperimentSettings,
        dataset: Dataset | None = None,
        *,
        load_mode: LoadMode,
        context: DataContext = NO_CONTEXT,
    ) -> Data:
        """Returns the run's data, read and split by the rules of the run's first format.

        Other test images, which `LoadMode.TEST` asks for, are read by the current rules.
        """
        if load_mode is LoadMode.TEST:
            return super().load_data(settings, dataset, load_mode=load_mode, context=context)

        is_digits = dataset is None and not settings.data.path and settings.data.name == "digits"
        if dataset is None:
            dataset = self._load_dataset(settings.data, load_mode, context)
        else:
            dataset = sources.resized(dataset, settings.data.image_size)

        num_test = len(dataset.test.labels)
        if is_digits or self._keeps_file_order(dataset):
            test_order = np.arange(num_test)
        else:
            test_order = ordering.shuffled(num_test)
        data = self._split(dataset, settings, test_order, load_mode, context.seen)

        if copies.is_published(dataset, data.pixel_hashes):  # A benchmark keeps all its images.
            return data
        seen = data.seen_images.union(context.seen)
        near_copies = copies.nearly_seen(dataset, data.thumbnails, data.split.test, seen)
        return without_scoring(data, near_copies)

    def seen_images(self) -> SeenImages:
        """Returns the record of the images that the model was trained on, with thumbnails added.

        The thumbnails, by which near-copies are found, are made from the run's data. If that data
        is gone or would have to be downloaded, the record is returned as it is stored.
        """
        seen = super().seen_images()
        settings = self.config.settings.data
        if len(seen.thumbnails) or not self.workdir.seen_images.exists():
            return seen

        context = DataContext(class_names=self.config.class_names, labels=self.labels())
        if settings.labels and not files.user_path(settings.labels).exists():
            settings = dataclasses.replace(settings, labels="")  # The record of labels stands in.
        try:
            if sources.needs_download(settings):
                return seen
            dataset = self._load_dataset(settings, self.config.load_mode, context)
        except UserError:
            return seen

        pixel_hashes = prepared.hash_pixels(dataset)
        seen_rows = np.flatnonzero(np.isin(pixel_hashes, seen.hashes))
        return seen._replace(
            thumbnails=thumbnails.distinct(copies.thumbnails_of(dataset)[seen_rows]),
            names=dataset.name_hashes(seen_rows),
            is_test_checked=copies.is_published(dataset, pixel_hashes),
        )

    def _load_dataset(
        self, settings: DataSettings, load_mode: LoadMode, context: DataContext
    ) -> Dataset:
        """Returns the run's images. Image files get the labels and splits that the run gave."""
        root, table = sources.locate(settings)
        if not (root and root.is_dir()):
            return sources.load(settings, load_mode)
        entries = self._read_manifest(root, table, settings, load_mode, context)
        return sources.from_manifest(entries, settings, load_mode, context.shape)

    def _read_manifest(
        self,
        root: Path,
        table: Path | None,
        settings: DataSettings,
        load_mode: LoadMode,
        context: DataContext,
    ) -> Manifest:
        """Returns the image files below `root`, with labels, and with splits from folders alone."""
        entries = sources.read_manifest(
            root, table, settings, load_mode, context, tables_give_splits=False
        )
        if load_mode is LoadMode.TRAIN:
            return entries
        return manifest.with_validation_as_test(entries)

    def _keeps_file_order(self, dataset: Dataset) -> bool:
        """Returns whether the run took the test images in their given order, without shuffling."""
        return dataset.is_test_shuffled or tuple(dataset.test.labels[:10]) in CIFAR_FIRST_LABELS

    def _split(
        self,
        dataset: Dataset,
        settings: ExperimentSettings,
        test_order: np.ndarray,
        load_mode: LoadMode,
        seen: SeenImages,
    ) -> Data:
        """Returns the data as format 3 split it, with only exact copies kept on one side.

        Args:
            dataset: the images.
            settings: the run's settings.
            test_order: the rows of the data set's test images, in the order of the evaluation.
            load_mode: what the data is read for. Unless it is `TRAIN`, the classes are an external
                model's, which is assumed to have seen the data set's training images.
            seen: the images that the model is known to have been trained on.
        """
        pixel_hashes = prepared.hash_pixels(dataset)
        all_thumbnails = copies.thumbnails_of(dataset)
        first_copy = first_copies(pixel_hashes)
        assumed_seen = SeenImages()
        if load_mode is not LoadMode.TRAIN and len(dataset.test.labels):
            assumed_seen = copies.record_of_training_images(dataset, pixel_hashes, all_thumbnails)
        seen_rows, earlier_test = copies.exactly_seen(dataset, pixel_hashes, seen, assumed_seen)
        split = splits.split(
            dataset,
            settings.data,
            settings.seed,
            first_copy,
            seen_rows,
            earlier_test,
            test_order=test_order,
        )
        near_pairs = None  # The run trains on near-copies.
        return Data.of(
            dataset, settings.data, split, pixel_hashes, first_copy, near_pairs, all_thumbnails
        )


def without_scoring(data: Data, rows: np.ndarray) -> Data:
    """Returns the data with these rows moved from its test images to its unscored images."""
    split = splits.without_seen(data.split, rows)
    unscored = np.concatenate([data.split.unscored, split.unscored])
    return dataclasses.replace(data, split=split._replace(unscored=unscored))
