"""Where data sets come from: the package, folders, an `.npz` file, or tensorflow-datasets."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from wscat_jax.data import catalog, folders, image_io
from wscat_jax.data.dataset import Dataset, Examples, check_image_size, from_arrays
from wscat_jax.data.labeling import LabelOptions
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError


def load(
    name: str,
    path: str,
    side: int = 0,
    labels: str = "",
    shape: tuple[int, ...] = (),
    options: LabelOptions | None = None,
) -> Dataset:
    """The data at `path` or, if that is empty, the data set called `name`.

    With a `side`, the images are resized to squares of it. `labels` is a folder's table of them.
    A folder's images take the `shape`, if there is one, whatever would be chosen for them now.
    """
    check_image_size((side, side))
    table = files.user_path(labels) if labels else None
    if table and not table.is_file():
        raise UserError(f"data.labels is {table}, which is not a file.")
    if path:
        # `fit` leaves its arrays in the work directory, wherever that is.
        location = files.run_path(path) if path.endswith(".npz") else files.user_path(path)
        if not location.exists():
            raise UserError(f"data.path is {location}, which does not exist.")
        if location.is_dir():
            return folders.load(location, side, table, shape, options)
    if table:
        raise UserError("data.labels names image files, so data.path must be their folder.")
    if path:
        return from_npz(location, side, only_test=bool(options and options.only_test))
    if name == "custom":
        raise UserError("Say where your images are, with --config.data.path=FOLDER or FILE.npz.")
    return DATASETS[name](side) if name in DATASETS else catalog.load(name, side)


def from_npz(path: Path, side: int = 0, *, only_test: bool = False) -> Dataset:
    arrays = files.read_npz(path)
    if only_test and {"x_test", "y_test"} <= set(arrays):  # They stand in for any that are missing.
        arrays = {"x_train": arrays["x_test"], "y_train": arrays["y_test"]} | arrays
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


def _digits(side: int) -> Dataset:
    return from_npz(Path(__file__).with_name("digits.npz"), side)._replace(is_test_shuffled=True)


# Any other name is looked up in tensorflow-datasets.
DATASETS: dict[str, Callable[[int], Dataset]] = {
    "digits": _digits,
    "imagenet32": functools.partial(catalog.load, "imagenet_resized/32x32", num_classes=100),
}
