"""Classifies image files and arrays, for `wscat predict`."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from wscat_jax.data import image_io
from wscat_jax.data.dataset import checked_images
from wscat_jax.models.classifier import Classifier, probabilities
from wscat_jax.report.text import as_csv
from wscat_jax.runtime.batching import Batcher
from wscat_jax.utils import progress
from wscat_jax.utils.errors import PartlyDone, UserError
from wscat_jax.utils.pixels import resize

CHUNK_SIZE = 4096  # This many images are decoded and held in memory at once.

NamedImage = tuple[str, np.ndarray | image_io.Unreadable]


def find_images(inputs: Sequence[Path]) -> list[str]:
    """Returns the paths of the files among the `inputs`, and of the images below its folders.

    Raises:
        UserError: if an input does not exist, or is a folder without any image.
    """
    paths = []
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        image_paths = image_io.find(path) if path.is_dir() else [str(path)]
        if not image_paths:
            raise UserError(f"There is no image in or below {path}.")
        paths += image_paths
    return paths


def predict(classifier: Classifier, paths: Sequence[str]) -> str:
    """Returns a CSV table with each image's likeliest class and that class's probability.

    Args:
        classifier: the model.
        paths: image files, and `.npy` files that each hold one image or a batch of them.

    Raises:
        PartlyDone: at the end, if some files cannot be read. It carries the table of the others.
    """
    batcher = Batcher(classifier, classifier.image_shape)
    rows = []
    unreadable = []
    for chunk in _read_in_chunks(paths, classifier.image_shape):
        names = []
        images = []
        for name, image in chunk:
            if isinstance(image, image_io.Unreadable):
                unreadable.append(image.description)
            else:
                names.append(image_io.printable_name(name))
                images.append(image)
        if not images:
            continue
        chunk_probs = batcher.map(probabilities, np.stack(images))
        for name, probs in zip(names, chunk_probs, strict=True):
            rows.append((name, classifier.class_names[probs.argmax()], f"{probs.max():.4f}"))

    table = as_csv([("path", "label", "confidence"), *rows])
    if unreadable:
        done = f"The other {len(paths) - len(unreadable)} of the {len(paths)} files are predicted."
        raise PartlyDone(f"Cannot read {'; '.join(unreadable)}. {done}", table)
    return table


def _read_in_chunks(paths: Sequence[str], shape: image_io.Shape) -> Iterator[list[NamedImage]]:
    """Yields the images of the files, in order and at this `shape`, in lists of `CHUNK_SIZE`."""
    images = _read(paths, shape)
    while True:
        chunk = list(itertools.islice(images, CHUNK_SIZE))
        if not chunk:
            return
        yield chunk


def _read(paths: Sequence[str], shape: image_io.Shape) -> Iterator[NamedImage]:
    """Yields the name of each image in the files, with its pixels at this `shape`."""
    for some_paths in progress.chunks("predicting", paths, CHUNK_SIZE):
        for are_arrays, group in itertools.groupby(some_paths, _is_array_file):
            like_paths = list(group)
            if are_arrays:
                for path in like_paths:
                    yield from _read_array_file(path, shape)
            else:
                yield from zip(like_paths, image_io.try_decoding(like_paths, shape), strict=True)


def _is_array_file(path: str) -> bool:
    """Returns whether the path names a `.npy` file."""
    return path.lower().endswith(".npy")


def _read_array_file(path: str, shape: image_io.Shape) -> Iterator[NamedImage]:
    """Yields the image of a `.npy` file under its path, or each image of a batch as PATH[INDEX].

    A file that cannot be read, or whose images have other channels, gives one `Unreadable`.
    """
    height, width, channels = shape
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        if not isinstance(array, np.ndarray):
            raise ValueError("it is an archive, and not one array")
        is_one_image = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] == channels)
        batch = checked_images(array[None] if is_one_image else array, "it", "channels_last")
        if batch.shape[-1] != channels:
            raise ValueError(
                f"it has shape {array.shape}, but the model takes [H, W, {channels}] or "
                f"[N, H, W, {channels}], with the channels last"
            )
    except (OSError, EOFError, ValueError) as error:
        yield path, image_io.Unreadable(f"{path} ({str(error).rstrip('.')})")
        return
    for index, image in enumerate(batch):
        name = path if is_one_image else f"{path}[{index}]"
        yield name, resize(np.array(image), (height, width))
