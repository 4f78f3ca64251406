"""Decoded images on disk. They are mapped into memory, so they need not fit in it."""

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


def arrays(
    source: str, state: Iterable[str], names: Sequence[str], fill: Callable[[Path], None]
) -> list[np.ndarray]:
    """The `.npy` files that `fill` writes into a folder. It is called once for each `state`.

    Args:
        source: names the data. The cache keeps only the newest state of each source.
        state: changes whenever the data does.
        names: of the files, without their suffix. If one is lost or cut short, all are made again.
        fill: writes the arrays into the folder that it is given.
    """
    source_dir = files.cache_folder() / "images" / _digest([source])
    entry = source_dir / _digest([str(files.FORMAT_VERSION), *state])
    partial = source_dir / "partial"

    def mapped() -> list[np.ndarray]:
        return [np.asarray(np.load(entry / f"{name}.npy", "r")) for name in names]

    with io_errors.writing(files.cache_folder()):
        source_dir.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(source_dir.with_suffix(".lock")):
            with contextlib.suppress(FileNotFoundError, EOFError, ValueError):
                return mapped()
            shutil.rmtree(source_dir, ignore_errors=True)
            partial.mkdir(parents=True)
            try:
                fill(partial)
                partial.rename(entry)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            return mapped()


def decode(
    path: Path,
    sources: Sequence[image_io.Source],
    num_test: int,
    side: int,
    shape: image_io.Shape = (),
) -> None:
    """Writes the images as one `.npy` file. The others decide the shape of the last `num_test`."""
    shape = shape or image_io.choose_shape(sources[: len(sources) - num_test] or sources, side)
    check_image_size(shape)
    needed, free = len(sources) * math.prod(shape), shutil.disk_usage(path.parent).free
    if needed > free:
        raise UserError(
            f"{len(sources)} images of shape {shape} need {gibibytes(needed)}, but "
            f"{files.cache_folder()} has {gibibytes(free)} free. Lower data.image_size, or set "
            "XDG_CACHE_HOME to a larger disk."
        )
    write(path, (len(sources), *shape), np.dtype(np.uint8), image_io.decode(sources, shape))


def write(path: Path, shape: tuple[int, ...], dtype: np.dtype, parts: Iterable[np.ndarray]) -> None:
    """An `.npy` file, part by part. Written through a mapping, a full disk would be a SIGBUS."""
    with path.open("wb") as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(part.tobytes() for part in parts)


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(f"{text!a}".encode())
    return digest.hexdigest()[:16]
