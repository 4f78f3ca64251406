"""Decoded images on disk. They are mapped into memory, so they need not fit in it."""

import hashlib
import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import filelock
import numpy as np

from wscat_jax.data import pictures
from wscat_jax.data.dataset import check_image_size
from wscat_jax.utils import files
from wscat_jax.utils.errors import UserError, gibibytes


def arrays(
    source: str, state: Iterable[str], fill: Callable[[Path], None]
) -> dict[str, np.ndarray]:
    """The `.npy` files that `fill` writes into a folder. It is called once for each `state`.

    Args:
        source: names the data. The cache keeps only the newest state of each source.
        state: changes whenever the data does.
        fill: writes the arrays into the folder that it is given.
    """
    home = files.cache_folder() / "images" / _digest([source])
    entry = home / _digest([str(files.FORMAT_VERSION), *state])
    home.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(home.with_suffix(".lock")):
        if not entry.exists():
            shutil.rmtree(home, ignore_errors=True)
            partial = home / "partial"
            partial.mkdir(parents=True)
            fill(partial)
            partial.rename(entry)
        return {path.stem: np.asarray(np.load(path, "r")) for path in entry.glob("*.npy")}


def decode(path: Path, sources: Sequence[pictures.Source], num_test: int, side: int) -> None:
    """Writes the images as one `.npy` file. The last `num_test` have no say in their shape."""
    shape = pictures.choose_shape(sources[: len(sources) - num_test], side)
    check_image_size(shape)
    needed, free = len(sources) * math.prod(shape), shutil.disk_usage(path.parent).free
    if needed > free:
        raise UserError(
            f"{len(sources)} images of shape {shape} need {gibibytes(needed)}, but "
            f"{files.cache_folder()} has {gibibytes(free)} free. Lower data.image_size, or set "
            "XDG_CACHE_HOME to a larger disk."
        )
    pixels = np.lib.format.open_memmap(path, "w+", np.uint8, (len(sources), *shape))
    pictures.decode_into(pixels, sources)
    pixels.flush()


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(f"{text!a}".encode())
    return digest.hexdigest()[:16]
