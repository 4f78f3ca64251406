"""Image files: finding them, and decoding them as a viewer shows them."""

import logging
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from wscat_jax.utils import progress
from wscat_jax.utils.errors import UserError, some_of

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif"),
    *(".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
)
SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")
MOST_FILE_PIXELS = 80_000_000
LARGEST_CHOSEN_SIDE = 64
IMAGES_PER_TASK = 64

Source = str | IO[bytes]  # A path, or an encoded image whose `str` names it.
Shape = tuple[int, ...]

log = logging.getLogger(__name__)


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in SYSTEM_FILES


def legible(name: str) -> str:
    """A file's name as text. Bytes that are not UTF-8, as in old archives, become escapes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def find(folder: Path, quietly: str | None = None) -> list[str]:
    """The image files in and below `folder`, sorted.

    Other visible files get a warning, unless their suffix is `quietly`.
    """
    images: list[str] = []
    others: list[str] = []
    for path in _walk(str(folder)):
        if path.lower().endswith(SUFFIXES):
            images.append(path)
        elif Path(path).suffix != quietly:
            others.append(path)
    if others:
        log.warning("Skipped, as not of a supported image type: %s.", some_of(others))
    return images


def choose_shape(sources: Sequence[Source], side: int = 0) -> Shape:
    """The (H, W, C) to train on, from the files' headers. It is grey only if all images are.

    Unless a `side` is given, small images of one size keep it, and others become squares.
    """
    headers = list(_each("reading headers", sources, lambda image, _: _header(image)))
    sizes = {(height, width) for height, width, _ in headers}
    channels = max(channels for _, _, channels in headers)
    if not side and len(sizes) == 1 and max(*sizes) <= LARGEST_CHOSEN_SIDE:
        return (*sizes.pop(), channels)
    usual = statistics.median_low(min(height, width) for height, width, _ in headers)
    side = side or min(usual, LARGEST_CHOSEN_SIDE)
    return side, side, channels


def decode_into(pixels: np.ndarray, sources: Sequence[Source]) -> None:
    """Fills uint8 [N, H, W, C], in parallel."""

    def fill(image: Image.Image, row: int) -> None:
        pixels[row] = resize(_as_shown(image, pixels.shape[-1]), pixels.shape[1:3])

    for _ in _each("decoding", sources, fill):
        pass


def resize_into(pixels: np.ndarray, images: Iterable[np.ndarray]) -> None:
    """Fills uint8 [N, H, W, C] from arrays. A grey image fills every channel."""
    for target, image in zip(pixels, images, strict=True):
        target[...] = resize(image, pixels.shape[1:3])


def resize(image: np.ndarray, size: Shape) -> np.ndarray:
    """Stretches uint8 [H, W, C] to the height and width in `size`. Nothing is cut off."""
    if image.shape[:2] == size:
        return image
    planes = (Image.fromarray(plane) for plane in np.moveaxis(image, -1, 0))
    resized = (plane.resize((size[1], size[0]), Image.Resampling.BICUBIC) for plane in planes)
    return np.dstack(list(map(np.asarray, resized)))


def _walk(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if is_visible(entry.name):
            yield from _walk(entry.path) if entry.is_dir() else [entry.path]


def _each(
    title: str, sources: Sequence[Source], work: Callable[[Image.Image, int], Any]
) -> Iterator[Any]:
    """`work(image, row)` of every source, on threads. At the end it names all that are broken."""
    broken = []

    def attempt(row: int) -> Any:
        source = sources[row]
        try:
            with Image.open(source) as image:
                if image.width * image.height > MOST_FILE_PIXELS:
                    raise ValueError(f"it has more than {MOST_FILE_PIXELS:,} pixels")
                return work(image, row)
        except Exception as error:  # Each of Pillow's decoders fails in ways of its own.
            broken.append(f"{source} ({error})")

    rows = range(len(sources))
    tasks = [rows[start : start + IMAGES_PER_TASK] for start in rows[::IMAGES_PER_TASK]]
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress.bar(title, len(rows), delay=2) as bar:
        for results in pool.map(lambda task: list(map(attempt, task)), tasks):
            yield from results
            bar.update(len(results))
    if broken:
        raise UserError(f"Cannot read {some_of(sorted(broken))}. Mend or remove each such image.")


def _header(image: Image.Image) -> Shape:
    # The base class reads only the header, where a PNG's own method would decode the pixels.
    turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
    height, width = image.size if turned and image.format != "TIFF" else image.size[::-1]
    is_grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
    return height, width, 1 if is_grey else 3


def _as_shown(image: Image.Image, channels: int) -> np.ndarray:
    """Upright, in 8 bits and, unless an alpha channel is wanted, on white."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        values, white = np.asarray(image), 1 if image.mode == "F" else 2**16 - 1
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values are not in 0..{white}, so it is unclear what white is")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    mode = ("L", "LA", "RGB", "RGBA")[channels - 1]
    if image.has_transparency_data and not mode.endswith("A"):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image.convert(mode)))
