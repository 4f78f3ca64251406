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
from wscat_jax.pipeline import auto_config, external_teacher, mirroring, stages, view_choice
from wscat_jax.pipeline.run import Run
from wscat_jax.presets import AUTO
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import files, plugins
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir
from wscat_jax.workdir.stored_config import StoredConfig
from wscat_jax.workdir.stored_run import StoredRun

PATH_KEYS = ("data.path", "data.labels", "data.pseudo_labels", "data.extra", "train.start_from")

log = logging.getLogger(__name__)


def for_training(settings: ExperimentSettings, root: Path, dataset: Dataset | None = None) -> Run:
    """Loads the data and chooses every automatic key, and returns the run to train or resume.

    Args:
        settings: the run's config, in which some keys may be automatic.
        root: the work directory. If it holds a run, that run's earlier choices hold.
        dataset: takes the place of the config's data.
    """
    if Workdir(root).is_last_epoch:
        raise UserError(
            f"{root} is for the last epoch of the run in {root.parent}, and nothing trains there. "
            "Choose another --workdir."
        )
    stored = _open_if_there(root)
    if stored:
        return _resumed_run(settings, stored, dataset)
    return _new_run(settings, root, dataset)


def for_evaluation(settings: ExperimentSettings, root: Path) -> Run:
    """Returns the finished run in `root`, with the test images that the `settings` name.

    If those are the run's own, even in a new place, its results stay in `root`. Other test images
    get a folder of their own for their results.
    """
    stored = open_run(Workdir(root))
    stored.check_finished()
    if _absolute(settings.data.path) == _absolute(stored.config.settings.data.path):
        return _on_own_data(settings, stored)
    with contextlib.suppress(UserError):  # Other test images need not be data that could train.
        run = _on_own_data(settings, stored)
        if stored.is_own_data(run.config):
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
    """Loads and splits a run's data, taking account of the images and labels that it has had.

    Args:
        settings: name the data, and any earlier run that this one starts from.
        root: the work directory, which need not exist.
        dataset: takes the place of the config's data.
        load_mode: what the data is needed for.
        context: the image shape and the classes that a model requires. The labels and the training
            images of this run, or else of its parent, are added to it.
    """
    stored = _open_if_there(root)
    is_trained = Workdir(root).model.exists()
    plugin_keys = ["model", "eval.attacks"] if is_trained else config.PLUGIN_KEYS
    plugins.require({key: settings.values()[key] for key in plugin_keys})
    if load_mode is not LoadMode.TEST:
        settings, context = _with_history(settings, stored, context)
    elif stored and is_trained:
        context = context._replace(seen=stored.seen_images())

    def load(settings: ExperimentSettings) -> Data:
        if stored:
            return stored.load_data(settings, dataset, load_mode=load_mode, context=context)
        return prepare(settings.data, settings.seed, dataset, load_mode=load_mode, context=context)

    data = load(settings)
    if not context.shape or data.dataset.image_shape == context.shape:
        return data
    # Image files are decoded to the required shape, so these images came as arrays.
    height, width, channels = context.shape
    if height != width or channels != data.dataset.image_shape[-1]:
        raise UserError(
            f"The model takes images of shape {context.shape}, but these have "
            f"{data.dataset.image_shape}. Bring them to its shape, or give them as image files."
        )
    return load(settings.updated({"data.image_size": height}))


def with_data(
    settings: ExperimentSettings, root: Path, data: Data, class_names: Sequence[str] = ()
) -> Run:
    """Returns the `Run` of data that has been loaded, with every automatic key chosen.

    Args:
        settings: the run's config, in which some keys may be automatic.
        root: the work directory. If it holds a run, the automatic keys get that run's values.
        data: the result of `load_data`.
        class_names: those of an external model, in the order of its logits. If there are any, the
            data's labels are renumbered to match them.
    """
    stored = _open_if_there(root)
    chosen = stored.config.settings.values() if stored else auto_config.choose(settings, data)
    values = settings.values()
    for name, value in values.items():
        if value is AUTO:
            values[name] = chosen[name]
    for name in PATH_KEYS:
        values[name] = _absolute(values[name])
    for name in ("model", "teacher.model"):
        if not stored or values[name] != chosen[name]:  # A run keeps the name that it has stored.
            values[name] = source.parse(values[name]).absolute
    settings = settings.updated(values)
    matched = data.with_classes(class_names) if class_names else data

    if stored:  # A run keeps its first evaluation keys. Later ones hold for one command only.
        record = stored.config
        settings_to_store = dataclasses.replace(settings, eval=record.settings.eval)
    else:
        record = StoredConfig(config={}, data="", stated=sorted(settings.stated))
        settings_to_store = settings
    record = record._replace(
        config=config.as_stored(settings_to_store),
        data=data.fingerprint,
        test=data.test_fingerprint,
        weights=None,
        class_names=matched.class_names if class_names else (),
    )
    return Run(Workdir(root), settings, matched, record)


def _new_run(settings: ExperimentSettings, root: Path, dataset: Dataset | None) -> Run:
    """Returns a run that has not begun, with its external teacher if the config names one."""
    settings = auto_config.with_model_sizes(settings)
    teacher, data = external_teacher.load(
        settings, functools.partial(load_data, settings, root, dataset)
    )
    data.check_testable()
    if settings.data.flip is AUTO:
        settings = settings.updated({"data.flip": mirroring.choose(settings, data, teacher)})
    if teacher:
        settings = settings.updated({"teacher.method": external_teacher.TEACHER_METHOD})
    elif view_choice.should_drop_views(settings, data):
        settings = settings.updated({"data.num_views": 0})
    run = with_data(settings, root, data, teacher.class_names if teacher else ())
    return dataclasses.replace(_with_input_fingerprints(run), teacher=teacher)


