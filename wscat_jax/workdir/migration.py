"""Opens a work directory of any release as today's. No other module knows of earlier formats.

A run keeps the rules for data of the format that it began with, so that its split stays the same.

Under format 3, only exact copies were kept apart, and a table gave no splits. Test images kept the
order of their file if their labels began as CIFAR's do, and so did the digits. The record of seen
images had no thumbnails, and a run did not store which keys were stated.

Under format 2, a name such as `none` was never a class, val/ never stood in for test/, and test
images could be trained on. Results could be stored beside a warning that they are false.

Two releases wrote format 1. The first stored no `outcomes.npz`, no fingerprint of the test images
and no image shape. Neither stored the identity of a result, the images that a model had seen, or
its labels. Both took any text for a class, and could split the copies of an image. Such a run gains
today's files one by one as it is evaluated again.
"""

import dataclasses
import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from wscat_jax.attacks.criteria import is_correct
from wscat_jax.attacks.threat import Threat
from wscat_jax.data import (
    copies,
    label_record,
    labeling,
    layout,
    manifest,
    ordering,
    prepared,
    sources,
    splits,
    thumbnails,
)
from wscat_jax.data.class_names import DoubtfulNames
from wscat_jax.data.dataset import Dataset
from wscat_jax.data.hashes import SeenImages, first_copies, image_ids
from wscat_jax.data.label_record import LabelRecord
from wscat_jax.data.label_table import TableReader
from wscat_jax.data.manifest import Manifest
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import NO_CONTEXT, DataContext, LoadMode
from wscat_jax.data.table_columns import Columns
from wscat_jax.evaluation.model_check import are_few
from wscat_jax.methods.registry import METHODS
from wscat_jax.models import Classifier, model_file, source
from wscat_jax.results import ImageSet, Results, RunInfo
from wscat_jax.settings import DataSettings, ExperimentSettings
from wscat_jax.training import history
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.paths import StoredConfig, Workdir
from wscat_jax.workdir.stored_run import StoredRun

Json = dict[str, Any]

