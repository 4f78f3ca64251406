"""A frozen encoder's features of the training images. Each image is encoded once, ever."""

import contextlib
import functools
import sqlite3
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from wscat_jax.data import hashes, image_io
from wscat_jax.data.dataset import Originals
from wscat_jax.models.pretrained import Encoder
from wscat_jax.runtime.batching import Batcher
from wscat_jax.teachers import inference
from wscat_jax.utils import files, io_errors
from wscat_jax.utils.pixels import resize, to_float

SIDE = 224
CPU_BATCH_SIZE = 4  # For each device.


def encode(encoder: Encoder, originals: Originals, rows: np.ndarray) -> np.ndarray:
    """float16 [len(rows), D]. The hosts share the work, and each gets all of the result.

    The cache goes by an image's content, so a file that moves to a class's folder is still known.
    """
    side = _side(encoder)
    cpu_batch_size = CPU_BATCH_SIZE * jax.local_device_count()
    batcher = Batcher(
        encoder, (side, side, 3), cpu_batch_size if jax.default_backend() == "cpu" else None
    )

    def of_chunk(cache: sqlite3.Connection, chunk: np.ndarray) -> np.ndarray:
        images = [originals[row] for row in chunk]
        keys = list(map(hashes.digest, images))
        marks = ",".join("?" * len(keys))
        known = dict(cache.execute(f"SELECT * FROM features WHERE image IN ({marks})", keys))
        if new := {key: image for key, image in zip(keys, images, strict=True) if key not in known}:
            encoded = batcher.map(_of_pixels, _pixels(list(new.values()), side))
            fresh = dict(zip(new, map(np.ndarray.tobytes, encoded), strict=True))
            with cache:
                cache.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", fresh.items())
            known |= fresh
        return np.stack([np.frombuffer(known[key], np.float16) for key in keys])

    with _cache(encoder) as cache:
        return inference.in_chunks("encoding", functools.partial(of_chunk, cache), rows)


def stretched(encoder: Encoder, image: np.ndarray) -> np.ndarray:
    return resize(image, (_side(encoder),) * 2)


def _side(encoder: Encoder) -> int:
    return SIDE - SIDE % encoder.network.config.patch_size


def _of_pixels(encoder: Encoder, pixels: Array) -> Array:
    """Returns the features. An encoder in float32 keeps that precision on an accelerator too."""
    is_float32 = np.dtype(encoder.network.dtype) == np.float32
    with jax.default_matmul_precision("float32" if is_float32 else None):
        return encoder(to_float(pixels)).astype(np.float16)


def _pixels(images: list, side: int) -> np.ndarray:
    """Files or arrays, as RGB squares. Nothing is cut off."""
    if isinstance(images[0], str):
        return np.stack(list(image_io.decode(images, (side, side, 3))))
    pixels = np.empty((len(images), side, side, 3), np.uint8)
    channels = 3 if images[0].shape[-1] >= 3 else 1
    image_io.resize_into(pixels, (image[..., :channels] for image in images))
    return pixels


@contextlib.contextmanager
def _cache(encoder: Encoder) -> Iterator[sqlite3.Connection]:
    """One database for each encoder and host, since a shared disk may not lock it."""
    description = repr((encoder.network.config, encoder.network.mean, encoder.network.std))
    stamp = files.fingerprint([description.encode(), *jax.tree.leaves(encoder)])
    folder = files.cache_folder() / "features"
    path = folder / f"{files.FORMAT_VERSION}-{stamp}-{SIDE}-{jax.process_index()}.sqlite"
    try:
        with io_errors.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(sqlite3.connect(path, timeout=60)) as cache:
                cache.execute(
                    "CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, value BLOB)"
                )
                yield cache
    except sqlite3.Error as error:
        raise OSError(f"Cannot use the cache {path}: {error}. Delete it, and run again.") from error
