"""Turns what earlier releases stored into today's values. No other module knows of their formats.

Two releases wrote format 1. The first stored no `outcomes.npz`, no fingerprint of the test images
and no image shape. Neither stored the identity of a result, the images that a model had seen, or
its labels. Both took any text for a class, and could split the copies of an image.
"""

import dataclasses
import json
import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from wscat_jax import config, presets
from wscat_jax.attacks.criteria import is_correct
from wscat_jax.attacks.threat import Threat
from wscat_jax.data import label_record, labeling, layout, prepared, sources
from wscat_jax.data.dataset import Dataset
from wscat_jax.data.hashes import SeenImages, image_ids
from wscat_jax.data.label_record import LabelRecord
from wscat_jax.data.label_table import TableReader
from wscat_jax.data.manifest import classes
from wscat_jax.data.prepared import Data
from wscat_jax.data.sources import Purpose
from wscat_jax.data.table_columns import Columns
from wscat_jax.evaluation import cache, scores
from wscat_jax.experiment.workdir import StoredConfig, Workdir
from wscat_jax.methods.registry import DEFINED_BY_TEACHER, METHODS
from wscat_jax.models import Classifier, Network, model_file
from wscat_jax.results import Identity, ImageSet, Results
from wscat_jax.settings import DataSettings, ExperimentSettings
from wscat_jax.training import history
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError
from wscat_jax.utils.plugins import is_plugin

Json = dict[str, Any]

# The keys that revision 2 of `presets.fast_at_full_size` changed.
REVISED_KEYS = (
    *("preset_revision", "train.attack_step_share", "train.epsilon_ramp", "train.robust_weight"),
    *("train.soft_labels", "train.label_temperature", "train.slow_average", "train.later_margin"),
)
MIXED_MEAN = (
    "The Mean under `accuracy` in results.json is of columns of unlike sizes, as the first release "
    "took it. `evaluate` prints the Mean of one sample."
)

log = logging.getLogger(__name__)


def upgrade_config(stored: Json) -> StoredConfig:
    if stored.pop("format_version") == 1:
        stored.setdefault("test_order", "file")
        stored["verbatim"] = True
        keys = stored["config"]
        is_custom = is_plugin(keys["model"]) or is_plugin(keys["teacher"].get("model"))
        if is_custom and keys["train"].get("optimizer") == "muon":  # Dense layers got Adam.
            keys["train"]["optimizer"] = "muon_conv"
    return StoredConfig(**stored)


def as_begun(given: ExperimentSettings, stored: ExperimentSettings) -> ExperimentSettings:
    """The `given` settings, less what their command has come to mean since the run began."""
    values, kept = given.values(), []
    if stored.run.preset_revision < given.run.preset_revision:
        presets.fast_at_full_size(preset := config.defaults())
        kept += [name for name in REVISED_KEYS if values[name] == config.flatten(preset)[name]]
    if given.run.method in DEFINED_BY_TEACHER and not given.teacher.method:
        kept.append("teacher.method")  # In the first release, a preset replaced even that teacher.
    if (stored.step.optimizer, given.step.optimizer) == ("muon_conv", "muon"):
        kept.append("train.optimizer")
    return ExperimentSettings.of(values | {name: stored.values()[name] for name in kept})


def with_image_shape(model: Classifier, stored: StoredConfig) -> Classifier:
    shape = model.image_shape or _stored_data(stored).dataset.image_shape
    return dataclasses.replace(model, image_shape=shape)


def has_same_test(data: Data, workdir: Workdir) -> bool:
    """For a run that has no fingerprint of its test images. Its cache has one."""
    saved = files.read_arrays(workdir.evaluation) if workdir.evaluation.exists() else {}
    return bool(saved.get("subject") == _subject(model_file.read(workdir.model), data))


