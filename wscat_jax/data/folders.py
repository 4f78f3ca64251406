"""Decodes the image files of a manifest into a data set, by way of the cache."""

import os
from pathlib import Path

import numpy as np

from wscat_jax.data import cache, image_io, ordering, thumbnails
from wscat_jax.data.dataset import UNLABELED, Dataset, from_parts
from wscat_jax.data.hashes import SeenImages, short_hashes
from wscat_jax.data.manifest import Manifest, by_split, classes


def decode(manifest: Manifest, cache_name: str, side: int, shape: image_io.Shape) -> Dataset:
    """Returns the data set of the manifest's image files. They are decoded only if one has changed.

    The classes are numbered in alphabetical order, and the test images are in the order of testing.

    Args:
        manifest: the files, with their splits and labels.
        cache_name: names this data in the cache.
        side: the side of the squares that the images are resized to, or 0 to choose a size.
        shape: the (H, W, C) that the images must take, whatever `side` is. It may be empty.
    """
    groups = by_split(manifest)
    train = _sorted_by_label(groups["train"])
    unlabeled = _sorted_by_label(groups["unlabeled"])
    validation = _sorted_by_label(groups["val"])
    test = _sorted_by_label(groups["test"])
    test = [test[row] for row in ordering.shuffled(len(test))]
    ordered = {name: manifest[name] for name in [*train, *unlabeled, *validation, *test]}

    # The images at the shape that is chosen for them may be cached already, and may fit.
    images = _cached_images(ordered, cache_name, len(test), side, shape=())
    if shape and images.shape[1:] != shape:
        images = _cached_images(ordered, cache_name, len(test), side, shape)

    class_names = tuple(sorted(classes(ordered)))
    number_of_class = {name: number for number, name in enumerate(class_names)}
    number_of_class[""] = UNLABELED
    labels = []
    for part in (train, unlabeled, validation, test):
        labels.append([number_of_class[manifest[name].label] for name in part])
    paths = [entry.path for entry in ordered.values()]
    dataset = from_parts(images, labels, class_names)
    return dataset._replace(manifest=ordered, originals=paths, is_test_shuffled=True)


def hashes_and_thumbnails(manifest: Manifest, cache_name: str, shape: image_io.Shape) -> SeenImages:
    """Returns the hashes and thumbnails of the manifest's images, as decoded at `shape`.

    They are cached under `cache_name`, and the images themselves are not kept. Files that cannot be
    read are passed over.
    """

    def fill(folder: Path) -> None:
        """Decodes the images, and writes their hashes and thumbnails into the cache's folder."""
        hashes = np.zeros(len(manifest), np.uint64)
        image_thumbnails = np.zeros((len(manifest), thumbnails.SIDE, thumbnails.SIDE), np.uint8)
        count = 0
        for image in image_io.try_decoding([entry.path for entry in manifest.values()], shape):
            if isinstance(image, np.ndarray):
                hashes[count] = short_hashes([image])[0]
                image_thumbnails[count] = thumbnails.of_images(image[None])[0]
                count += 1
        np.save(folder / "hashes", hashes[:count])
        np.save(folder / "thumbnails", image_thumbnails[:count])

    source = f"hashes of {cache_name} at {shape}"
    state = (
        _file_state(name, entry.path)
        for name, entry in manifest.items()
        if Path(entry.path).exists()
    )
    hashes, image_thumbnails = cache.load_or_fill(source, state, ["hashes", "thumbnails"], fill)
    return SeenImages(hashes, thumbnails=image_thumbnails)


def _sorted_by_label(manifest: Manifest) -> list[str]:
    """Returns the names of the images, sorted by class. Within a class they keep their order."""
    return sorted(manifest, key=lambda name: manifest[name].label)


def _cached_images(
    manifest: Manifest, cache_name: str, num_test: int, side: int, shape: image_io.Shape
) -> np.ndarray:
    """Returns the manifest's images as uint8 [N, H, W, C] from the cache, decoding them if needed.

    The last `num_test` of them are test images. `decode` describes the other arguments.
    """

    def fill(folder: Path) -> None:
        """Decodes the images, and writes them as images.npy into the cache's folder."""
        paths = [entry.path for entry in manifest.values()]
        cache.write_decoded_images(folder / "images.npy", paths, num_test, side, shape)

    state = (_file_state(name, entry.path) for name, entry in manifest.items())
    (images,) = cache.load_or_fill(f"{cache_name} at {shape or side}", state, ["images"], fill)
    return images


def _file_state(name: str, path: str) -> str:
    """Returns a text that changes whenever the file is renamed, edited or replaced.

    Files from an unpacked archive may repeat another's name, size and time of modification. So the
    text also has the inode and the time of its last change.
    """
    status = os.stat(path)  # noqa: PTH116  A Path for each of a million files is slow.
    identity = (status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)
    return f"{name} {identity}"
