"""Opens a work directory of any release as today's. No other module knows of earlier formats.

Two releases wrote format 1. The first stored no `outcomes.npz`, no fingerprint of the test images
and no image shape. Neither stored the identity of a result, the images that a model had seen, or
its labels. Both took any text for a class, and could split the copies of an image. A run that
began under them stays `verbatim`, and gains today's files one by one as it is evaluated again.
"""

import dataclasses
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from wscat_jax.attacks.criteria import is_correct
from wscat_jax.attacks.threat import Threat
from wscat_jax.data import label_record, labeling, layout, manifest, prepared, sources
from wscat_jax.data.dataset import Dataset
from wscat_jax.data.hashes import SeenImages, image_ids
from wscat_jax.data.label_record import EMPTY, LabelRecord
from wscat_jax.data.label_table import TableReader
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import Purpose
from wscat_jax.data.table_columns import Columns
from wscat_jax.experiment.stored_run import StoredRun
from wscat_jax.experiment.workdir import StoredConfig, Workdir
from wscat_jax.methods.registry import METHODS
from wscat_jax.models import Classifier, model_file, source
from wscat_jax.results import ImageSet, Results, RunInfo
from wscat_jax.settings import DataSettings, ExperimentSettings
from wscat_jax.training import history
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError

Json = dict[str, Any]

MIXED_MEAN = (
    "The Mean is of columns that had different numbers of images. Run `evaluate` again for the "
    "Mean of one sample."
)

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
    if stored.pop("format_version") == 1:
        stored = {"test_order": "file", **stored, "verbatim": True}
        kinds = {
            source.parse(name).kind for name in (keys["model"], keys["teacher"].get("model", ""))
        }
        if source.Kind.FACTORY in kinds and keys["train"].get("optimizer") == "muon":
            keys["train"]["optimizer"] = "muon_conv"  # Its dense layers got Adam.
    config = StoredConfig(**stored)
    return (Format1Run if config.verbatim else StoredRun)(workdir, config)


class Format1Run(StoredRun):
    """Works out from the run's data and its cache whatever its files lack."""

    def model(self, network: Any = None) -> Classifier:
        model = super().model(network)
        shape = model.image_shape or self._data().dataset.image_shape
        return dataclasses.replace(model, image_shape=shape)

    def load_data(
        self,
        settings: ExperimentSettings,
        dataset: Dataset | None = None,
        *,
        purpose: Purpose,
        shape: tuple[int, ...] = (),
        inherited: LabelRecord = EMPTY,
    ) -> Data:
        if dataset is None:
            dataset = _verbatim_dataset(settings.data, purpose, shape)
        else:
            dataset = sources.resized(dataset, settings.data.image_size)
        labels = dataset.test.labels
        is_by_class = np.count_nonzero(np.diff(labels)) < len(np.unique(labels))
        if self.config.test_order == "file" and not is_by_class:
            dataset = dataset._replace(is_test_shuffled=True)
        no_copies = np.arange(len(dataset.train.labels) + len(labels))
        return prepared.split_dataset(dataset, settings.data, settings.seed, no_copies)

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
            return label_record.from_manifest(sources.load(settings, self.config.purpose).manifest)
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

    def _read_results(self) -> Results:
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
            counts = _read_if_there(workdir.main.results) or self._data().counts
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

    def _seen_by(self, parent: str) -> SeenImages:
        try:
            return open_run(Workdir(files.run_path(parent))).seen_images()
        except UserError:
            return super()._seen_by(parent)

    def _is_cached(self, data: Data) -> bool:
        path = self.workdir.evaluation
        weights = jax.tree.leaves(model_file.read(self.workdir.model))
        subject = files.read_arrays(path).get("subject") if path.exists() else None
        return bool(subject == files.fingerprint([*weights, *data.test]))


class _VerbatimReader(TableReader):
    def single_label(self, labels: list[str], texts: Collection[str]) -> str:
        return "".join(labels)


def _verbatim_dataset(settings: DataSettings, purpose: Purpose, shape: tuple[int, ...]) -> Dataset:
    """Any text is a class, and one table is all that amends the folders."""
    root, table = sources.locate(settings)
    if not (root and root.is_dir()):
        return sources.load(settings, purpose)
    entries = layout.walk(root, table.suffix if table else None)
    if table:
        columns = Columns(settings.path_column, settings.label_column)
        rows = _VerbatimReader(root, entries, manifest.classes(entries)).read(table, "", columns)
        entries = labeling.with_table(entries, rows)
    return sources.from_manifest(entries, settings, purpose, shape)


def _read_if_there(path: Path) -> Json:
    return files.read_json(path) if path.exists() else {}