def upgrade_run_info(info: Json, workdir: Workdir, stored: StoredConfig) -> Json:
    """Adds the fields that an old `training.json` or `results.json` lacks."""
    if "uses_unlabeled" in info:
        return info
    settings, method = stored.settings, METHODS.get(stored.config["method"])
    added: Json = {"method": settings.run.method, "dataset": settings.data.name}
    added["model"] = info.get("model") or model_file.architecture(workdir.model)
    if "num_labeled" not in info:
        counts = _read_if_there(workdir.own.results) or _stored_data(stored).counts
        added |= {name: counts[name] for name in ("num_labeled", "num_unlabeled")}
    if stored.weights:
        return added | {"uses_unlabeled": False, "adversarial_training": None} | info
    if method:
        uses_unlabeled, adversarial = method.teacher or method.uses_unlabeled, method.adversarial
    else:  # A user's method is not imported to ask it, so its traces answer.
        epochs = history.read(workdir.history)
        uses_unlabeled = workdir.pseudo_labels.exists() or "teacher_accuracy" in info
        adversarial = not epochs or "val_cw" in epochs[-1]
    added |= {"uses_unlabeled": bool(uses_unlabeled), "adversarial_training": adversarial}
    return added | info


def upgrade_results(results: Json, workdir: Workdir, stored: StoredConfig) -> Json:
    """The exact time that a model took to train stands in for its fingerprint."""
    if "identity" in results:
        return results
    model = {"weights": stored.weights or repr(results["train_seconds"])}
    own = _read_if_there(workdir.own.results)
    if "identity" in own and own["train_seconds"] == results["train_seconds"]:
        model = own["identity"]["model"]
    threat = dataclasses.asdict(Threat(results["epsilon"]))
    results["identity"] = {"model": model, "images": stored.test, "threat": threat}
    counts = results["num_images"]
    if counts.get("mean", np.inf) < counts["natural"] and "same_images" not in results:
        results["warnings"].append(MIXED_MEAN)
    return upgrade_run_info(results, workdir, stored)


def keep_mixed_mean(results: Results, workdir: Workdir, stored: StoredConfig) -> Results:
    """A Mean of the first release stays on record for as long as its five parts are unchanged."""
    if stored.test_order != "file" or not workdir.results.exists():
        return results
    old, new = files.read_json(workdir.results), results.to_dict()
    parts = [(key, name) for key in ("accuracy", "num_images") for name in scores.MEAN_OF]
    is_unchanged = all(old[key].get(name) == new[key].get(name) for key, name in parts)
    if not is_unchanged or old["accuracy"].get("mean") == results.accuracy.get("mean"):
        return results
    kept = {key: new[key] | {"mean": old[key]["mean"]} for key in ("accuracy", "interval")}
    return dataclasses.replace(results, **kept, warnings=[*results.warnings, MIXED_MEAN])


def upgrade_cache(
    path: Path, model: Classifier, data: Data, seed: int, identify: Callable[[], Identity]
) -> None:
    """Gives an old `evaluation.npz` its identity. A user's network may have been edited since."""
    saved, network = files.read_arrays(path) if path.exists() else {}, model.network
    if "identity" in saved or saved.get("subject") != _subject(model, data):
        return
    identity = identify()
    wanted = [identity.threat.epsilon, seed, network.architecture, network.mean, network.std]
    if "conditions" in saved:
        is_valid = saved["conditions"] == json.dumps(wanted)
    else:
        last = _read_if_there(path.parent / "results.json")
        is_valid = [last.get("epsilon"), last.get("seed")] == wanted[:2]
    if is_valid and isinstance(network, Network):
        files.write_arrays(path, saved | cache.header(identity, seed))


