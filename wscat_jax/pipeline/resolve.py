"""Turns a config into a `Run`: it loads the data, and chooses every automatic key."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wscat_jax import config
from wscat_jax.data.class_matching import stated_classes
from wscat_jax.data.dataset import Dataset
from wscat_jax.data.prepared import Data, prepare
from wscat_jax.data.sources import NO_CONTEXT, DataContext, LoadMode
from wscat_jax.models import model_file, source, tensor_files
from wscat_jax.pipeline import auto_config, external_teacher, mirroring, stages
from wscat_jax.pipeline.resolved_run import Run
from wscat_jax.presets import AUTO
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import files, plugins
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import StoredConfig, Workdir
from wscat_jax.workdir.stored_run import StoredRun

PATH_KEYS = ("data.path", "data.labels", "data.pseudo_labels", "data.extra", "train.start_from")

log = logging.getLogger(__name__)


def for_training(settings: ExperimentSettings, root: Path, dataset: Dataset | None = None) -> Run:
    """Returns the run to train or resume. A `dataset` takes the place of the config's."""
    load = functools.partial(load_data, root=root, dataset=dataset)
    if stored := _stored(root):  # It goes by what it has stored.
        names = stored.config.class_names
        data = load(
            settings, load_mode=stored.config.load_mode, context=DataContext(class_names=names)
        )
        run = _with_inputs(with_data(settings, root, data, names))
        is_labelled = run.workdir.pseudo_labels.exists() or run.workdir.model.exists()
        if settings.teacher.method != external_teacher.METHOD or is_labelled:
            return run
        return dataclasses.replace(run, teacher=external_teacher.reload(run))
    settings = auto_config.with_model_sizes(settings)
    teacher, data = external_teacher.load(settings, functools.partial(load, settings))
    data.check_testable()
    names = teacher.class_names if teacher else ()
    if settings.data.flip is AUTO:
        settings = settings.updated({"data.flip": mirroring.choose(settings, data, teacher)})
    if teacher:
        settings = settings.updated({"teacher.method": external_teacher.METHOD})
    run = _with_inputs(with_data(settings, root, data, names))
    return dataclasses.replace(run, teacher=teacher)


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
    load_mode: LoadMode,
    context: DataContext = NO_CONTEXT,
) -> Data:
    """To what is `known`, it adds the labels and the images that the run or its parent has had."""
    stored = _stored(root)
    needed = ["model", "eval.attacks"] if Workdir(root).model.exists() else config.PLUGIN_KEYS
    plugins.require({key: settings.values()[key] for key in needed})
    if load_mode is not LoadMode.TEST:
        settings, context = _with_history(settings, stored, context)
    elif stored and stored.workdir.model.exists():
        context = context._replace(seen=stored.seen_images())

    def load(settings: ExperimentSettings) -> Data:
        if stored:
            return stored.load_data(settings, dataset, load_mode=load_mode, context=context)
        return prepare(settings.data, settings.seed, dataset, load_mode=load_mode, context=context)

    data = load(settings)
    if not context.shape or data.dataset.image_shape == context.shape:
        return data
    height, width, channels = context.shape  # Files have taken that shape, so these are arrays.
    if height != width or channels != data.dataset.image_shape[-1]:
        raise UserError(
            f"The model takes images of shape {context.shape}, but these have "
            f"{data.dataset.image_shape}. Bring them to its shape, or give them as image files."
        )
    return load(settings.updated({"data.image_size": height}))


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
        stated=before.stated if stored else sorted(settings.stated),
    )
    return Run(Workdir(root), settings, matched, record)


def _with_inputs(run: Run) -> Run:
    """Returns the run with fingerprints of the files, besides its data, that it trains from.

    `Run.check_same` then refuses a file that has been replaced. One that is gone keeps its stored
    fingerprint, since a run that has no more use for it should still open.
    """
    data, found = run.settings.data, {}
    if data.pseudo_labels and files.run_path(data.pseudo_labels).is_file():
        arrays = files.read_npz(files.run_path(data.pseudo_labels))
        used = [arrays[name] for name in ("rows", "labels", "probabilities") if name in arrays]
        found["data.pseudo_labels"] = files.fingerprint(used)
    if data.classes.endswith(".txt") and files.user_path(data.classes).is_file():
        found["data.classes"] = files.fingerprint([np.array(stated_classes(data.classes))])
    if run.settings.train.start_from:
        parent = Workdir(files.run_path(run.settings.train.start_from))
        if parent.model.exists():
            found["train.start_from"] = files.fingerprint(tensor_files.read(parent.model).values())
    run = run.recording(inputs={**run.config.inputs, **found})
    if run.workdir.model.exists() and data.extra and files.run_path(data.extra).exists():
        return run.recording(
            extra=stages.extra_fingerprint(run.settings)
        )  # Else `make_plan` does it.
    return run


def _on_own_data(settings: ExperimentSettings, stored: StoredRun) -> Run:
    """Its training images may have changed, if its test images have not."""
    before, root = stored.config, stored.workdir.root
    shape = model_file.image_shape(stored.workdir.model)
    data = load_data(
        settings, root, load_mode=before.load_mode, context=DataContext(shape, before.class_names)
    )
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
    context = DataContext(model_file.image_shape(model), model_file.class_names(model))
    data = load_data(settings, root, load_mode=LoadMode.TEST, context=context)
    run = with_data(settings, root, data, context.class_names)
    log.info("%s", run.data.class_matching)
    workdir = Workdir(root).on_other_test(run.data.test_fingerprint)
    return dataclasses.replace(run, workdir=workdir).recording(
        data=before.data, weights=before.weights
    )


def _with_history(
    settings: ExperimentSettings, stored: StoredRun | None, context: DataContext
) -> tuple[ExperimentSettings, DataContext]:
    """A run goes by its parent's records until it has its own. These also stand in for a table."""
    start_from, table = settings.train.start_from, settings.data.labels
    parent = _stored(files.run_path(start_from)) if start_from else None
    if stored and stored.workdir.seen_images.exists():
        context = context._replace(seen=stored.seen_images())
    elif parent:
        context = context._replace(seen=parent.seen_images())
    if not (stored and stored.workdir.label_record.exists()):
        return settings, context._replace(labels=parent.labels() if parent else {})
    is_own_table = table and table == stored.config.settings.data.labels
    if is_lost := is_own_table and not files.user_path(table).exists():
        settings = settings.updated({"data.labels": ""})
    return settings, context._replace(labels=stored.labels() if start_from or is_lost else {})


def _stored(root: Path) -> StoredRun | None:
    return open_run(Workdir(root)) if Workdir(root).config.exists() else None


def _absolute(path: str) -> str:
    return path and str(files.absolute(files.run_path(path)))
