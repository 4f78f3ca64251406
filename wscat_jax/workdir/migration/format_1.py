"""Reads a run that began under format 1, which the releases at commits 0ecf345 and e785177 wrote.

Format 1 differs from format 2 in these ways:

- Any text was a class, and the copies of an image could fall on both sides of a split.
- Results had no identity, and no profile of the model.
- There was no record of the labels, or of the images that a model had seen.
- The first of the two releases stored no `outcomes.npz`, no fingerprint of the test images and no
  image shape, and did not shuffle test images unless they came class by class.

Such a run gains the current files one by one as it is evaluated again. So each method here first
looks whether its file is still an old one.
"""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from wscat_jax.attacks.criteria import is_correct
from wscat_jax.attacks.threat import Threat
from wscat_jax.data import label_record, labeling, layout, manifest, sources
from wscat_jax.data.class_names import DoubtfulNames
from wscat_jax.data.dataset import Dataset
from wscat_jax.data.hashes import image_ids
from wscat_jax.data.label_record import LabelRecord
from wscat_jax.data.label_table import TableReader
from wscat_jax.data.manifest import Manifest
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import DataContext, LoadMode
from wscat_jax.data.table_columns import Columns
from wscat_jax.methods.registry import METHODS
from wscat_jax.models import Classifier, model_file, source
from wscat_jax.results import ImageSet, ModelProfile, Results, RunInfo
from wscat_jax.settings import DataSettings
from wscat_jax.training import history
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.migration.format_2 import Format2Run
from wscat_jax.workdir.stored_config import StoredConfig
from wscat_jax.workdir.stored_run import PROFILE_PREFIX

Json = dict[str, Any]

# Labels count as grouped by class if they change this many standard deviations less than by chance.
GROUPED_DEVIATIONS = 5

log = logging.getLogger(__name__)


def upgrade_config(content: Json) -> None:
    """Brings the content of a `config.json` from format 1 to format 2, in place."""
    content["verbatim"] = True  # Format 2 marked a run that had begun under format 1 in this way.
    content.setdefault("test_order", "file")  # The second release stored "shuffled".

    # Under format 1, `muon` gave the dense layers of a user's own network to Adam.
    keys = content["config"]
    model_names = (keys["model"], keys["teacher"].get("model", ""))
    model_kinds = {source.parse(name).kind for name in model_names}
    if source.Kind.FACTORY in model_kinds and keys["train"].get("optimizer") == "muon":
        keys["train"]["optimizer"] = "muon_conv"


