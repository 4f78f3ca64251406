"""Where data sets come from: the package, folders, an `.npz` file, or tensorflow-datasets."""

import enum
import functools
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from wscat_jax.data import catalog, folders, image_io, labeling, layout
from wscat_jax.data.dataset import Dataset, Examples, check_image_size, from_arrays
from wscat_jax.data.image_io import Shape
from wscat_jax.data.label_record import EMPTY, LabelRecord
from wscat_jax.data.manifest import FOLDERS, HELD_OUT, Manifest, by_split, classes, for_testing
from wscat_jax.data.table_columns import Columns
from wscat_jax.settings import DataSettings
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, list_some

log = logging.getLogger(__name__)


class Purpose(enum.Enum):
    """What the data is read for, which decides what it must hold."""

    TRAIN = enum.auto()  # Its training labels give the classes, and some are validated on.
    KNOWN_CLASSES = enum.auto()  # A model gives the classes, so it needs no training labels.
    TEST = enum.auto()  # Only its test images are needed, and others may be left unread.


def load(
    settings: DataSettings,
    purpose: Purpose = Purpose.TRAIN,
    shape: Shape = (),
    inherited: LabelRecord = EMPTY,
) -> Dataset:
    """The data at `data.path` or, if that is empty, the data set that `data.name` names.

    Image files take a finished model's `shape`, and the `inherited` labels of an earlier run.
    """
    name, side, (path, table) = settings.name, settings.image_size, locate(settings)
    check_image_size((side, side))
    if path and path.is_dir():
        inherits_table = any(label.source != FOLDERS for label in inherited.values())
        table_suffix = table.suffix if table else ".csv" if inherits_table else None
        if purpose is Purpose.TRAIN and table_suffix is None:
            layout.require_train_folder(path)
        columns = Columns(settings.path_column, settings.label_column)
        manifest = labeling.amend(layout.walk(path, table_suffix), path, table, columns, inherited)
        return from_manifest(manifest, settings, purpose, shape)
    if table:
        raise UserError("data.labels names image files, so data.path must be their folder.")
    if path:
        return from_npz(path, side, purpose)
    if name == "custom":
        raise UserError("Say where your images are, with --config.data.path=FOLDER or FILE.npz.")
    return DATASETS[name](side) if name in DATASETS else catalog.load(name, side)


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
    manifest: Manifest, settings: DataSettings, purpose: Purpose, shape: Shape
) -> Dataset:
    """Checks that the images serve the `purpose`, and decodes those that it needs."""
    root, cache_name = files.user_path(settings.path), ""
    if skipped := [name for name, e in manifest.items() if e.split in HELD_OUT and not e.label]:
        log.warning("Skipped, as held out but without a label: %s.", list_some(skipped))
    if purpose is Purpose.TRAIN:
        _check_classes(manifest, root, settings.labels)
    elif purpose is Purpose.TEST:
        manifest, cache_name = for_testing(manifest), " to test"
    if not any(entry.label and entry.split != "val" for entry in manifest.values()):
        raise UserError(f"{root} has no labelled images to test on. Put them in test/CLASS/.")
    return folders.decode(manifest, f"{root.resolve()}{cache_name}", settings.image_size, shape)


def from_npz(path: Path, side: int = 0, purpose: Purpose = Purpose.TRAIN) -> Dataset:
    arrays = files.read_npz(path)
    if purpose is Purpose.TEST and {"x_test", "y_test"} <= set(arrays):
        arrays = {"x_train": arrays["x_test"], "y_train": arrays["y_test"]} | arrays  # Stand-ins.
    return resized(from_arrays(arrays), side)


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
    return from_npz(Path(__file__).with_name("digits.npz"), side)._replace(is_test_shuffled=True)


# Any other name is looked up in tensorflow-datasets.
DATASETS: dict[str, Callable[[int], Dataset]] = {
    "digits": _digits,
    "imagenet32": functools.partial(catalog.load, "imagenet_resized/32x32", num_classes=100),
}