def outcomes(
    results: Results, workdir: Workdir, stored: StoredConfig
) -> tuple[ImageSet, dict[str, np.ndarray]]:
    """What `outcomes.npz` would hold, from the run's cache and its data."""
    try:
        data, saved = _stored_data(stored), files.read_arrays(workdir.evaluation)
        if not has_same_test(data, workdir):
            raise UserError("Its test images have changed.")
    except UserError as error:
        raise UserError(
            f"{workdir.root} has no outcomes.npz, which `evaluate` writes. {error}"
        ) from error
    images, labels = data.test.take(slice(results.num_images["natural"]))
    natural = is_correct(saved["natural"][: len(labels)], labels)
    saved |= {"natural": natural, "autoattack": saved.get("autoattack: square", natural)}
    if size := results.num_images.get("nrf"):
        saved["nrf"] = np.isinf(saved[f"nrf on {size}"]) & natural[:size]
    columns = {name: saved[name][:n] for name, n in results.num_images.items() if name != "mean"}
    return ImageSet(image_ids(images), labels, images.shape[1:]), columns


def seen_images(workdir: Workdir, data: Data | None = None) -> SeenImages:
    """Takes them from the data of the run and of its ancestors, as far as that is unchanged."""
    try:
        stored = upgrade_config(files.read_json(workdir.config))
        data = data or _stored_data(stored)
    except UserError:
        return SeenImages(np.zeros(0, np.uint64), is_complete=False)
    seen = data.seen_images._replace(is_complete=data.fingerprint == stored.data)
    parent = stored.settings.run.start_from
    return seen.union(seen_images(Workdir(files.run_path(parent)))) if parent else seen


def labels(stored: StoredConfig) -> LabelRecord:
    """Takes them from the run's data. Those of class folders alone need no record."""
    if not stored.settings.data.labels:
        return {}
    try:
        dataset = sources.load(stored.settings.data, stored.purpose)
    except UserError as error:
        log.warning("The labels in the earlier run's table are left out. %s", error)
        return {}
    return label_record.from_manifest(dataset.manifest)


def prepare(
    stored: StoredConfig,
    settings: ExperimentSettings,
    dataset: Dataset | None = None,
    *,
    purpose: Purpose = Purpose.TRAIN,
    shape: tuple[int, ...] = (),
) -> Data:
    """The data as format 1 read and split it, for a run that is `verbatim`."""
    if dataset is None:
        dataset = _dataset(settings.data, purpose, shape)
    else:
        dataset = sources.resized(dataset, settings.data.image_size)
    labels = dataset.test.labels
    if stored.test_order == "file" and np.count_nonzero(np.diff(labels)) >= len(np.unique(labels)):
        dataset = dataset._replace(is_test_shuffled=True)  # Only a strict order by class was not.
    no_copies = np.arange(len(dataset.train.labels) + len(labels))
    return prepared.split_dataset(dataset, settings.data, settings.run.seed, no_copies)


class _VerbatimReader(TableReader):
    def single_label(self, labels: list[str], texts: Collection[str]) -> str:
        return "".join(labels)


def _dataset(settings: DataSettings, purpose: Purpose, shape: tuple[int, ...]) -> Dataset:
    """Any text is a class, and one table is all that amends the folders."""
    root, table = sources.locate(settings)
    if not (root and root.is_dir()):
        return sources.load(settings, purpose)
    manifest = layout.walk(root, table.suffix if table else None)
    if table:
        columns = Columns(settings.path_column, settings.label_column)
        rows = _VerbatimReader(root, manifest, classes(manifest)).read(table, "", columns)
        manifest = labeling.with_table(manifest, rows)
    return sources.from_manifest(manifest, settings, purpose, shape)


def _stored_data(stored: StoredConfig) -> Data:
    settings = stored.settings
    if stored.verbatim:
        data = prepare(stored, settings, purpose=stored.purpose)
    else:
        data = prepared.prepare(settings.data, settings.run.seed, purpose=stored.purpose)
    return data.with_classes(stored.class_names) if stored.class_names else data


def _read_if_there(path: Path) -> Json:
    return files.read_json(path) if path.exists() else {}


def _subject(model: Classifier, data: Data) -> str:
    return files.fingerprint([*jax.tree.leaves(model), *data.test])
