"""Image files: finding them, opening them, and bringing them to one shape."""

import logging
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image, UnidentifiedImageError

from wscat_jax.data import image_modes
from wscat_jax.utils import files, progress
from wscat_jax.utils.errors import UserError, list_some
from wscat_jax.utils.pixels import resize, to_pil

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif"),
    *(".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
)
SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")
MAX_FILE_PIXELS = 80_000_000
MAX_DEFAULT_SIDE = 64
IMAGES_PER_TASK = 64
MAX_PENDING_TASKS = 64  # So that decoding cannot run far ahead of a slow disk.

Source = str | IO[bytes]  # A path, or an encoded image whose `str` names it.
Shape = tuple[int, ...]
Result = TypeVar("Result")

log = logging.getLogger(__name__)


class Unreadable(NamedTuple):
    description: str  # The file, and what is wrong with it.


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def printable_name(name: str) -> str:
    """A file's name as text. Bytes that are not UTF-8, as in old archives, become escapes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def find(folder: Path, ignored_suffix: str | None = None) -> list[str]:
    """The image files in and below `folder`, sorted.

    Other visible files get a warning, unless their suffix is `ignored_suffix`.
    """
    images: list[str] = []
    others: list[str] = []
    for path in walk(str(folder)):
        if is_image_name(path):
            images.append(path)
        elif Path(path).suffix != ignored_suffix:
            others.append(path)
    if others:
        log.warning("Skipped, as not of a supported image type: %s.", list_some(others))
    return images


def choose_shape(sources: Sequence[Source], side: int = 0) -> Shape:
    """The (H, W, C) to train on, from the files' headers. It is grey only if all images are.

    Unless a `side` is given, small images of one size keep it, and others become squares.
    """
    headers = list(_raise_unreadable(_map_images("reading headers", sources, _header)))
    sizes = {(height, width) for height, width, _ in headers}
    channels = max(channels for _, _, channels in headers)
    if not side and len(sizes) == 1 and max(*next(iter(sizes))) <= MAX_DEFAULT_SIDE:
        return (*sizes.pop(), channels)
    median_side = statistics.median_low(min(height, width) for height, width, _ in headers)
    side = side or min(median_side, MAX_DEFAULT_SIDE)
    return side, side, channels


def try_decoding(sources: Sequence[Source], shape: Shape) -> Iterator[np.ndarray | Unreadable]:
    """Each image as uint8 of `shape`, in order."""
    return _map_images(
        "decoding", sources, lambda image: resize(image_modes.to_array(image, shape[-1]), shape[:2])
    )


def decode(sources: Sequence[Source], shape: Shape) -> Iterator[np.ndarray]:
    return _raise_unreadable(try_decoding(sources, shape))


def transform(
    originals: Sequence[Any], channels: int, function: Callable[[np.ndarray], np.ndarray]
) -> Iterator[np.ndarray]:
    """`function` of each file or array, which it gets at full size as uint8 [H, W, channels]."""
    if isinstance(originals[0], str):
        results = _map_images(
            "decoding", originals, lambda image: function(image_modes.to_array(image, channels))
        )
        return _raise_unreadable(results)
    return (function(image_modes.to_array(to_pil(image), channels)) for image in originals)


def resize_into(pixels: np.ndarray, images: Iterable[np.ndarray]) -> None:
    """Fills uint8 [N, H, W, C] from arrays. A grey image fills every channel."""
    for target, image in zip(pixels, images, strict=True):
        target[...] = resize(image, pixels.shape[1:3])


def entries(folder: str) -> list[os.DirEntry[str]]:
    """What is visible in a folder, sorted, but for work directories. A bad link is named."""
    found = sorted((e for e in os.scandir(folder) if _is_visible(e.name)), key=lambda e: e.name)
    for link in (Path(entry.path) for entry in found if entry.is_symlink()):
        if not link.exists() and not is_image_name(link.name):
            raise UserError(f"{link} is a link to {link.readlink()}, which does not exist.")
        if link.is_dir() and Path(folder).resolve().is_relative_to(link.resolve()):
            raise UserError(f"{link} is a link to a folder that it lies in. Remove it.")
    return [entry for entry in found if not (entry.is_dir() and files.is_workdir(entry))]


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in SYSTEM_FILES


def walk(folder: str) -> Iterator[str]:
    """Yields every visible file in and below `folder`, sorted."""
    for entry in entries(folder):
        yield from walk(entry.path) if entry.is_dir() else [entry.path]


def _map_images(
    title: str, sources: Sequence[Source], work: Callable[[Image.Image], Result]
) -> Iterator[Result | Unreadable]:
    """`work(image)` of every source, on threads. This is the one place that opens an image."""

    def attempt(row: int) -> Result | Unreadable:
        source = sources[row]
        try:
            # Given a path, Pillow maps a plain TIFF, and then garbles one that lies on its side.
            with Path(source).open("rb") if isinstance(source, str) else source as file:
                image = Image.open(file)
                if image.width * image.height > MAX_FILE_PIXELS:
                    raise ValueError(f"it has more than {MAX_FILE_PIXELS:,} pixels")
                return work(image)
        except UnidentifiedImageError:
            return Unreadable(f"{source} (it is no image that Pillow knows)")
        except Exception as error:  # Each of Pillow's decoders fails in ways of its own.
            return Unreadable(f"{source} ({error})")

    rows = range(len(sources))
    tasks = [rows[start : start + IMAGES_PER_TASK] for start in rows[::IMAGES_PER_TASK]]
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress.bar(title, len(rows), delay=2) as bar:
        for start in range(0, len(tasks), MAX_PENDING_TASKS):
            pending = tasks[start : start + MAX_PENDING_TASKS]
            for results in pool.map(lambda task: list(map(attempt, task)), pending):
                yield from results
                bar.update(len(results))


def _raise_unreadable(results: Iterable[Result | Unreadable]) -> Iterator[Result]:
    """At the end it names all that are broken."""
    unreadable = []
    for result in results:
        if isinstance(result, Unreadable):
            unreadable.append(result.description)
        else:
            yield result
    if unreadable:
        raise UserError(
            f"Cannot read {list_some(sorted(unreadable))}. Mend or remove each such image."
        )


def _header(image: Image.Image) -> Shape:
    """Which side is up matters only for a small oblong. To know it, a PNG must be decoded."""
    is_grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
    if min(image.size) < max(image.size) <= MAX_DEFAULT_SIDE:
        image = image_modes.upright(image)
    return image.height, image.width, 1 if is_grey else 3