class Format1Run(Format2Run):
    """A run of format 1. What its files lack is worked out from its data and its cache."""

    def model(self, network: Any = None) -> Classifier:
        """Returns the trained model. If its file has no image shape, the data's is taken."""
        model = super().model(network)
        image_shape = model.image_shape or self._load_own_data().dataset.image_shape
        return dataclasses.replace(model, image_shape=image_shape)

    def is_own_data(self, other: StoredConfig) -> bool:
        """Returns whether `other` records this run's images, as far as those are recorded."""
        if self.config.test:
            return super().is_own_data(other)
        return other.data == self.config.data

    def has_same_test_images(self, data: Data) -> bool:
        """Returns whether `data` has the run's test images, which its cache may have to show."""
        if self.config.test:
            return super().has_same_test_images(data)
        return self._is_cache_of(data)

    def info(self) -> RunInfo:
        """Returns the record of how the model was trained, with the fields that it lacks added."""
        return RunInfo.from_dict(self._with_run_info(files.read_json(self.workdir.training)))

    def labels(self) -> LabelRecord:
        """Returns the label of each image file, from the run's record or else from its table.

        A run that had only class folders needs no record, and gets an empty one. So does a run
        whose table can no longer be read, with a warning.
        """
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

    def has_comparable_identity(self, results: Results) -> bool:
        """Returns whether the results have a real fingerprint of their model, not a stand-in."""
        return bool(results.identity.model.outputs)

    def with_outcomes(self, results: Results) -> Results:
        """Returns the results with each image's outcomes, from `outcomes.npz` or from the cache.

        Raises:
            UserError: if there is no `outcomes.npz`, and the cache or the test images are gone or
                have changed.
        """
        if self.workdir.outcomes.exists():
            return super().with_outcomes(results)
        try:
            data = self._load_own_data()
            cache = files.read_arrays(self.workdir.evaluation)
            if not self._is_cache_of(data):
                raise UserError("Its test images have changed.")
        except UserError as error:
            raise UserError(
                f"{self.workdir.root} has no outcomes.npz, which `evaluate` writes. {error}"
            ) from error
        images, labels = data.test.take(slice(results.num_images["natural"]))
        return dataclasses.replace(
            results,
            image_set=ImageSet(image_ids(images), labels, images.shape[1:]),
            outcomes=_outcomes_from_cache(cache, labels, results.num_images),
        )

    def _image_set(self, arrays: Mapping[str, np.ndarray]) -> ImageSet:
        """Returns the test images of `outcomes.npz`, which may lack their originals' hashes."""
        if "originals" in arrays:
            return super()._image_set(arrays)
        return ImageSet(arrays["images"], arrays["labels"], tuple(arrays["image_shape"]))

    def _model_profile(self, arrays: Mapping[str, np.ndarray]) -> ModelProfile | None:
        """Returns the model's profile from `outcomes.npz`, or None if that file has none."""
        if any(name.startswith(PROFILE_PREFIX) for name in arrays):
            return super()._model_profile(arrays)
        return None

    def _read_manifest(
        self,
        root: Path,
        table: Path | None,
        settings: DataSettings,
        load_mode: LoadMode,
        context: DataContext,
    ) -> Manifest:
        """Returns the image files below `root`, labelled by their folders and by `table` alone.

        Any text is a class, even one such as `none` or `?`.
        """
        if not table:
            return layout.walk(root, None)
        entries = layout.walk(root, table.suffix)
        reader = _VerbatimReader(root, entries, manifest.classes(entries), DoubtfulNames())
        columns = Columns(settings.path_column, settings.label_column)
        return labeling.with_table(entries, reader.read(table, "", columns))

    def _keeps_file_order(self, dataset: Dataset) -> bool:
        """Returns whether the run took the test images in their given order, without shuffling."""
        labels = dataset.test.labels
        if self.config.test_order == "file" and len(labels) and not _is_grouped(labels):
            return True
        return super()._keeps_file_order(dataset)

    def _first_copies(self, pixel_hashes: np.ndarray, num_train: int) -> np.ndarray:
        """Returns each image's own row as its first copy, since format 1 sought no copies."""
        return np.arange(len(pixel_hashes))

    def _read_results(self) -> Results:
        """Returns the content of `results.json`, with the identity and fields that it lacks."""
        content = files.read_json(self.workdir.results)
        if "identity" in content:
            return Results.from_dict(content)
        content["identity"] = {
            "model": self._model_fingerprint(content["train_seconds"]),
            "images": self.config.test,
            "threat": dataclasses.asdict(Threat(content["epsilon"])),
        }
        return Results.from_dict(self._with_run_info(content))

    def _model_fingerprint(self, train_seconds: float | None) -> Json:
        """Returns, as JSON, a fingerprint for the model of results that were stored without one.

        The exact time that a model took to train tells it from other models. If the run's main
        results have that time and a real fingerprint, that fingerprint is returned. Otherwise the
        time itself stands in, or for an audit the name of the model.
        """
        main_results = _read_json_or_empty(self.workdir.main.results)
        if "identity" in main_results and main_results["train_seconds"] == train_seconds:
            return main_results["identity"]["model"]
        return {"weights": self.config.weights or repr(train_seconds)}

    def _with_run_info(self, content: Json) -> Json:
        """Returns the content of `training.json` or `results.json` with `RunInfo`'s fields added.

        A field that the file has already keeps its value.
        """
        if "uses_unlabeled" in content:  # A later release has written it.
            return content
        settings = self.config.settings
        added: Json = {
            "method": settings.method,
            "dataset": settings.data.name,
            "model": content.get("model") or model_file.architecture(self.workdir.model),
        }
        if "num_labeled" not in content:
            added["num_labeled"], added["num_unlabeled"] = self._count_training_images()
        added["uses_unlabeled"], added["adversarial_training"] = self._infer_training(content)
        return added | content

    def _count_training_images(self) -> tuple[int, int]:
        """Returns the numbers of labelled and of unlabelled images, from the results or data."""
        main_results = _read_json_or_empty(self.workdir.main.results)
        if main_results:
            return main_results["num_labeled"], main_results["num_unlabeled"]
        data = self._load_own_data()
        return data.num_labeled, data.num_unlabeled

    def _infer_training(self, content: Json) -> tuple[bool, bool | None]:
        """Returns whether the run trained on unlabelled images, and whether against an attack.

        Args:
            content: that of the run's `training.json` or `results.json`.
        """
        if self.config.weights:  # An audit has trained nothing.
            return False, None
        method = METHODS.get(self.config.settings.method)
        if method:
            return bool(method.teacher or method.uses_unlabeled), method.adversarial
        # A user's method is not imported to ask it, so the files that it has left must answer.
        epochs = history.read(self.workdir.history)
        uses_unlabeled = self.workdir.pseudo_labels.exists() or "teacher_accuracy" in content
        is_adversarial = not epochs or "val_cw" in epochs[-1]
        return uses_unlabeled, is_adversarial

    def _is_cache_of(self, data: Data) -> bool:
        """Returns whether `evaluation.npz` is of the run's weights and of `data`'s test images."""
        weights = jax.tree.leaves(model_file.read(self.workdir.model))
        if not self.workdir.evaluation.exists():
            return False
        cached_fingerprint = files.read_arrays(self.workdir.evaluation).get("subject")
        return bool(cached_fingerprint == files.fingerprint([*weights, *data.test]))


