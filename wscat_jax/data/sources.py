"""Loads a data set from a folder, an `.npz` file, this package, or tensorflow-datasets."""

import enum
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wscat_jax.data import catalog, folders, image_io, labeling, layout, variant_names
from wscat_jax.data.class_names import DoubtfulNames
from wscat_jax.data.dataset import (
    Dataset,
    Examples,
    check_image_size,
    from_arrays,
    from_test_arrays,
)
from wscat_jax.data.hashes import SeenImages
from wscat_jax.data.image_io import Shape
from wscat_jax.data.label_record import EMPTY, LabelRecord
from wscat_jax.data.manifest import (
    FOLDERS,
    HELD_OUT,
    Manifest,
    by_split,
    classes,
    for_testing,
    with_validation_as_test,
)
from wscat_jax.data.table_columns import Columns
from wscat_jax.settings import DataSettings
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, list_some

# The data set "imagenet32" is the first classes of this one in tensorflow-datasets.
IMAGENET32 = "imagenet_resized/32x32"
IMAGENET32_NUM_CLASSES = 100

log = logging.getLogger(__name__)


class LoadMode(enum.Enum):
    """The use that data is loaded for, which decides what it must hold and how much is read.

    Attributes:
        TRAIN: the training labels define the classes, and some of them are validated on.
        KNOWN_CLASSES: a model defines the classes, so the data needs no training labels.
        TEST: only the test images are needed, and the others may be left unread.
    """

    TRAIN = enum.auto()
    KNOWN_CLASSES = enum.auto()
    TEST = enum.auto()


class DataContext(NamedTuple):
    """The facts about a model or an earlier run that affect how data is loaded and split for it.

    Attributes:
        shape: the (H, W, C) that a folder's images must take. If it is empty, a shape is chosen.
        class_names: the classes that are known beforehand. A folder or a label of such a name is a
            class, even if it looks like a split or like a missing value.
        has_every_class: whether the known classes are all that there are. If so, any other name
            such as `none` means "no label", and is not refused as unclear.
        labels: the labels of an earlier run, which the image files inherit.
        seen: the images that the model has been trained on, which are kept out of the test.
    """

    shape: Shape = ()
    class_names: Sequence[str] = ()
    has_every_class: bool = False
    labels: LabelRecord = EMPTY
    seen: SeenImages = SeenImages()


NO_CONTEXT = DataContext()


def load(
    settings: DataSettings, load_mode: LoadMode = LoadMode.TRAIN, context: DataContext = NO_CONTEXT
) -> Dataset:
    """Returns the data set at `data.path` or, if that is empty, the one that `data.name` names.

    Args:
        settings: the config's `data`.
        load_mode: the use that the data is loaded for.
        context: the shape, the classes and the labels that a model or an earlier run brings.
    """
    path, table = locate(settings)
    side = settings.image_size
    check_image_size((side, side))
    if path and path.is_dir():
        manifest = read_manifest(path, table, settings, load_mode, context)
        if load_mode is LoadMode.TRAIN:
            return from_manifest(manifest, settings, load_mode, context.shape)
        skipped = layout.skipped_images(path, manifest)
        return from_manifest(
            with_validation_as_test(manifest), settings, load_mode, context.shape, skipped
        )
    if table:
        raise UserError("data.labels names image files, so data.path must be their folder.")
    if path:
        return from_npz(path, side, load_mode, settings.layout)
    return _load_by_name(settings.name, side)


def needs_download(settings: DataSettings) -> bool:
    """Returns whether loading this data would make tensorflow-datasets download it first."""
    if settings.path or settings.name in ("digits", "custom"):
        return False
    name = IMAGENET32 if settings.name == "imagenet32" else settings.name
    return not catalog.is_prepared(name)


def read_manifest(
    root: Path,
    table: Path | None,
    settings: DataSettings,
    load_mode: LoadMode,
    context: DataContext,
    *,
    tables_give_splits: bool = True,
) -> Manifest:
    """Returns the list of the image files below `root`, each with its split and its label.

    Args:
        root: the data's folder.
        table: the table of labels, if there is one.
        settings: may name the table's columns.
        load_mode: to be trained on, a folder without a table must have a train/.
        context: the known classes, and the labels to inherit from an earlier run.
        tables_give_splits: whether a table may also change an image's split. If not, the names of
            the folders alone decide the splits.
    """
    if table:
        table_suffix = table.suffix
    elif any(label.source != FOLDERS for label in context.labels.values()):
        table_suffix = ".csv"  # Labels are inherited from a table, so images may lie anywhere.
    else:
        table_suffix = None
    if load_mode is LoadMode.TRAIN and table_suffix is None:
        layout.require_train_folder(root)
    known_classes = set(context.class_names) | {label.name for label in context.labels.values()}
    return labeling.amend(
        layout.walk(root, table_suffix, known_classes),
        root,
        table,
        columns=Columns(settings.path_column, settings.label_column),
        inherited=context.labels,
        doubtful=DoubtfulNames(known_classes, is_final=context.has_every_class),
        tables_give_splits=tables_give_splits,
    )


def locate(settings: DataSettings) -> tuple[Path | None, Path | None]:
    """Returns the paths of the data's folder or file, and of its table of labels.

    A path is None if the settings do not give it. A path that does not exist is refused.
    """
    table = None
    if settings.labels:
        table = files.user_path(settings.labels)
        if not table.is_file():
            raise UserError(f"data.labels is {table}, which is not a file.")
    if not settings.path:
        return None, table
    if settings.path.endswith(".npz"):
        # `fit` leaves its arrays in the work directory, which may lie in a bucket.
        path = files.run_path(settings.path)
    else:
        path = files.user_path(settings.path)
    if not path.exists():
        raise UserError(f"data.path is {path}, which does not exist.")
    return path, table


