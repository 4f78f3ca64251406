"""Decodes the image files of a manifest into a data set."""

import os
from pathlib import Path

import numpy as np

from wscat_jax.data import cache, image_io, ordering, thumbnails
from wscat_jax.data.dataset import UNLABELED, Dataset, from_parts
from wscat_jax.data.hashes import SeenImages, short_hashes
from wscat_jax.data.manifest import Manifest, by_split, classes


def decode(manifest: Manifest, cache_name: str, side: int, shape: image_io.Shape) -> Dataset:
    """Decodes the images, or maps those that were decoded before if no file has changed.

    They take the `shape`, if there is one, whatever would be chosen for them now.
    """
    train, unlabeled, validation, test = (
        sorted(group, key=lambda name: manifest[name].label)
        for group in by_split(manifest).values()
    )
    test = [test[row] for row in ordering.shuffled(len(test))]
    groups = train, unlabeled, validation, test
    rows = {name: manifest[name] for group in groups for name in group}
    paths = [entry.path for entry in rows.values()]

    def decoded(shape: image_io.Shape) -> np.ndarray:
        def fill(folder: Path) -> None:
            cache.decode(folder / "images.npy", paths, len(test), side, shape)

        state = (f"{name} {_file_state(entry.path)}" for name, entry in rows.items())
        return cache.arrays(f"{cache_name} at {shape or side}", state, ["images"], fill)[0]

    pixels = decoded(())
    if shape and pixels.shape[1:] != shape:
        pixels = decoded(shape)
    names = tuple(sorted(classes(rows)))
    numbers = {"": UNLABELED} | {name: number for number, name in enumerate(names)}
    labels = [[numbers[manifest[name].label] for name in group] for group in groups]
    dataset = from_parts(pixels, labels, names)
    return dataset._replace(manifest=rows, originals=paths, is_test_shuffled=True)


def summarise(manifest: Manifest, cache_name: str, shape: image_io.Shape) -> SeenImages:
    """Returns the hashes and thumbnails of the images at `shape`. Broken files are passed over."""

    def fill(folder: Path) -> None:
        hashes = np.zeros(len(manifest), np.uint64)
        small = np.zeros((len(manifest), *thumbnails.NONE.shape[1:]), np.uint8)
        count = 0
        for image in image_io.try_decoding([entry.path for entry in manifest.values()], shape):
            if isinstance(image, np.ndarray):
                hashes[count] = short_hashes([image])[0]
                small[count] = thumbnails.of_images(image[None])[0]
                count += 1
        np.save(folder / "hashes", hashes[:count])
        np.save(folder / "thumbnails", small[:count])

    state = (
        f"{name} {_file_state(e.path)}" for name, e in manifest.items() if Path(e.path).exists()
    )
    source = f"hashes of {cache_name} at {shape}"
    hashes, small = cache.arrays(source, state, ["hashes", "thumbnails"], fill)
    return SeenImages(hashes, thumbnails=small)


def _file_state(path: str) -> tuple[int, ...]:
    """Unpacked archives repeat names, sizes and times. An inode and its last change do not."""
    status = os.stat(path)  # noqa: PTH116  A Path for each of a million files is slow.
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns
