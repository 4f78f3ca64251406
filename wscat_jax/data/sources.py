"""Where data sets come from: the package, folders, an `.npz` file, or tensorflow-datasets."""

import enum
import functools
import logging
from collections.abc import Callable, Sequence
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
    with_test,
)
from wscat_jax.data.table_columns import Columns
from wscat_jax.settings import DataSettings
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, list_some

IMAGENET32 = "imagenet_resized/32x32"

log = logging.getLogger(__name__)


class LoadMode(enum.Enum):
    """What the data is read for, which decides what it must hold."""

    TRAIN = enum.auto()  # Its training labels give the classes, and some are validated on.
    KNOWN_CLASSES = enum.auto()  # A model gives the classes, so it needs no training labels.
    TEST = enum.auto()  # Only its test images are needed, and others may be left unread.


class DataContext(NamedTuple):
    """What a model, or an earlier run, brings to the data."""

    shape: Shape = ()  # Image files take it.
    class_names: Sequence[str] = ()
    has_every_class: bool = False  # If so, a doubtful name that is not among them is no class.
    labels: LabelRecord = EMPTY
    seen: SeenImages = SeenImages()


NO_CONTEXT = DataContext()


def load(
    settings: DataSettings, load_mode: LoadMode = LoadMode.TRAIN, context: DataContext = NO_CONTEXT
) -> Dataset:
    """The data at `data.path` or, if that is empty, the data set that `data.name` names."""
    name, side, (path, table) = settings.name, settings.image_size, locate(settings)
    check_image_size((side, side))
    if path and path.is_dir():
        manifest = read_manifest(path, table, settings, load_mode, context)
        if load_mode is LoadMode.TRAIN:
            return from_manifest(manifest, settings, load_mode, context.shape)
        skipped = layout.skipped_images(path, manifest)
        return from_manifest(with_test(manifest), settings, load_mode, context.shape, skipped)
    if table:
        raise UserError("data.labels names image files, so data.path must be their folder.")
    if path:
        return from_npz(path, side, load_mode)
    if name == "custom":
        raise UserError("Say where your images are, with --config.data.path=FOLDER or FILE.npz.")
    return DATASETS[name](side) if name in DATASETS else catalog.load(name, side)


def needs_download(settings: DataSettings) -> bool:
    name = {"imagenet32": IMAGENET32}.get(settings.name, settings.name)
    return not settings.path and name not in ("digits", "custom") and not catalog.is_prepared(name)


def read_manifest(
    root: Path,
    table: Path | None,
    settings: DataSettings,
    load_mode: LoadMode,
    context: DataContext,
    *,
    tables_give_splits: bool = True,
) -> Manifest:
    """Returns the images below `root`, with the splits and labels of their folders and tables."""
    inherits_table = any(label.source != FOLDERS for label in context.labels.values())
    table_suffix = table.suffix if table else ".csv" if inherits_table else None
    if load_mode is LoadMode.TRAIN and table_suffix is None:
        layout.require_train_folder(root)
    names = {*context.class_names, *(label.name for label in context.labels.values())}
    doubtful = DoubtfulNames(names, is_final=context.has_every_class)
    columns = Columns(settings.path_column, settings.label_column)
    walked = layout.walk(root, table_suffix, names)
    return labeling.amend(
        walked,
        root,
        table,
        columns,
        context.labels,
        doubtful,
        tables_give_splits=tables_give_splits,
    )


def locate(settings: DataSettings) -> tuple[Path | None, Path | None]:
    """The data's folder or file, and its table of labels. Each exists, if it is given."""
    table = files.user_path(settings.labels) if settings.labels else None
    if table and not table.is_file():
        raise UserError(f"data.labels is {table}, which is not a file.")
    # `fit` leaves its arrays in the work directory, wherever that is.
    as_path = files.run_path if settings.path.endswith(".npz") else files.user_path
    path = as_path(settings.path) if settings.path else None
    if path and not path.exists():
        raise UserError(f"data.path is {path}, which does not exist.")
    return path, table


def from_manifest(
    manifest: Manifest,
    settings: DataSettings,
    load_mode: LoadMode,
    shape: Shape,
    skipped: Manifest | None = None,
) -> Dataset:
    """Checks that the images serve the `purpose`, and decodes those that it needs.

    Of the other training images, and of any in `skipped` folders, it keeps enough to know a copy.
    """
    root = files.user_path(settings.path)
    unlabeled = [name for name, e in manifest.items() if e.split in HELD_OUT and not e.label]
    if unlabeled:
        log.warning("Skipped, as held out but without a label: %s.", list_some(unlabeled))
    if load_mode is LoadMode.TRAIN:
        _check_classes(manifest, root, settings.labels)
    needed = for_testing(manifest) if load_mode is LoadMode.TEST else manifest
    if not any(entry.label and entry.split != "val" for entry in needed.values()):
        raise UserError(f"{root} has no labelled images to test on. Put them in test/CLASS/.")
    cache_name = f"{root.resolve()}{' to test' * (load_mode is LoadMode.TEST)}"
    dataset = folders.decode(needed, cache_name, settings.image_size, shape)
    others = {n: e for n, e in manifest.items() if n not in needed and e.split not in HELD_OUT}
    others.update(skipped or {})
    names = variant_names.hashes({**manifest, **others})
    dataset = dataset._replace(names=np.array([names[n] for n in dataset.manifest], np.uint64))
    if not others:
        return dataset
    unloaded = folders.summarise(others, cache_name, dataset.image_shape)
    other_names = np.array([names[name] for name in others], np.uint64)
    return dataset._replace(unloaded=unloaded._replace(names=other_names))


def from_npz(path: Path, side: int = 0, load_mode: LoadMode = LoadMode.TRAIN) -> Dataset:
    arrays = files.read_npz(path)
    has_test = {"x_test", "y_test"} <= set(arrays)
    is_test_only = load_mode is LoadMode.TEST or (
        load_mode is not LoadMode.TRAIN and "x_train" not in arrays
    )
    return resized((from_test_arrays if has_test and is_test_only else from_arrays)(arrays), side)


def resized(dataset: Dataset, side: int) -> Dataset:
    """A data set in memory, at the size that is trained on."""

    def resize(examples: Examples) -> Examples:
        images = np.empty((len(examples.labels), side, side, dataset.image_shape[-1]), np.uint8)
        image_io.resize_into(images, examples.images)
        return examples._replace(images=images)

    if side:
        train, test = resize(dataset.train), resize(dataset.test)
        originals = [*dataset.train.images, *dataset.test.images]
        dataset = dataset._replace(train=train, test=test, originals=originals)
    check_image_size(dataset.image_shape)
    return dataset


def _check_classes(manifest: Manifest, root: Path, table: str) -> None:
    found = {split: classes(group) for split, group in by_split(manifest).items()}
    if len(found["train"]) < 2:
        need = "must give labels of" if table else "needs a folder for each of"
        raise UserError(f"{table or root / 'train'} {need} at least two classes.")
    for split, names in found.items():
        if unknown := sorted(names - found["train"]):
            raise UserError(f"{root / split} has classes that train lacks: {list_some(unknown)}.")


def _digits(side: int) -> Dataset:
    return from_npz(Path(__file__).with_name("digits.npz"), side)


# Any other name is looked up in tensorflow-datasets.
DATASETS: dict[str, Callable[[int], Dataset]] = {
    "digits": _digits,
    "imagenet32": functools.partial(catalog.load, IMAGENET32, num_classes=100),
}
