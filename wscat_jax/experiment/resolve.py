"""Turns a config into a `Run`: it loads the data, and chooses every automatic key."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from wscat_jax import config
from wscat_jax.data.dataset import Dataset
from wscat_jax.data.label_record import LabelRecord
from wscat_jax.data.prepared import Data, prepare
from wscat_jax.data.sources import Purpose
from wscat_jax.experiment import auto_config, teacher_classes
from wscat_jax.experiment.migration import open_run
from wscat_jax.experiment.resolved_run import Run
from wscat_jax.experiment.stored_run import StoredRun
from wscat_jax.experiment.workdir import OTHER_TEST, StoredConfig, Workdir
from wscat_jax.models import model_file, source
from wscat_jax.presets import AUTO
from wscat_jax.settings import ExperimentSettings, differences
from wscat_jax.utils import files, plugins
from wscat_jax.utils.errors import UserError, list_some

PATH_KEYS = ("data.path", "data.labels", "data.pseudo_labels", "train.start_from")

log = logging.getLogger(__name__)


def resumed(given: ExperimentSettings, explicit: Collection[str], root: Path) -> ExperimentSettings:
    """A run that has begun keeps its values, but for the `explicit` keys. Those may conflict."""
    if not (stored := _stored(root)):
        return given
    kept = stored.config.settings
    values = {name: value for name, value in given.values().items() if value is not AUTO}
    if kept.teacher.method == teacher_classes.METHOD:  # It was chosen, whatever was given.
        del values["teacher.method"]
    settings = kept.updated({name: values[name] for name in explicit if name in values})
    if unused := differences(settings.values(), settings.values() | values):
        log.warning("%s keeps the config that it began with: %s.", root, list_some(unused, "; "))
    return settings


def for_training(settings: ExperimentSettings, root: Path, dataset: Dataset | None = None) -> Run:
    """A `dataset` takes the place of the config's."""
    if stored := _stored(root):  # It goes by what it has stored, so it needs no teacher.
        data = load_data(settings, root, dataset, purpose=stored.config.purpose)
        return with_data(settings, root, data, stored.config.class_names)
    settings = auto_config.with_model_sizes(settings)
    load = functools.partial(load_data, settings, root, dataset)
    classifier, data, class_names = teacher_classes.load(settings, load)
    if classifier:
        settings = settings.updated({"teacher.method": teacher_classes.METHOD})
    return dataclasses.replace(with_data(settings, root, data, class_names), teacher=classifier)


def for_evaluation(settings: ExperimentSettings, root: Path) -> Run:
    """A finished run on its own data, which may have moved, or else on another's test images."""
    stored = open_run(Workdir(root))
    stored.check_finished()
    before = stored.config
    if _absolute(settings.data.path) == _absolute(before.settings.data.path):
        return _on_own_data(settings, stored)
    with contextlib.suppress(UserError):  # It need not be data that could be trained on.
        run = _on_own_data(settings, stored)
        if run.config.data == before.data and before.test in (None, run.config.test):
            return run
    return _on_other_test(settings, stored)


def load_data(
    settings: ExperimentSettings,
    root: Path,
    dataset: Dataset | None = None,
    *,
    purpose: Purpose,
    shape: tuple[int, ...] = (),
) -> Data:
    stored = _stored(root)
    needed = ["model"] if Workdir(root).model.exists() else config.PLUGIN_KEYS
    plugins.require({key: settings.values()[key] for key in needed})
    labels = {} if purpose is Purpose.TEST else _inherited(stored, settings.train.start_from)
    if stored:
        return stored.load_data(settings, dataset, purpose=purpose, shape=shape, inherited=labels)
    return prepare(settings.data, settings.seed, dataset, purpose=purpose, inherited=labels)


def with_data(
    settings: ExperimentSettings, root: Path, data: Data, class_names: Sequence[str] = ()
) -> Run:
    """The run of `load_data`'s result, labelled by any `class_names` of a model from elsewhere."""
    stored = _stored(root)
    before = stored.config if stored else StoredConfig({}, "")
    chosen = before.settings.values() if stored else auto_config.choose(settings, data)
    values = {name: chosen[name] if v is AUTO else v for name, v in settings.values().items()}
    values |= {name: _absolute(values[name]) for name in PATH_KEYS}
    for name in ("model", "teacher.model"):
        if not stored or values[name] != chosen[name]:  # A run keeps the name that it has.
            values[name] = source.parse(values[name]).absolute
    settings = settings.updated(values)
    matched = data.with_classes(class_names) if class_names else data
    # A run keeps its first evaluation keys. Others hold for one command only.
    kept = dataclasses.replace(settings, eval=before.settings.eval) if stored else settings
    record = before._replace(
        config=config.as_stored(kept),
        data=data.fingerprint,
        test=data.test_fingerprint,
        weights=None,
        class_names=matched.class_names if class_names else (),
    )
    return Run(Workdir(root), settings, matched, record)


def _on_own_data(settings: ExperimentSettings, stored: StoredRun) -> Run:
    """Its training images may have changed, if its test images have not."""
    before, root = stored.config, stored.workdir.root
    shape = model_file.image_shape(stored.workdir.model)
    data = load_data(settings, root, purpose=before.purpose, shape=shape)
    run = with_data(settings, root, data, before.class_names).recording(weights=before.weights)
    if before.data != run.config.data and stored.has_test(data):
        log.info("The training images have changed since the run. Its test images have not.")
        return run.recording(data=before.data)
    return run


def _on_other_test(settings: ExperimentSettings, stored: StoredRun) -> Run:
    """Its results go to a folder of their own."""
    before, root, model = stored.config, stored.workdir.root, stored.workdir.model
    is_old_table = settings.data.labels == before.settings.data.labels
    labels = "" if is_old_table else settings.data.labels
    settings = settings.updated({"eval.theory": False, "data.labels": labels})
    data = load_data(settings, root, purpose=Purpose.TEST, shape=model_file.image_shape(model))
    run = with_data(settings, root, data, model_file.class_names(model))
    log.info("%s", run.data.class_matching)
    workdir = Workdir(root, root / f"{OTHER_TEST}{run.data.test_fingerprint[:8]}")
    return dataclasses.replace(run, workdir=workdir).recording(
        data=before.data, weights=before.weights
    )


def _inherited(stored: StoredRun | None, start_from: str) -> LabelRecord:
    """Once a run has begun, it goes by its own record, which holds what it has inherited."""
    if not start_from:
        return {}
    if stored and stored.workdir.label_record.exists():
        return stored.labels()
    parent = _stored(files.run_path(start_from))
    return parent.labels() if parent else {}


def _stored(root: Path) -> StoredRun | None:
    return open_run(Workdir(root)) if Workdir(root).config.exists() else None


def _absolute(path: str) -> str:
    return path and str(files.absolute(files.run_path(path)))
