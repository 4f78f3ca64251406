"""Computes a frozen encoder's features of images, and caches them on disk for all later runs."""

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
from wscat_jax.utils.pixels import check_picture, to_float

SIDE = 224  # Images are stretched to this many pixels a side, rounded down to whole patches.
CPU_BATCH_SIZE = 4  # The number of images that each CPU device encodes at once.


def encode(encoder: Encoder, originals: Originals, rows: np.ndarray) -> np.ndarray:
    """Returns the encoder's features of these `rows` of the images, as float16 [len(rows), D].

    The hosts share the work, and each gets the whole result. The cache goes by an image's content,
    so a file that moves to a class's folder is not encoded again.
    """
    side, _ = input_size(encoder)
    batch_size = None  # On an accelerator, the batcher chooses it.
    if jax.default_backend() == "cpu":
        batch_size = CPU_BATCH_SIZE * jax.local_device_count()
    batcher = Batcher(encoder, (side, side, 3), batch_size)

    def encode_chunk(cache: sqlite3.Connection, chunk: np.ndarray) -> np.ndarray:
        images = [originals[row] for row in chunk]
        digests = [hashes.digest(image) for image in images]
        cached = _read_cached(cache, digests)
        missing = {}
        for digest, image in zip(digests, images, strict=True):
            if digest not in cached:
                missing[digest] = image
        if missing:
            encoded = batcher.map(_batch_features, _pixels(list(missing.values()), side))
            entries = {digest: row.tobytes() for digest, row in zip(missing, encoded, strict=True)}
            with cache:  # One transaction.
                cache.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", entries.items())
            cached.update(entries)
        return np.stack([np.frombuffer(cached[digest], np.float16) for digest in digests])

    with _open_cache(encoder) as cache:
        return inference.in_chunks("encoding", functools.partial(encode_chunk, cache), rows)


def check_channels(channels: int) -> None:
    """Refuses images of more channels than a picture has, which an encoder cannot read."""
    check_picture(
        channels, "a pretrained encoder takes only those. Use the preset fast, or no preset"
    )


def input_size(encoder: Encoder) -> tuple[int, int]:
    """Returns the height and the width to which `encode` stretches images for this encoder."""
    side = SIDE - SIDE % encoder.network.config.patch_size
    return side, side


def _batch_features(encoder: Encoder, pixels: Array) -> Array:
    """Returns the float16 features of one batch of uint8 images.

    An encoder in float32 keeps that precision on an accelerator too.
    """
    is_float32 = np.dtype(encoder.network.dtype) == np.float32
    with jax.default_matmul_precision("float32" if is_float32 else None):
        return encoder(to_float(pixels)).astype(np.float16)


def _pixels(images: list, side: int) -> np.ndarray:
    """Returns image files or arrays as uint8 RGB [N, side, side, 3], stretched and not cropped."""
    if isinstance(images[0], str):
        return np.stack(list(image_io.decode(images, (side, side, 3))))
    pixels = np.empty((len(images), side, side, 3), np.uint8)
    channels = 3 if images[0].shape[-1] >= 3 else 1  # Any further channel is dropped.
    image_io.resize_into(pixels, (image[..., :channels] for image in images))
    return pixels


def _read_cached(cache: sqlite3.Connection, digests: list[bytes]) -> dict[bytes, bytes]:
    """Returns the bytes of the cached features by image digest, for the images that are cached."""
    placeholders = ",".join("?" * len(digests))
    return dict(cache.execute(f"SELECT * FROM features WHERE image IN ({placeholders})", digests))


@contextlib.contextmanager
def _open_cache(encoder: Encoder) -> Iterator[sqlite3.Connection]:
    """Yields the database that caches this encoder's features, and creates it if need be.

    Each host has a database of its own, since a shared disk may not support locking.
    """
    description = repr((encoder.network.config, encoder.network.mean, encoder.network.std))
    encoder_id = files.fingerprint([description.encode(), *jax.tree.leaves(encoder)])
    folder = files.cache_folder() / "features"
    path = folder / f"{files.FORMAT_VERSION}-{encoder_id}-{SIDE}-{jax.process_index()}.sqlite"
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