def _resumed_run(settings: ExperimentSettings, stored: StoredRun, dataset: Dataset | None) -> Run:
    """Returns a run that has begun, with any external teacher that has yet to label images."""
    root, class_names = stored.workdir.root, stored.config.class_names
    context = DataContext(class_names=class_names)
    data = load_data(settings, root, dataset, load_mode=stored.config.load_mode, context=context)
    run = _with_input_fingerprints(with_data(settings, root, data, class_names))
    is_labeled = run.workdir.pseudo_labels.exists() or run.workdir.model.exists()
    if settings.teacher.method != external_teacher.TEACHER_METHOD or is_labeled:
        return run
    return dataclasses.replace(run, teacher=external_teacher.reload(run))


def _with_input_fingerprints(run: Run) -> Run:
    """Returns the run with fingerprints of the files, besides its data, that it trains from.

    `Run.check_same` then refuses a file that has been replaced. A file that is gone keeps its
    stored fingerprint, since a run that has no more use for it should still open.
    """
    data_settings = run.settings.data
    fingerprints = dict(run.config.inputs)
    if data_settings.pseudo_labels and files.run_path(data_settings.pseudo_labels).is_file():
        arrays = files.read_npz(files.run_path(data_settings.pseudo_labels))
        used = [arrays[name] for name in ("rows", "labels", "probabilities") if name in arrays]
        fingerprints["data.pseudo_labels"] = files.fingerprint(used)
    if data_settings.classes.endswith(".txt") and files.user_path(data_settings.classes).is_file():
        class_names = np.array(stated_classes(data_settings.classes))
        fingerprints["data.classes"] = files.fingerprint([class_names])
    if run.settings.train.start_from:
        parent = Workdir(files.run_path(run.settings.train.start_from))
        if parent.model.exists():
            weights = tensor_files.read(parent.model).values()
            fingerprints["train.start_from"] = files.fingerprint(weights)
    run = run.with_config_fields(inputs=fingerprints)

    # For a run that has yet to finish, `make_plan` loads `data.extra` and records its fingerprint.
    has_extra = data_settings.extra and files.run_path(data_settings.extra).exists()
    if has_extra and run.workdir.model.exists():
        return run.with_config_fields(extra=stages.extra_fingerprint(run.settings))
    return run


def _on_own_data(settings: ExperimentSettings, stored: StoredRun) -> Run:
    """Returns the finished run with the data that the `settings` name, read as its own data was.

    Changed training images are overlooked, as long as the test images are the same.
    """
    record, root = stored.config, stored.workdir.root
    context = DataContext(model_file.image_shape(stored.workdir.model), record.class_names)
    data = load_data(settings, root, load_mode=record.load_mode, context=context)
    run = with_data(settings, root, data, record.class_names).with_config_fields(
        weights=record.weights
    )
    if record.data != run.config.data and stored.has_same_test_images(data):
        log.info("The training images have changed since the run. Its test images have not.")
        return run.with_config_fields(data=record.data)
    return run


def _on_other_test(settings: ExperimentSettings, stored: StoredRun) -> Run:
    """Returns the finished run with other test images, and a folder for the results on those."""
    record, root, model_path = stored.config, stored.workdir.root, stored.workdir.model
    # The table that labelled the run's own images says nothing of these.
    is_own_table = settings.data.labels == record.settings.data.labels
    table = "" if is_own_table else settings.data.labels
    settings = settings.updated({"eval.theory": False, "data.labels": table})
    context = DataContext(model_file.image_shape(model_path), model_file.class_names(model_path))
    data = load_data(settings, root, load_mode=LoadMode.TEST, context=context)
    run = with_data(settings, root, data, context.class_names)
    log.info("%s", run.data.class_matching)
    run = dataclasses.replace(run, workdir=Workdir(root).on_other_test(run.data.test_fingerprint))
    return run.with_config_fields(data=record.data, weights=record.weights)


def _with_history(
    settings: ExperimentSettings, stored: StoredRun | None, context: DataContext
) -> tuple[ExperimentSettings, DataContext]:
    """Returns the settings, and the `context` with the images and labels that the run has had.

    A run goes by the records of the run that it starts from until it has its own. If its table of
    labels has been deleted, its record stands in for the table, and `data.labels` is cleared.
    """
    start_from = settings.train.start_from
    parent = _open_if_there(files.run_path(start_from)) if start_from else None
    if stored and stored.workdir.seen_images.exists():
        context = context._replace(seen=stored.seen_images())
    elif parent:
        context = context._replace(seen=parent.seen_images())
    if not (stored and stored.workdir.label_record.exists()):
        return settings, context._replace(labels=parent.labels() if parent else {})

    table = settings.data.labels
    is_own_table = table and table == stored.config.settings.data.labels
    is_table_lost = is_own_table and not files.user_path(table).exists()
    if is_table_lost:
        settings = settings.updated({"data.labels": ""})
    labels = stored.labels() if start_from or is_table_lost else {}
    return settings, context._replace(labels=labels)


def _open_if_there(root: Path) -> StoredRun | None:
    """Returns the run that is stored in the work directory `root`, or None if there is none."""
    return open_run(Workdir(root)) if Workdir(root).config.exists() else None


def _absolute(path: str) -> str:
    """Returns a path from the config as an absolute one. An empty path stays empty."""
    if not path:
        return ""
    return str(files.absolute(files.run_path(path)))