def from_manifest(
    manifest: Manifest,
    settings: DataSettings,
    load_mode: LoadMode,
    shape: Shape,
    skipped: Manifest | None = None,
) -> Dataset:
    """Returns the data set of those image files of the manifest that the `load_mode` needs.

    It refuses a manifest that lacks the labels for that use. Of the training images that it does
    not load, it keeps the hashes and thumbnails, so that their copies can be found.

    Args:
        manifest: the files, with their splits and labels.
        settings: gives the data's folder and the size of the images.
        load_mode: the use that the data is loaded for.
        shape: the (H, W, C) that the images must take. If it is empty, a shape is chosen.
        skipped: further images that a model may have been trained on. They are not loaded.
    """
    root = files.user_path(settings.path)
    _warn_of_unlabeled_held_out(manifest)
    if load_mode is LoadMode.TRAIN:
        _check_classes(manifest, root, settings.labels)
    needed = manifest
    cache_name = str(root.resolve())
    if load_mode is LoadMode.TEST:
        needed = for_testing(manifest)
        cache_name += " to test"
    if not any(entry.label and entry.split != "val" for entry in needed.values()):
        raise UserError(f"{root} has no labelled images to test on. Put them in test/CLASS/.")
    dataset = folders.decode(needed, cache_name, settings.image_size, shape)

    unloaded_files = {
        name: entry
        for name, entry in manifest.items()
        if name not in needed and entry.split not in HELD_OUT
    }
    if skipped:
        unloaded_files.update(skipped)
    name_hashes = variant_names.hashes({**manifest, **unloaded_files})
    loaded_hashes = np.array([name_hashes[name] for name in dataset.manifest], np.uint64)
    dataset = dataset._replace(variant_hashes=loaded_hashes)
    if not unloaded_files:
        return dataset
    unloaded = folders.hashes_and_thumbnails(unloaded_files, cache_name, dataset.image_shape)
    unloaded_hashes = np.array([name_hashes[name] for name in unloaded_files], np.uint64)
    return dataset._replace(unloaded=unloaded._replace(names=unloaded_hashes))


def from_npz(
    path: Path, side: int = 0, load_mode: LoadMode = LoadMode.TRAIN, array_layout: str = "auto"
) -> Dataset:
    """Returns the checked data set of an `.npz` file, resized to squares of `side` unless it is 0.

    The data set holds only the test images if the `load_mode` needs no others, or if the classes
    are known and the file has no training images. `array_layout` is the config's `data.layout`.
    """
    arrays = files.read_npz(path)
    has_test = "x_test" in arrays and "y_test" in arrays
    is_test_enough = load_mode is LoadMode.TEST or (
        load_mode is LoadMode.KNOWN_CLASSES and "x_train" not in arrays
    )
    read = from_test_arrays if has_test and is_test_enough else from_arrays
    return resized(read(arrays, array_layout), side)


def resized(dataset: Dataset, side: int) -> Dataset:
    """Returns a data set of arrays with its images resized to squares of `side`, unless it is 0.

    The former images are kept as the `originals`. Images that end up too large are refused.
    """
    if side:
        dataset = dataset._replace(
            train=_resized_examples(dataset.train, side),
            test=_resized_examples(dataset.test, side),
            originals=[*dataset.train.images, *dataset.test.images],
        )
    check_image_size(dataset.image_shape)
    return dataset


def _resized_examples(examples: Examples, side: int) -> Examples:
    """Returns the examples with their images resized to squares of `side`."""
    channels = examples.images.shape[-1]
    images = np.empty((len(examples.labels), side, side, channels), np.uint8)
    image_io.resize_into(images, examples.images)
    return examples._replace(images=images)


def _load_by_name(name: str, side: int) -> Dataset:
    """Returns the packaged digits, or the data set of this name from tensorflow-datasets.

    The images are resized to squares of `side`, unless it is 0. The name "custom" is refused,
    because it stands for the user's own data, which needs a path.
    """
    if name == "custom":
        raise UserError("Say where your images are, with --config.data.path=FOLDER or FILE.npz.")
    if name == "digits":
        return from_npz(Path(__file__).with_name("digits.npz"), side)
    if name == "imagenet32":
        return catalog.load(IMAGENET32, side, num_classes=IMAGENET32_NUM_CLASSES)
    return catalog.load(name, side)


def _warn_of_unlabeled_held_out(manifest: Manifest) -> None:
    """Warns that the validation and test images without a label are skipped, if there are any."""
    names = [
        name for name, entry in manifest.items() if entry.split in HELD_OUT and not entry.label
    ]
    if names:
        log.warning("Skipped validation or test images that have no label: %s.", list_some(names))


def _check_classes(manifest: Manifest, root: Path, table: str) -> None:
    """Refuses fewer than two classes to train on, and a held-out class that training lacks.

    The messages name the data's folder `root`, or the `table` of labels if there is one.
    """
    classes_of_split = {split: classes(group) for split, group in by_split(manifest).items()}
    training_classes = classes_of_split["train"]
    if len(training_classes) < 2:
        if table:
            raise UserError(f"{table} must give labels of at least two classes.")
        raise UserError(f"{root / 'train'} needs a folder for each of at least two classes.")
    for split, split_classes in classes_of_split.items():
        unknown = sorted(split_classes - training_classes)
        if unknown:
            raise UserError(f"{root / split} has classes that train lacks: {list_some(unknown)}.")