class _VerbatimReader(TableReader):
    """Reads a table of labels as format 1 did, which took any text for a class."""

    def single_label(self, labels: list[str], texts: Collection[str]) -> str:
        """Returns the text of a row's label cells as it is written, whatever it says."""
        return "".join(labels)


def _outcomes_from_cache(
    cache: Mapping[str, np.ndarray], labels: np.ndarray, num_images: Mapping[str, int]
) -> dict[str, np.ndarray]:
    """Returns, for each column of the results, which test images the model got right.

    Args:
        cache: the arrays of an `evaluation.npz` of the first release.
        labels: those of the test images that were evaluated.
        num_images: the number of images in each column.
    """
    is_natural_correct = is_correct(cache["natural"][: len(labels)], labels)  # It holds logits.
    columns = dict(cache)
    columns["natural"] = is_natural_correct
    columns["autoattack"] = cache.get("autoattack: square", is_natural_correct)  # Its last attack.
    num_nrf_images = num_images.get("nrf")
    if num_nrf_images:
        is_unbroken = np.isinf(cache[f"nrf on {num_nrf_images}"])
        columns["nrf"] = is_unbroken & is_natural_correct[:num_nrf_images]
    return {name: columns[name][:size] for name, size in num_images.items() if name != "mean"}


def _is_grouped(labels: np.ndarray) -> bool:
    """Returns whether the labels come class by class, or far more nearly so than by chance."""
    class_counts = np.bincount(labels)
    num_changes = np.count_nonzero(np.diff(labels))
    is_sorted = 0 < num_changes < np.count_nonzero(class_counts)
    chance_of_change = 1 - np.sum((class_counts / len(labels)) ** 2)
    expected_changes = chance_of_change * (len(labels) - 1)
    deviation = np.sqrt(len(labels) / 4)
    return bool(is_sorted or num_changes < expected_changes - GROUPED_DEVIATIONS * deviation)


def _read_json_or_empty(path: Path) -> Json:
    """Returns the content of a stored JSON file, or an empty dict if there is no such file."""
    return files.read_json(path) if path.exists() else {}
