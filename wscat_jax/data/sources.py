"""Where data sets come from: the package, folders, an `.npz` file, or tensorflow-datasets."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from wscat_jax.data import catalog, folders, pictures
from wscat_jax.data.dataset import Dataset, Examples, check_image_size, from_arrays
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError


def load(name: str, path: str, side: int = 0) -> Dataset:
    """The data at `path` or, if that is empty, the data set called `name`.

    With a `side`, the images are resized to squares of it.
    """
    check_image_size((side, side))
    if path:
        place = files.user_path(path)
        if not place.exists():
            raise UserError(f"data.path is {place}, which does not exist.")
        return folders.load(place, side) if place.is_dir() else from_npz(place, side)
    if name == "custom":
        raise UserError("Say where your images are, with --config.data.path=FOLDER or FILE.npz.")
    return DATASETS[name](side) if name in DATASETS else catalog.load(name, side)


def from_npz(path: Path, side: int = 0) -> Dataset:
    return resized(from_arrays(files.read_npz(path)), side)


def resized(dataset: Dataset, side: int) -> Dataset:
    """A data set in memory, at the size that is trained on."""

    def resize(examples: Examples) -> Examples:
        images = np.empty((len(examples.labels), side, side, dataset.image_shape[-1]), np.uint8)
        for target, image in zip(images, examples.images, strict=True):
            target[...] = pictures.resize(image, (side, side))
        return examples._replace(images=images)

    if side:
        dataset = dataset._replace(train=resize(dataset.train), test=resize(dataset.test))
    check_image_size(dataset.image_shape)
    return dataset


# Any other name is looked up in tensorflow-datasets.
DATASETS: dict[str, Callable[[int], Dataset]] = {
    "digits": functools.partial(from_npz, Path(__file__).with_name("digits.npz")),
    "imagenet32": functools.partial(catalog.load, "imagenet_resized/32x32", num_classes=100),
}
