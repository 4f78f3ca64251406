"""Keeps decoded images on disk. They are mapped into memory, so they need not fit in it."""

import contextlib
import hashlib
import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import filelock
import numpy as np

from wscat_jax.data import image_io
from wscat_jax.data.dataset import check_image_size
from wscat_jax.utils import files, io_errors
from wscat_jax.utils.errors import UserError, gibibytes


def load_or_fill(
    source: str, state: Iterable[str], names: Sequence[str], fill: Callable[[Path], None]
) -> list[np.ndarray]:
    """Returns cached arrays, mapped from disk. If they are not cached, `fill` writes them first.

    Args:
        source: a text that names the data. The cache keeps only the newest state of each source.
        state: texts that change whenever the data does.
        names: the names of the `.npy` files to return, without their suffix. If one of the files
            is lost or cut short, all are written again.
        fill: writes those files into the folder that it is given.
    """
    source_folder = files.cache_folder() / "images" / _digest([source])
    state_folder = source_folder / _digest([str(files.FORMAT_VERSION), *state])
    partial_folder = source_folder / "partial"
    with io_errors.writing(files.cache_folder()):
        source_folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(source_folder.with_suffix(".lock")):
            with contextlib.suppress(FileNotFoundError, EOFError, ValueError):
                return _map_arrays(state_folder, names)
            shutil.rmtree(source_folder, ignore_errors=True)
            partial_folder.mkdir(parents=True)
            try:
                fill(partial_folder)
                partial_folder.rename(state_folder)
            finally:
                shutil.rmtree(partial_folder, ignore_errors=True)
            return _map_arrays(state_folder, names)


def write_decoded_images(
    path: Path,
    sources: Sequence[image_io.Source],
    num_test: int,
    side: int,
    shape: image_io.Shape = (),
) -> None:
    """Decodes image files to one shape, and writes them as one uint8 array in an `.npy` file.

    Images that are too large to train on, or to fit on the disk, are refused before any is decoded.

    Args:
        path: the file to write.
        sources: the image files, with the test images last.
        num_test: the number of test images. They have no say in the shape, unless all are such.
        side: the side of the squares that the images are resized to, or 0 to choose a size.
        shape: the (H, W, C) that the images take. If it is empty, a shape is chosen.
    """
    if not shape:
        training_sources = sources[: len(sources) - num_test]
        shape = image_io.choose_shape(training_sources or sources, side)
    check_image_size(shape)
    needed_bytes = len(sources) * math.prod(shape)
    free_bytes = shutil.disk_usage(path.parent).free
    if needed_bytes > free_bytes:
        raise UserError(
            f"{len(sources)} images of shape {shape} need {gibibytes(needed_bytes)}, but "
            f"{files.cache_folder()} has {gibibytes(free_bytes)} free. Lower data.image_size, or "
            "set XDG_CACHE_HOME to a larger disk."
        )
    write(path, (len(sources), *shape), np.dtype(np.uint8), image_io.decode(sources, shape))


def write(path: Path, shape: tuple[int, ...], dtype: np.dtype, parts: Iterable[np.ndarray]) -> None:
    """Writes an array of this shape and type to an `.npy` file, from its consecutive `parts`.

    It does not write through a memory map, because a full disk would then end the process with a
    SIGBUS instead of an error.
    """
    with path.open("wb") as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(part.tobytes() for part in parts)


def _map_arrays(folder: Path, names: Sequence[str]) -> list[np.ndarray]:
    """Returns the folder's `.npy` files of these names, mapped into memory and read-only."""
    return [np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in names]


def _digest(texts: Iterable[str]) -> str:
    """Returns a hash of the texts in 16 hexadecimal digits, to name a folder of the cache."""
    digest = hashlib.sha256()
    for text in texts:
        digest.update(ascii(text).encode())
    return digest.hexdigest()[:16]