# The first test labels of CIFAR-10 and CIFAR-100.
OFFICIAL_STARTS = ((3, 8, 8, 0, 6, 6, 1, 6, 3, 1), (49, 33, 72, 51, 71, 92, 15, 14, 23, 0))
# Those of the packaged configs in formats 1 to 3. A run with any other had it from its user.
PACKAGED_NORMALISATIONS = {
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    "cifar100": ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "imagenet32": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
MIXED_MEAN = (
    "The Mean is of columns that had different numbers of images. Run `evaluate` again for the "
    "Mean of one sample."
)
# The warnings that were given where today there is a refusal, or another figure.
FALSE_FIGURE = re.compile(
    "ends in a softmax|model is random|logits depend on the other images|gradient is NaN"
    "|weights may be misread|are also among the training images|are no fair sample"
    "|so some were held out of its labelled ones"
)
ZERO_GRADIENT = re.compile(r"zero gradient at (\d+) of (\d+) images")

log = logging.getLogger(__name__)


def open_run(workdir: Workdir) -> StoredRun:
    if not workdir.config.exists():
        raise UserError(
            f"{workdir.root} holds no run: it has no config.json. Start one with `train` and "
            "--config."
        )
    stored = files.read_json(workdir.config)
    keys = stored["config"]
    keys.pop("preset_revision", None)
    version, is_verbatim = stored.pop("format_version"), stored.pop("verbatim", False)
    if version < 3:
        stored["first_format"] = 1 if is_verbatim else version
    if version == 1:
        stored.setdefault("test_order", "file")
        kinds = {
            source.parse(name).kind for name in (keys["model"], keys["teacher"].get("model", ""))
        }
        if source.Kind.FACTORY in kinds and keys["train"].get("optimizer") == "muon":
            keys["train"]["optimizer"] = "muon_conv"  # Its dense layers got Adam.
    if "stated" not in stored:
        stored["stated"] = _known_as_stated(keys, is_audit=bool(stored.get("weights")))
    config = StoredConfig(**stored)
    kind = {1: Format1Run, 2: Format2Run, 3: Format3Run}.get(config.first_format, StoredRun)
    return kind(workdir, config, open_run)


def _known_as_stated(keys: Json, *, is_audit: bool) -> list[str]:
    """Returns the keys of an earlier run that only its user can have set, and that still matter."""
    data, stated = keys["data"], []
    normalisation = tuple(data.get("mean", ())), tuple(data.get("std", ()))
    if normalisation[0] and normalisation != PACKAGED_NORMALISATIONS.get(data["name"]):
        stated += ["data.mean", "data.std"]
    if is_audit and data.get("image_size"):
        stated.append("data.image_size")
    return stated


class Format3Run(StoredRun):
    """Keeps the split and the test order that it began with, but scores no copy that it saw."""

    def load_data(
        self,
        settings: ExperimentSettings,
        dataset: Dataset | None = None,
        *,
        load_mode: LoadMode,
        context: DataContext = NO_CONTEXT,
    ) -> Data:
        """Returns the run's data by its own rules. Other test images are read by today's."""
        if load_mode is LoadMode.TEST:
            return super().load_data(settings, dataset, load_mode=load_mode, context=context)
        is_digits = dataset is None and not settings.data.path and settings.data.name == "digits"
        if dataset is None:
            dataset = self._dataset(settings.data, load_mode, context)
        else:
            dataset = sources.resized(dataset, settings.data.image_size)
        count = len(dataset.test.labels)
        keeps_order = is_digits or self._keeps_file_order(dataset)
        test_order = np.arange(count) if keeps_order else ordering.shuffled(count)
        data = self._split(dataset, settings, test_order, load_mode, context.seen)
        if copies.is_published(dataset, data.pixel_hashes):
            return data
        seen = data.seen_images.union(context.seen)
        near = copies.nearly_seen(dataset, data.thumbnails, data.split.test, seen)
        return _without_scoring(data, near)

    def seen_images(self) -> SeenImages:
        """Returns its record, with the thumbnails of those images that its data still has."""
        seen, settings = super().seen_images(), self.config.settings.data
        if len(seen.thumbnails) or not self.workdir.seen_images.exists():
            return seen
        context = DataContext(class_names=self.config.class_names, labels=self.labels())
        if settings.labels and not files.user_path(settings.labels).exists():
            settings = dataclasses.replace(settings, labels="")
        try:
            if sources.needs_download(settings):
                return seen
            dataset = self._dataset(settings, self.config.load_mode, context)
        except UserError:
            return seen
        hashes = prepared.hash_pixels(dataset)
        rows = np.flatnonzero(np.isin(hashes, seen.hashes))
        return seen._replace(
            thumbnails=thumbnails.distinct(copies.thumbnails_of(dataset)[rows]),
            names=dataset.name_hashes(rows),
            is_test_checked=copies.is_published(dataset, hashes),
        )

    def _dataset(
        self, settings: DataSettings, load_mode: LoadMode, context: DataContext
    ) -> Dataset:
        """Returns the run's images, with the labels and splits that it gave to their files."""
        root, table = sources.locate(settings)
        if not (root and root.is_dir()):
            return sources.load(settings, load_mode)
        entries = self._manifest(root, table, settings, load_mode, context)
        return sources.from_manifest(entries, settings, load_mode, context.shape)

    def _manifest(
        self,
        root: Path,
        table: Path | None,
        settings: DataSettings,
        load_mode: LoadMode,
        context: DataContext,
    ) -> Manifest:
        """Returns the list of its files, whose folders alone gave their splits."""
        entries = sources.read_manifest(
            root, table, settings, load_mode, context, tables_give_splits=False
        )
        return entries if load_mode is LoadMode.TRAIN else manifest.with_test(entries)

    def _keeps_file_order(self, dataset: Dataset) -> bool:
        """Returns whether it took the test images in the order in which they come."""
        return dataset.is_test_shuffled or tuple(dataset.test.labels[:10]) in OFFICIAL_STARTS

    def _split(
        self,
        dataset: Dataset,
        settings: ExperimentSettings,
        test_order: np.ndarray,
        load_mode: LoadMode,
        seen: SeenImages,
    ) -> Data:
        """Returns the data as the run split it, with exact copies kept apart."""
        hashes, small = prepared.hash_pixels(dataset), copies.thumbnails_of(dataset)
        assumed, first_copy = SeenImages(), first_copies(hashes)
        if load_mode is not LoadMode.TRAIN and len(dataset.test.labels):
            assumed = copies.training_images(dataset, hashes, small)
        seen_rows, earlier_test = copies.exactly_seen(dataset, hashes, seen, assumed)
        split = splits.split(
            dataset,
            settings.data,
            settings.seed,
            first_copy,
            seen_rows,
            earlier_test,
            test_order=test_order,
        )
        return Data.of(dataset, settings.data, split, hashes, first_copy, None, small)


class Format2Run(Format3Run):
    """Trains on the images that it began with, and is tested on the test images that are left."""

    def _manifest(
        self,
        root: Path,
        table: Path | None,
        settings: DataSettings,
        load_mode: LoadMode,
        context: DataContext,
    ) -> Manifest:
        names = [label.name for label in self.labels().values()]
        context = context._replace(class_names=names, has_every_class=True)
        return sources.read_manifest(
            root, table, settings, load_mode, context, tables_give_splits=False
        )

    def _split(
        self,
        dataset: Dataset,
        settings: ExperimentSettings,
        test_order: np.ndarray,
        load_mode: LoadMode,
        seen: SeenImages,
    ) -> Data:
        """Returns the data as the run split it. Test images that it trained on are not scored."""
        hashes, small = prepared.hash_pixels(dataset), copies.thumbnails_of(dataset)
        first_copy = self._first_copies(hashes, len(dataset.train.labels))
        split = splits.split(
            dataset, settings.data, settings.seed, first_copy, test_order=test_order
        )
        data = Data.of(dataset, settings.data, split, hashes, first_copy, None, small)
        trained_on = np.concatenate([data.seen_images.hashes, seen.hashes])
        return _without_scoring(data, split.test[np.isin(data.test_hashes, trained_on).any(axis=1)])

    def _first_copies(self, hashes: np.ndarray, num_train: int) -> np.ndarray:
        """Returns the first copy of each image, as the split took them."""
        return np.concatenate([first_copies(hashes[:num_train]), np.arange(num_train, len(hashes))])

    def own_results(self) -> Results:
        results = self._stored_results()
        warnings = " ".join(results.warnings)
        zeros = ZERO_GRADIENT.search(warnings)
        is_flat = zeros and not are_few(*map(int, zeros.groups())) and "one class" not in warnings
        is_false = not results.headline and bool(FALSE_FIGURE.search(warnings) or is_flat)
        return dataclasses.replace(results, is_false=is_false)

    def _stored_results(self) -> Results:
        return super().own_results()


class Format1Run(Format2Run):
    """Works out from the run's data and its cache whatever its files lack."""

    def model(self, network: Any = None) -> Classifier:
        model = super().model(network)
        shape = model.image_shape or self._data().dataset.image_shape
        return dataclasses.replace(model, image_shape=shape)

    def _manifest(
        self,
        root: Path,
        table: Path | None,
        settings: DataSettings,
        load_mode: LoadMode,
        context: DataContext,
    ) -> Manifest:
        """Any text is a class, and one table is all that amends the folders."""
        entries = layout.walk(root, table.suffix if table else None)
        if not table:
            return entries
        reader = _VerbatimReader(root, entries, manifest.classes(entries), DoubtfulNames())
        columns = Columns(settings.path_column, settings.label_column)
        return labeling.with_table(entries, reader.read(table, "", columns))

    def _keeps_file_order(self, dataset: Dataset) -> bool:
        """Returns whether it took the test images as they come, which it did unless by class."""
        labels = dataset.test.labels
        if self.config.test_order == "file" and len(labels) and not _is_grouped(labels):
            return True
        return super()._keeps_file_order(dataset)

    def _first_copies(self, hashes: np.ndarray, num_train: int) -> np.ndarray:
        """Returns each image as its own first copy."""
        return np.arange(len(hashes))

    def has_test(self, data: Data) -> bool:
        """Without a fingerprint of its test images, it goes by the one in its cache."""
        return super().has_test(data) if self.config.test else self._is_cached(data)

    def info(self) -> RunInfo:
        return RunInfo.from_dict(self._with_info(files.read_json(self.workdir.training)))

    def labels(self) -> LabelRecord:
        """Those of class folders alone need no record."""
        settings = self.config.settings.data
        if self.workdir.label_record.exists() or not settings.labels:
            return super().labels()
        try:
            root, table = sources.locate(settings)
            assert root, "A run that had a table had a folder."
            context = DataContext(has_every_class=True)
            entries = sources.read_manifest(
                root, table, settings, LoadMode.TRAIN, context, tables_give_splits=False
            )
            return label_record.from_manifest(entries)
        except UserError as error:
            log.warning("The labels in the earlier run's table are left out. %s", error)
            return {}

    def with_outcomes(self, results: Results) -> Results:
        if self.workdir.outcomes.exists():
            return super().with_outcomes(results)
        try:
            data, saved = self._data(), files.read_arrays(self.workdir.evaluation)
            if not self._is_cached(data):
                raise UserError("Its test images have changed.")
        except UserError as error:
            raise UserError(
                f"{self.workdir.root} has no outcomes.npz, which `evaluate` writes. {error}"
            ) from error
        images, labels = data.test.take(slice(results.num_images["natural"]))
        natural = is_correct(saved["natural"][: len(labels)], labels)
        saved |= {"natural": natural, "autoattack": saved.get("autoattack: square", natural)}
        if size := results.num_images.get("nrf"):
            saved["nrf"] = np.isinf(saved[f"nrf on {size}"]) & natural[:size]
        columns = {
            name: saved[name][:n] for name, n in results.num_images.items() if name != "mean"
        }
        image_set = ImageSet(image_ids(images), labels, images.shape[1:])
        return dataclasses.replace(results, image_set=image_set, outcomes=columns)

    def _stored_results(self) -> Results:
        """The exact time that a model took to train stands in for its fingerprint."""
        results = files.read_json(self.workdir.results)
        if "identity" in results:
            return Results.from_dict(results)
        model = {"weights": self.config.weights or repr(results["train_seconds"])}
        main = _read_if_there(self.workdir.main.results)
        if "identity" in main and main["train_seconds"] == results["train_seconds"]:
            model = main["identity"]["model"]
        threat = dataclasses.asdict(Threat(results["epsilon"]))
        results["identity"] = {"model": model, "images": self.config.test, "threat": threat}
        counts = results["num_images"]
        if counts.get("mean", np.inf) < counts["natural"] and "same_images" not in results:
            results["warnings"].append(MIXED_MEAN)
        return Results.from_dict(self._with_info(results))

    def _with_info(self, info: Json) -> Json:
        """Adds the fields that an old `training.json` or `results.json` lacks."""
        if "uses_unlabeled" in info:
            return info
        workdir, settings = self.workdir, self.config.settings
        added: Json = {"method": settings.method, "dataset": settings.data.name}
        added["model"] = info.get("model") or model_file.architecture(workdir.model)
        if "num_labeled" not in info:
            counts = _read_if_there(workdir.main.results)
            if not counts:
                data = self._data()
                counts = {"num_labeled": data.num_labeled, "num_unlabeled": data.num_unlabeled}
            added |= {name: counts[name] for name in ("num_labeled", "num_unlabeled")}
        if self.config.weights:
            return added | {"uses_unlabeled": False, "adversarial_training": None} | info
        if method := METHODS.get(settings.method):
            uses_unlabeled = method.teacher or method.uses_unlabeled
            adversarial = method.adversarial
        else:  # A user's method is not imported to ask it, so its traces answer.
            epochs = history.read(workdir.history)
            uses_unlabeled = workdir.pseudo_labels.exists() or "teacher_accuracy" in info
            adversarial = not epochs or "val_cw" in epochs[-1]
        added |= {"uses_unlabeled": bool(uses_unlabeled), "adversarial_training": adversarial}
        return added | info

    def _is_cached(self, data: Data) -> bool:
        path = self.workdir.evaluation
        weights = jax.tree.leaves(model_file.read(self.workdir.model))
        subject = files.read_arrays(path).get("subject") if path.exists() else None
        return bool(subject == files.fingerprint([*weights, *data.test]))


class _VerbatimReader(TableReader):
    def single_label(self, labels: list[str], texts: Collection[str]) -> str:
        return "".join(labels)


def _is_grouped(labels: np.ndarray) -> bool:
    """Returns whether the labels come class by class, or far more nearly so than by chance."""
    counts, num_changes = np.bincount(labels), np.count_nonzero(np.diff(labels))
    expected = (1 - np.sum((counts / len(labels)) ** 2)) * (len(labels) - 1)
    is_sorted = 0 < num_changes < np.count_nonzero(counts)
    return bool(is_sorted or num_changes < expected - 5 * np.sqrt(len(labels) / 4))


def _without_scoring(data: Data, rows: np.ndarray) -> Data:
    """Returns the data with these test rows among the unscored ones."""
    split = splits.without_seen(data.split, rows)
    unscored = np.concatenate([data.split.unscored, split.unscored])
    return dataclasses.replace(data, split=split._replace(unscored=unscored))


def _read_if_there(path: Path) -> Json:
    return files.read_json(path) if path.exists() else {}
